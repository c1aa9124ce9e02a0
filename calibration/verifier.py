"""Fits the verifier's logistic regressions to rollouts."""

from __future__ import annotations

import numpy as np
from msgspec.structs import replace

from calibration.rollouts import MISS_IOU, iterate_rollouts
from edge_tracker.bundle import VerifierWeights
from edge_tracker.errors import InputError
from edge_tracker.evaluation.metrics import SUCCESS_IOU
from edge_tracker.geometry import Array
from edge_tracker.io.sequences import LabeledSequence
from edge_tracker.model import Model
from edge_tracker.tracking.ratio_test import DistanceRatios
from edge_tracker.tracking.verifier import (
    RATIO_FEATURE_NAMES,
    SERIALIZED_FEATURE_NAMES,
    Verifier,
    VerifierFeatures,
    make_ratio_features,
)

MATCH_IOU = 0.3  # candidates between MISS_IOU and this are ambiguous, and train only the box-quality model
_RIDGE = 40.0  # strong, because the frames of one clip are correlated
_NEWTON_STEPS = 15
_REFIT_INTERVAL = 40  # rollouts
_MIN_RATIO_SAMPLE_COUNT = 100
# The sign that each weight must have. A weight of the other sign would fit an artifact of the clips.
_POSITIVE_FEATURES = (
    "confidence_logit",
    "score_logit",
    "initial_similarity",
    "similarity",
    "classifier_response",
    "previous_logit",
)
_SIGNS = np.array(
    [0 if name == "bias" else 1 if name in _POSITIVE_FEATURES else -1 for name in VerifierFeatures._fields]
)


def fit_verifier(model: Model, sequences: list[LabeledSequence], rollout_count: int) -> tuple[VerifierWeights, Array]:
    """Return the weights and their training rows. Later rollouts use the interim fits, so the data are on-policy."""
    _set_interim_weights(model, model.spec.verifier)
    rollouts = []
    for rollout in iterate_rollouts(model, sequences, rollout_count):
        rollouts.append(rollout)
        if len(rollouts) % _REFIT_INTERVAL == 0:
            _set_interim_weights(model, fit_weights(np.vstack(rollouts)))
    if not rollouts:
        raise InputError("the sequences have no labeled frames to fit the verifier on")
    rows = np.vstack(rollouts)
    return fit_weights(rows), rows


def _set_interim_weights(model: Model, weights: VerifierWeights | None) -> None:
    """Without weights for the ratio test, it runs with the identity, so that the rollouts measure its features."""
    if weights and weights.ratio_test is None:
        weights = replace(weights, ratio_test={"logit": 1.0})
    model.spec = replace(model.spec, verifier=weights)


def select_unambiguous_rows(ious: Array, has_drifted: Array) -> Array:
    """Return a mask of the candidates that are clearly the target or clearly not, before any drift."""
    return ((ious > MATCH_IOU) | (ious < MISS_IOU)) & (has_drifted == 0)


def fit_weights(rows: Array) -> VerifierWeights:
    """`rows` are those of `run_rollout`."""
    features, ratios, labels = np.hsplit(rows, np.cumsum([len(VerifierFeatures._fields), len(DistanceRatios._fields)]))
    ious, is_probable, has_drifted = labels.T
    is_unambiguous = select_unambiguous_rows(ious, has_drifted)
    is_after_miss = features[:, VerifierFeatures._fields.index("miss_duration")] > 0
    problems = {
        "same": (is_unambiguous & ~is_after_miss, MATCH_IOU),
        "again": (is_unambiguous & is_after_miss, MATCH_IOU),
        # It includes accepted candidates on another object, because the confidence must allow for undetected drift.
        "tight": (is_probable > 0, SUCCESS_IOU),
    }
    weights = {}
    for name, (is_selected, min_iou) in problems.items():
        if not is_selected.any():
            raise InputError(f"verifier model {name!r} has 0 training samples; increase --rollouts or add sequences")
        weights[name] = _fit_signed_weights(features[is_selected], ious[is_selected] > min_iou)
    first_stage = VerifierWeights(**weights)
    is_tested = is_unambiguous & np.isfinite(ratios[:, 0])
    if is_tested.sum() < _MIN_RATIO_SAMPLE_COUNT:
        return first_stage
    ratio_weights = _fit_ratio_test(
        Verifier(first_stage), features[is_tested], ratios[is_tested], ious[is_tested] > MATCH_IOU
    )
    return replace(first_stage, ratio_test=ratio_weights)


def _fit_ratio_test(verifier: Verifier, features: Array, ratios: Array, labels: Array) -> dict[str, float]:
    inputs = [
        make_ratio_features(row, verifier(row)[0], row_ratios)
        for row, row_ratios in zip(map(VerifierFeatures._make, features), ratios, strict=True)
    ]
    weights = _fit_logistic_regression(np.array(inputs), labels)
    return dict(zip(RATIO_FEATURE_NAMES, weights.round(3).tolist(), strict=True))


def _fit_signed_weights(features: Array, labels: Array) -> dict[str, float]:
    """Remove features one at a time until all weights have the sign in _SIGNS."""
    columns = np.flatnonzero(features.any(0)).tolist()
    while True:
        weights = _fit_logistic_regression(features[:, columns], labels)
        effects = _SIGNS[columns] * weights * features[:, columns].std(0)
        if effects.min() >= 0:
            return {
                SERIALIZED_FEATURE_NAMES[column]: round(float(weight), 3)
                for column, weight in zip(columns, weights, strict=True)
            }
        del columns[effects.argmin()]


def _fit_logistic_regression(features: Array, labels: Array) -> Array:
    """Newton's method, with a ridge penalty on the standardized weights."""
    weights = np.zeros(features.shape[1])
    ridge = np.diag(_RIDGE * features.var(0) + 1e-2)
    for _ in range(_NEWTON_STEPS):
        probabilities = 0.5 + 0.5 * np.tanh(features @ weights / 2)
        hessian = features.T @ (features * (probabilities * (1 - probabilities))[:, None]) + ridge
        weights -= np.linalg.solve(hessian, features.T @ (probabilities - labels) + ridge @ weights)
    return weights
