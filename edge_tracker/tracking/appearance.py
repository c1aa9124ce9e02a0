"""A gallery of the target's past embeddings and descriptors, to compare candidates with."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from edge_tracker.geometry import Array
from edge_tracker.tracking.descriptors import Descriptors
from edge_tracker.tracking.memory import TemplatePool

_RECENT_COUNT = 8  # gallery entries for the latest updates
_LONG_TERM_COUNT = 24  # gallery entries spaced evenly over the whole track
_DISTANCE_FLOOR = 4.0  # the descriptor distance that box jitter alone causes
_INITIAL_ONLY_DESCRIPTORS = ("pointer",)  # it depends on the templates, so later values would follow a drift


class Appearance(NamedTuple):
    embedding: Array
    descriptors: Descriptors


class AppearanceScores(NamedTuple):
    initial_similarity: float  # cosine similarity with the initial embedding
    similarity: float  # the maximum over the gallery
    distances: dict[str, float]  # for each descriptor, the log of the minimum distance over the gallery


def compute_log_distance(gallery: Array, descriptor: Array) -> float:
    """Return the log of the distance from `descriptor` to the nearest row of `gallery`."""
    differences = gallery - descriptor
    return math.log(math.sqrt(min(np.einsum("ij,ij->i", differences, differences).tolist())) + _DISTANCE_FLOOR)


class AppearanceModel:
    def __init__(self, initial: Appearance) -> None:
        gallery_size = _RECENT_COUNT + _LONG_TERM_COUNT
        self._embeddings = np.tile(initial.embedding, (gallery_size, 1))
        self._galleries = {
            name: np.tile(vector, (1 if name in _INITIAL_ONLY_DESCRIPTORS else gallery_size, 1))
            for name, vector in initial.descriptors.items()
        }
        self._long_term_pool = TemplatePool(_LONG_TERM_COUNT)
        self._update_count = 0

    def compare_appearance(self, appearance: Appearance) -> AppearanceScores:
        similarities = (self._embeddings @ appearance.embedding).tolist()
        distances = {
            name: compute_log_distance(gallery, appearance.descriptors[name])
            for name, gallery in self._galleries.items()
        }
        return AppearanceScores(similarities[0], max(similarities), distances)

    def update(self, appearance: Appearance) -> None:
        self._update_count += 1
        rows = [_LONG_TERM_COUNT + self._update_count % _RECENT_COUNT]
        if (index := self._long_term_pool.allocate_slot()) is not None:
            rows.append(index)
        self._embeddings[rows] = appearance.embedding
        for name, gallery in self._galleries.items():
            if name not in _INITIAL_ONLY_DESCRIPTORS:
                gallery[rows] = appearance.descriptors[name]
