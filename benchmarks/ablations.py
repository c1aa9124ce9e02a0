"""What each part of the tracker adds: python benchmarks/ablations.py SEQUENCES DIRECTORY [PART ...]

Each part is disabled in turn. Its four-start and erase scores are compared with the whole tracker's, paired by
sequence. DIRECTORY keeps the scores between runs.
"""

import argparse
import json
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import common  # noqa: F401
import cv2

from edge_tracker import Tracker
from edge_tracker.evaluation.erase import EraseTest
from edge_tracker.evaluation.protocols import FourStarts
from edge_tracker.evaluation.scoring import evaluate_tracker
from edge_tracker.io.sequences import find_sequences
from edge_tracker.model import KeepRatioLevel, Model
from edge_tracker.tracking.camera_motion import IDENTITY
from edge_tracker.tracking.distractors import DistractorTracker
from edge_tracker.tracking.frame_history import FrameHistory
from edge_tracker.tracking.ratio_test import Keyframe
from edge_tracker.tracking.templates import TemplateMemory


def patch_method(owner, name, replacement):
    """`replacement` takes the original method before its arguments."""
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *arguments: replacement(original, *arguments))


def patch_keep_ratio(level):
    return patch_method(Model, "search", lambda search, model, image, prior, _: search(model, image, prior, level))


def falsify_text(text):
    """Return a description of a common object, with a color that `text` does not name."""
    color = next(color for color in ("white", "black", "red", "blue", "green") if color not in text)
    return f"a person in a {color} shirt" if re.search("person|man|shirt", text) else f"a {color} car"


PATCHES = {
    "nothing": patch.dict({}),
    "text": patch_method(Model, "set_text", lambda set_text, model, _: set_text(model, "")),
    "correct-text": patch_method(Model, "set_text", lambda set_text, model, text: set_text(model, falsify_text(text))),
    "cgtm": patch.object(TemplateMemory, "update", lambda *_: None),
    "camera-motion": patch_method(
        FrameHistory, "advance", lambda advance, *arguments: replace(advance(*arguments), camera_motion=IDENTITY)
    ),
    "distractors": patch.object(DistractorTracker, "update", lambda *_: None),
    "ratio-test": patch.object(Keyframe, "find_distractor", lambda *_: None),
    "mask-box": patch("edge_tracker.tracking.candidates.measure_mask_box", lambda *_: None),
    "most-tokens": patch_keep_ratio(KeepRatioLevel.HIGH),
    "fewest-tokens": patch_keep_ratio(KeepRatioLevel.LOW),
}


def evaluate_part(sequences, model, output_directory, part):
    """Return the path of the scores without `part`."""
    path = output_directory / f"{part}.json"
    if not path.exists():
        with PATCHES[part], Tracker(model) as tracker:
            evaluation = evaluate_tracker(tracker, sequences, [FourStarts(), EraseTest()])
        path.write_text(json.dumps(evaluation.to_json()))
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sequences", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PATCHES)[1:], help=", ".join(list(PATCHES)[1:]))
    parser.add_argument("--model", default="small")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    arguments.directory.mkdir(parents=True, exist_ok=True)
    evaluate = partial(evaluate_part, find_sequences(arguments.sequences), arguments.model, arguments.directory)
    for part in arguments.parts:
        print(part, flush=True)
        subprocess.run(
            [sys.executable, "-m", "edge_tracker", "compare", evaluate("nothing"), evaluate(part)], check=True
        )


if __name__ == "__main__":
    main()
