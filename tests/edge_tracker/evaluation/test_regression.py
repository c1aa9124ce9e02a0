"""Accuracy thresholds of the bundled models. Raise a threshold when a change improves the score; never lower one."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from conftest import write_video

from edge_tracker.evaluation.erase import EraseTest
from edge_tracker.evaluation.protocols import FourStarts, OnePass
from edge_tracker.evaluation.scoring import evaluate_tracker
from edge_tracker.evaluation.tracker_spec import TrackerSpec
from edge_tracker.io.sequences import find_sequences
from edge_tracker.synthetic.flight import RenderedFlight

pytestmark = pytest.mark.slow

CLIPS_DIRECTORY = os.environ.get("EDGE_TRACKER_CLIPS")  # the aerial-dev dataset
# AUC is measured on this subset of aerial-dev. The erase test is short, so it runs on all sequences.
AUC_SEQUENCE_NAMES = {"MountainBike6", "person9", "wakeboard10", "Gull1"}
MAX_FALSE_LOSS = 0.05


class Thresholds(NamedTuple):
    min_four_start_auc: float
    min_one_pass_auc: float
    max_false_follow: float
    min_recovered: float


REAL_THRESHOLDS = {"small": Thresholds(0.6, 0.58, 0.1, 0.7), "tiny": Thresholds(0.59, 0.55, 0.15, 0.65)}
RENDERED_THRESHOLDS = Thresholds(0.7, 0.7, 0.1, 1)


@pytest.fixture(scope="module")
def rendered_sequences(tmp_path_factory):
    root = tmp_path_factory.mktemp("flights")
    for seed, size in enumerate([(960, 540), (640, 360)]):
        flight = RenderedFlight(90, size, seed)
        directory = root / f"flight{seed}"
        directory.mkdir()
        write_video(directory / "video.mp4", [frame.image for frame in flight])
        np.savetxt(directory / "groundtruth.txt", [flight.get_box(number) for number in range(90)], "%.2f", ",")
        (directory / "nlp.txt").write_text(flight.text)
    return find_sequences(root)


def assert_thresholds(model, auc_sequences, erase_sequences, thresholds):
    spec = TrackerSpec(model, {"backend": "cpu"})
    four_starts, one_pass = evaluate_tracker(spec, auc_sequences, [FourStarts(), OnePass()]).measures.values()
    (erase,) = evaluate_tracker(spec, erase_sequences, [EraseTest()]).measures.values()
    print(four_starts.overall, one_pass.overall, erase.overall)
    assert four_starts.overall["auc"] >= thresholds.min_four_start_auc, four_starts.sequences
    assert one_pass.overall["auc"] >= thresholds.min_one_pass_auc, one_pass.sequences
    assert erase.overall["false_follow"] <= thresholds.max_false_follow, erase.sequences
    assert erase.overall["recovered"] >= thresholds.min_recovered, erase.sequences
    assert erase.overall["false_loss"] <= MAX_FALSE_LOSS, erase.sequences


@pytest.mark.skipif(not CLIPS_DIRECTORY, reason="accuracy on real video requires EDGE_TRACKER_CLIPS")
@pytest.mark.parametrize("model", REAL_THRESHOLDS)
def test_accuracy_on_real_sequences(model):
    sequences = find_sequences(Path(CLIPS_DIRECTORY))
    auc_sequences = [sequence for sequence in sequences if sequence.name in AUC_SEQUENCE_NAMES]
    assert len(auc_sequences) == len(AUC_SEQUENCE_NAMES), f"EDGE_TRACKER_CLIPS must contain {AUC_SEQUENCE_NAMES}"
    assert_thresholds(model, auc_sequences, sequences, REAL_THRESHOLDS[model])


@pytest.mark.skipif(bool(CLIPS_DIRECTORY), reason="the test on real sequences replaces it")
@pytest.mark.parametrize("model", REAL_THRESHOLDS)
def test_accuracy_on_rendered_sequences(rendered_sequences, model):
    assert_thresholds(model, rendered_sequences, rendered_sequences, RENDERED_THRESHOLDS)
