import shutil

import numpy as np
import pytest
from conftest import run_python

from calibration.rollouts import RolloutLabels
from calibration.verifier import fit_weights
from edge_tracker import Tracker
from edge_tracker.bundle import Bundle
from edge_tracker.tracking.verifier import SERIALIZED_FEATURE_NAMES, Verifier, VerifierFeatures


def test_fit_recovers_true_weights_and_drops_those_of_the_wrong_sign():
    rng, names = np.random.default_rng(0), SERIALIZED_FEATURE_NAMES
    features = np.column_stack([rng.normal(size=(40_000, len(names) - 1)), np.ones(40_000)])
    true_weights = {"confidence": 1.5, "distance": -1.0, "constant": 0.5, "neighbour": 0.3}
    logits = sum(weight * features[:, names.index(name)] for name, weight in true_weights.items())
    ious = 0.8 * (rng.random(len(logits)) < 1 / (1 + np.exp(-logits)))
    same = fit_weights(
        np.column_stack([features, np.full((len(ious), 3), np.nan), ious, np.ones_like(ious), 0 * ious])
    ).same
    assert [same[name] for name in list(true_weights)[:3]] == pytest.approx([1.5, -1, 0.5], abs=0.1)
    assert "neighbour" not in same


def test_drifted_rows_lower_only_the_confidence():
    rows = np.zeros((400, len(SERIALIZED_FEATURE_NAMES) + 6))
    rows[:, -6:-3] = np.nan
    rows[::2, SERIALIZED_FEATURE_NAMES.index("unseen")] = 0.5
    rows[:, SERIALIZED_FEATURE_NAMES.index("constant")] = 1
    rows[:, -3:] = RolloutLabels(iou=0.8, is_probable=True, has_drifted=False)
    rows[:100, -3:] = RolloutLabels(iou=0, is_probable=True, has_drifted=True)
    probability, confidence = Verifier(fit_weights(rows))(VerifierFeatures(*rows[1, :-6]))
    assert probability > 0.99
    assert confidence == pytest.approx(0.75, abs=0.01)


def test_ratio_test_is_fitted_to_the_tested_rows_only():
    rng = np.random.default_rng(0)
    features = np.zeros((20_000, len(SERIALIZED_FEATURE_NAMES)))
    features[:, SERIALIZED_FEATURE_NAMES.index("constant")] = 1
    features[::2, SERIALIZED_FEATURE_NAMES.index("unseen")] = 0.5
    ratios = rng.uniform(-1, 0.3, (len(features), 3))
    ious = 0.8 * (rng.random(len(ratios)) < 1 / (1 + np.exp(-3 * ratios[:, 1] - 1)))
    ratios[:5000] = np.nan
    weights = fit_weights(np.column_stack([features, ratios, ious, np.ones_like(ious), 0 * ious]))
    assert [weights.ratio_test[name] for name in ("color_ratio", "token_ratio")] == pytest.approx([0, 3], abs=0.2)
    assert Verifier(weights)(VerifierFeatures(*features[0]), (0, -1, 0))[0] == pytest.approx(0.12, abs=0.03)
    ratios[:] = np.nan
    assert fit_weights(np.column_stack([features, ratios, ious, np.ones_like(ious), 0 * ious])).ratio_test is None


@pytest.mark.slow
def test_fit_verifier_command_updates_the_manifest(tmp_path, sequence, flight, images):
    arguments = [
        "-m",
        "convert.fit_verifier",
        "tiny",
        tmp_path / "clips",
        "--rollouts",
        10,
        "--out",
        tmp_path / "bundle",
    ]
    shutil.copytree(sequence, tmp_path / "clips/0")
    assert "requires 10" in run_python(*arguments, status=2).stderr
    for index in range(1, 10):
        shutil.copytree(sequence, tmp_path / f"clips/{index}")
    run_python(*arguments)
    verifier = Bundle.open(tmp_path / "bundle").manifest.model.verifier
    assert verifier and verifier != Bundle.open("tiny").manifest.model.verifier
    with Tracker(tmp_path / "bundle") as tracker:
        tracker.start(images[0], flight.get_box(0))
        assert (
            tracker.update(images[1]).confidence
            > 0.7
            > tracker.update(flight.render_image(2, with_target=False)).confidence
        )
