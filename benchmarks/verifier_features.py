"""What each verifier feature adds: python benchmarks/verifier_features.py DIRECTORY FIT_CLIPS SEQUENCES [SEQUENCES ...]

The verifier is fitted to rollouts on FIT_CLIPS without one feature at a time, and scored by its log loss on rollouts of
each set of SEQUENCES. DIRECTORY keeps the rollouts between runs.
"""

import argparse
from pathlib import Path

import common  # noqa: F401
import cv2
import numpy as np

from calibration.rollouts import RolloutLabels, iterate_rollouts
from calibration.verifier import MATCH_IOU, fit_weights, select_unambiguous_rows
from edge_tracker.bundle import Bundle
from edge_tracker.io.sequences import find_sequences
from edge_tracker.model import Model
from edge_tracker.tracking.ratio_test import DistanceRatios
from edge_tracker.tracking.verifier import Verifier, VerifierFeatures

FEATURE_COUNT = len(VerifierFeatures._fields)
COLUMN_NAMES = [*VerifierFeatures._fields, *(f"{name}_ratio" for name in DistanceRatios._fields)]
# `miss_duration` selects the regression.
REQUIRED_NAMES = ("bias", "miss_duration")
FEATURE_GROUPS = {
    **{name: [name] for name in COLUMN_NAMES if name not in REQUIRED_NAMES},
    **{
        f"every {descriptor} feature": [name for name in COLUMN_NAMES if name.startswith(descriptor)]
        for descriptor in DistanceRatios._fields
    },
    "every ratio": COLUMN_NAMES[FEATURE_COUNT:],
}


def load_rollouts(model, sequences_directory, output_directory, rollout_count):
    path = output_directory / f"{sequences_directory.name}.npy"
    if not path.exists():
        np.save(path, np.vstack(list(iterate_rollouts(model, find_sequences(sequences_directory), rollout_count))))
    return np.load(path)


def compute_log_loss(verifier, rows):
    labels = RolloutLabels(*rows[:, len(COLUMN_NAMES) :].T)
    is_counted = select_unambiguous_rows(labels.iou, labels.has_drifted)
    probabilities = []
    for row in rows[is_counted]:
        ratios = row[FEATURE_COUNT : len(COLUMN_NAMES)]
        features = VerifierFeatures(*row[:FEATURE_COUNT])
        probabilities.append(verifier(features, ratios if np.isfinite(ratios).all() else None)[0])
    is_target = labels.iou[is_counted] > MATCH_IOU
    return -np.log(np.where(is_target, probabilities, 1 - np.array(probabilities)).clip(1e-6)).mean()


def compute_losses_without(names, fit_rows, test_sets):
    rows = fit_rows.copy()
    rows[:, [COLUMN_NAMES.index(name) for name in names]] *= 0  # NaN still marks the untested candidates
    verifier = Verifier(fit_weights(rows))
    return np.array([compute_log_loss(verifier, test_rows) for test_rows in test_sets])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("fit_clips", type=Path)
    parser.add_argument("sequences", type=Path, nargs="+")
    parser.add_argument("--model", default="small")
    parser.add_argument("--rollouts", type=int, default=200, help="for each set")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    arguments.directory.mkdir(parents=True, exist_ok=True)
    model = Model.open(Bundle.open(arguments.model), "cpu", None, 1)
    fit_rows, *test_sets = (
        load_rollouts(model, directory, arguments.directory, arguments.rollouts)
        for directory in (arguments.fit_clips, *arguments.sequences)
    )
    baseline = compute_losses_without([], fit_rows, test_sets)
    print(f"{'log loss':36}", *(f"{loss:7.4f}" for loss in baseline))
    for title, names in FEATURE_GROUPS.items():
        if np.nan_to_num(fit_rows[:, [COLUMN_NAMES.index(name) for name in names]]).any():
            changes = compute_losses_without(names, fit_rows, test_sets) / baseline - 1
            print(f"without {title:28}", *(f"{change:+7.1%}" for change in changes), flush=True)


if __name__ == "__main__":
    main()
