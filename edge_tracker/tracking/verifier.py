"""Maps a candidate's features to the probability that it is the target. `calibration.verifier` fits the weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edge_tracker.bundle import VerifierWeights
from edge_tracker.errors import InputError
from edge_tracker.tracking.legacy.verifier_weights import DEFAULT_WEIGHTS

_LOGIT_SMOOTHING = 0.005
_RATIO_RANGE = (-1.0, 0.3)  # a distractor that is much further than the target is no more evidence than none
RATIO_FEATURE_NAMES = ("logit", "color_ratio", "token_ratio", "pointer_ratio", "after_miss", "constant")


class VerifierFeatures(NamedTuple):
    """A drop or an increase is relative to the target's running mean: 0.9 is low for a target that averages 0.99."""

    confidence_logit: float
    score_logit: float
    second_best_score: float
    initial_similarity: float
    similarity: float
    classifier_response: float
    confidence_drop: float
    similarity_drop: float
    pattern_distance_increase: float
    palette_distance_increase: float
    innovation: float  # log(1 + the squared Mahalanobis distance from the prediction)
    distance: float  # log(1 + the distance from the prediction, in target sizes)
    size_change: float  # the sum of the absolute log ratios of the width and the height
    distractor_match: float
    distractor_proximity: float
    smallness: float  # inversely proportional to the size in pixels
    miss_duration: float  # 0 if the target was detected in the previous frame; approaches 1 while it is missed
    previous_logit: float  # of the previous frame's best candidate
    # Log distances between the descriptors under the mask. They replace the pattern and the palette.
    color_distance: float = 0.0
    color_distance_increase: float = 0.0
    token_distance: float = 0.0
    token_distance_increase: float = 0.0
    pointer_distance: float = 0.0
    pointer_distance_increase: float = 0.0
    bias: float = 1.0


# The key of each feature's weight in a manifest. Stored bundles depend on these strings.
_MANIFEST_KEYS = {
    "confidence_logit": "confidence",
    "score_logit": "score",
    "second_best_score": "rival",
    "initial_similarity": "first_likeness",
    "similarity": "likeness",
    "classifier_response": "response",
    "confidence_drop": "confidence_drop",
    "similarity_drop": "likeness_drop",
    "pattern_distance_increase": "colour_change",
    "palette_distance_increase": "palette_change",
    "innovation": "surprise",
    "distance": "distance",
    "size_change": "resizing",
    "distractor_match": "neighbour",
    "distractor_proximity": "neighbours_place",
    "smallness": "smallness",
    "miss_duration": "unseen",
    "previous_logit": "last_belief",
    "color_distance": "color_distance",
    "color_distance_increase": "color_distance_increase",
    "token_distance": "token_distance",
    "token_distance_increase": "token_distance_increase",
    "pointer_distance": "pointer_distance",
    "pointer_distance_increase": "pointer_distance_increase",
    "bias": "constant",
}
SERIALIZED_FEATURE_NAMES = tuple(_MANIFEST_KEYS[field] for field in VerifierFeatures._fields)

_MASK_FEATURE_NAMES = {name for name in SERIALIZED_FEATURE_NAMES if "_distance" in name}


class Verifier:
    """Three logistic regressions: same object while tracking, same object after a miss, and IoU over 0.5."""

    def __init__(self, weights: VerifierWeights | None) -> None:
        weights = weights or DEFAULT_WEIGHTS
        rows = weights.same, weights.again, weights.tight
        feature_names = {name for row in rows for name in row}
        self.uses_masks = bool(feature_names & _MASK_FEATURE_NAMES)
        self.uses_classifier = _MANIFEST_KEYS["classifier_response"] in feature_names
        ratio_weights = weights.ratio_test or {}
        unknown = feature_names - set(SERIALIZED_FEATURE_NAMES) | set(ratio_weights) - set(RATIO_FEATURE_NAMES)
        if unknown:
            raise InputError(f"the bundle's verifier has the unknown feature `{min(unknown)}`; upgrade edge-tracker")
        self.uses_ratio_test = self.uses_masks and weights.ratio_test is not None
        self._ratio_weights = np.array([ratio_weights.get(name, 0.0) for name in RATIO_FEATURE_NAMES])
        self._weights = np.array([[row.get(name, 0.0) for name in SERIALIZED_FEATURE_NAMES] for row in rows])

    def __call__(self, features: VerifierFeatures, ratios: Sequence[float] | None = None) -> tuple[float, float]:
        """Return P(the candidate is the target), and P(it is the target and its IoU is over 0.5)."""
        while_tracking, after_miss, is_accurate = (self._weights @ features).tolist()
        probability = _compute_sigmoid(after_miss if features.miss_duration else while_tracking)
        if ratios is not None:
            probability = _compute_sigmoid(self._ratio_weights @ make_ratio_features(features, probability, ratios))
        return probability, probability * _compute_sigmoid(is_accurate)


def make_ratio_features(features: VerifierFeatures, probability: float, ratios: Sequence[float]) -> list[float]:
    """Return the values of RATIO_FEATURE_NAMES, for a candidate that has `probability` before the ratio test."""
    low, high = _RATIO_RANGE
    clipped_ratios = (min(max(ratio, low), high) for ratio in ratios)
    return [compute_logit(probability), *clipped_ratios, float(features.miss_duration > 0), 1.0]


def _compute_sigmoid(logit: float) -> float:
    return 0.5 + 0.5 * math.tanh(logit / 2)


def compute_logit(probability: float) -> float:
    """Return the log odds, smoothed to be finite at 0 and 1."""
    return math.log((probability + _LOGIT_SMOOTHING) / (1 + _LOGIT_SMOOTHING - probability))
