"""python -m convert.fit_verifier BUNDLE CLIPS: fit the bundle's confidence to fully labelled clips."""

from __future__ import annotations

import argparse
from contextlib import closing
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from calibration.rollouts import CLIP_FRAME_COUNT
from calibration.verifier import fit_verifier
from convert.pipeline.staging import copy_bundle_files, stage_directory, write_manifest
from edge_tracker.bundle import Bundle
from edge_tracker.errors import InputError, run_command
from edge_tracker.io.sequences import find_sequences
from edge_tracker.model import Model

_MIN_CLIP_COUNT = 10


def main() -> None:
    parser = argparse.ArgumentParser("python -m convert.fit_verifier", description=__doc__)
    parser.add_argument("bundle", help="a bundle's directory, or a bundled model with --out")
    parser.add_argument("clips", type=Path, help="sequences with a box for every frame")
    parser.add_argument("--rollouts", type=int, default=160, help=f"of {CLIP_FRAME_COUNT} frames each (default: 160)")
    parser.add_argument("--out", type=Path, metavar="DIRECTORY", help="default: the bundle's own directory")
    args = parser.parse_args()
    bundle = Bundle.open(args.bundle)
    sequences = [sequence for sequence in find_sequences(args.clips) if np.isfinite(sequence.boxes[:, 0]).sum() > 1]
    if min(len(sequences), args.rollouts) < _MIN_CLIP_COUNT:
        raise InputError(f"a fit requires {_MIN_CLIP_COUNT} rollouts, and as many clips with a box for every frame")
    if bundle.manifest.model.loop == "reference":
        raise InputError(f"{bundle.directory} runs its authors' own loop, which has no verifier")
    output_directory = args.out or bundle.directory
    with stage_directory(output_directory) as directory:
        copy_bundle_files(bundle, directory)
        model = Model.open(bundle, "auto", None, 1)
        with closing(model.backend):
            weights, rows = fit_verifier(model, sequences, args.rollouts)
        write_manifest(directory, replace(bundle.manifest, model=replace(bundle.manifest.model, verifier=weights)))
    print(f"Fitted the verifier of {output_directory} to {len(rows)} candidates.")


if __name__ == "__main__":
    run_command(main)
