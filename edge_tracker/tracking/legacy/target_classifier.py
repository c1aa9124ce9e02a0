"""An online classifier of the target and its surroundings, for a verifier that was fitted to its response."""

from __future__ import annotations

import numpy as np

from edge_tracker.decode import get_cell_centers
from edge_tracker.geometry import Array
from edge_tracker.tracking.candidates import Candidate, SearchResult

_LEARNING_RATE = 0.08
_RIDGE = 0.05
_RESPONSE_RANGE = (0.1, 1.2)
_LABEL_STD = 0.3  # as a fraction of the box's width and height
_MIN_LABEL_STD = 0.04  # normalized to the crop
_MIN_TARGET_RESPONSE = 0.05
_MIN_RESPONSE_GAIN = 0.25


class OnlineTargetClassifier:
    """Ridge regression from cell embeddings to a Gaussian label that is 1 on the target and 0 elsewhere.

    Unlike the templates, it also learns from negative examples such as distractors.
    """

    def __init__(self, search: SearchResult, target: Candidate) -> None:
        channel_count = 0 if search.maps.identity is None else search.maps.identity.shape[1]
        self._regularizer = _RIDGE * np.eye(channel_count)
        self._gram_matrix = self._regularizer.copy()
        self._label_correlation = np.zeros(channel_count)
        self._weights = np.zeros(channel_count, np.float32)
        self._mean_target_response = 1.0
        self._update_count = 0
        self.update(search, target)

    def compute_response(self, embeddings: Array | None) -> Array | float:
        """Return each cell's response, relative to the target's mean response."""
        if embeddings is None:
            return 1.0
        low, high = _RESPONSE_RANGE
        return np.minimum(np.maximum(embeddings @ self._weights / self._mean_target_response, low), high)

    def update(self, search: SearchResult, target: Candidate) -> None:
        if (embeddings := search.maps.identity) is None:
            return
        self._update_count += 1
        rate = max(1 / self._update_count, _LEARNING_RATE)
        cx, cy, width, height = target.normalized_box
        label_std = max(_LABEL_STD * width, _MIN_LABEL_STD), max(_LABEL_STD * height, _MIN_LABEL_STD)
        offsets = (get_cell_centers(round(len(embeddings) ** 0.5)) - (cx, cy)) / label_std
        labels = np.exp(-0.5 * (offsets**2).sum(1))
        self._gram_matrix += rate * (embeddings.T @ embeddings + self._regularizer - self._gram_matrix)
        self._label_correlation += rate * (labels @ embeddings - self._label_correlation)
        self._weights = np.linalg.solve(self._gram_matrix, self._label_correlation).astype(np.float32)
        response = max(float(embeddings[target.cell] @ self._weights), _MIN_TARGET_RESPONSE)
        self._mean_target_response += max(rate, _MIN_RESPONSE_GAIN) * (response - self._mean_target_response)
