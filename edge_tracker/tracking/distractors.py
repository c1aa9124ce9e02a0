"""Short tracks of distractors: similar objects that were visible at the same time as the target."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge_tracker.decode import get_cell_centers
from edge_tracker.geometry import Array, NormalizedBox, get_box_center
from edge_tracker.tracking.camera_motion import SimilarityTransform, scale_point
from edge_tracker.tracking.candidates import Candidate, SearchResult
from edge_tracker.tracking.interface import KnownObject
from edge_tracker.tracking.params import DEFAULT_PARAMS, DistractorParams


@dataclass
class _Distractor:
    position: complex
    embedding: Array
    age_s: float = 0.0


class DistractorTracker:
    """`target_size` arguments are in pixels."""

    def __init__(self, params: DistractorParams = DEFAULT_PARAMS.distractors) -> None:
        self._params = params
        self._distractors: list[_Distractor] = []
        self._other_targets: list[_Distractor] = []

    def predict(self, camera_motion: SimilarityTransform, target_velocity: complex, elapsed_s: float) -> None:
        """Distractors are assumed to move with the target, as in a herd or in traffic."""
        for distractor in self._distractors:
            distractor.position = camera_motion(distractor.position) + target_velocity * elapsed_s
            distractor.age_s += elapsed_s
        self._distractors = [
            distractor for distractor in self._distractors if distractor.age_s < self._params.timeout_s
        ]

    def set_other_targets(self, targets: Sequence[KnownObject]) -> None:
        """Replace the distractors that other pipelines track."""
        self._other_targets = [
            _Distractor(complex(*get_box_center(target.box)), target.embedding)
            for target in targets
            if target.embedding is not None
        ]

    def update(self, search: SearchResult, target: Candidate, target_size: float) -> None:
        """Add the cells outside `target` whose embeddings are most similar to its own."""
        if (embeddings := search.maps.identity) is None:
            return
        params = self._params
        centers = get_cell_centers(round(len(embeddings) ** 0.5))
        similarities = embeddings @ embeddings[target.cell]
        x, y, width, height = target.normalized_box
        half_cell = centers[0, 0]
        for _ in range(params.max_new_per_update):
            similarities[
                (np.abs(centers[:, 0] - x) < params.exclusion_ratio * width + half_cell)
                & (np.abs(centers[:, 1] - y) < params.exclusion_ratio * height + half_cell)
            ] = 0
            cell = int(similarities.argmax())
            if similarities[cell] < params.min_similarity:
                break
            x, y = centers[cell].tolist()
            position = complex(*search.regions[0].denormalize_box(NormalizedBox(x, y, 0, 0))[:2])
            unmatched = [
                distractor
                for distractor in self._distractors
                if abs(distractor.position - position) > params.match_distance * target_size
            ]
            self._distractors = [_Distractor(position, embeddings[cell].copy()), *unmatched][: params.max_count]

    def compute_match_score(
        self, search: SearchResult, candidate: Candidate, target_similarity: float, target_size: float
    ) -> float:
        """Return 0 to 1: high if a distractor is at `candidate`, and more similar to it than `target_similarity`."""
        params = self._params
        position = complex(*get_box_center(candidate.box))
        embedding = search.get_embedding(candidate)
        best_score = 0.0
        for distractor in self._distractors + self._other_targets:
            position_std = target_size * (params.match_distance + distractor.age_s)
            proximity = math.exp(-0.5 * (abs(distractor.position - position) / position_std) ** 2)
            similarity_margin = target_similarity - float(distractor.embedding @ embedding)
            best_score = max(best_score, proximity / (1 + math.exp(params.similarity_gain * similarity_margin)))
        return best_score

    def compute_proximity_score(self, candidate: Candidate, target_distance: float, target_size: float) -> float:
        """Return 0 to 1: high if a distractor is closer to `candidate` than `target_distance` (in target sizes)."""
        position = complex(*get_box_center(candidate.box))
        distances = (
            abs(distractor.position - position) / target_size + distractor.age_s
            for distractor in self._distractors + self._other_targets
        )
        return max(math.tanh(target_distance - min(distances, default=math.inf)), 0.0)

    def rescale(self, scale_x: float, scale_y: float) -> None:
        for distractor in self._distractors:
            distractor.position = scale_point(distractor.position, scale_x, scale_y)
