"""Selects the search regions for a missed target. A frame is searched once, whatever its resolution."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from enum import Enum, auto
from itertools import cycle

import numpy as np

from edge_tracker.geometry import Array, Box, CropRegion
from edge_tracker.tracking.kalman import BoxKalmanFilter
from edge_tracker.tracking.params import RedetectionParams
from edge_tracker.tracking.proposals import MIN_TARGET_SIDE_PX, SCAN_SIDE_PX, ProposalGenerator

_MOSAIC_TILE_COUNT = 4
_MAX_TILES_PER_AXIS = 100


class Strategy(Enum):
    PREDICTION = auto()  # the Kalman prediction
    LOCAL_PROPOSALS = auto()  # a mosaic of the best proposals near the prediction
    BEST_LOCAL_PROPOSAL = auto()  # the best of those, at full resolution
    GLOBAL_PROPOSALS = auto()  # a mosaic of the best proposals in the next part of the frame, at the next scale
    LAST_IMAGE_POSITION = auto()  # the last detected position in the image, at the next scale
    LAST_SCENE_POSITION = auto()  # the same position, moved with the background
    TILE_SWEEP = auto()  # the next tile of the frame, in case the proposals miss the target


# One strategy for each search, repeated until the target is recovered.
SCHEDULE = tuple(
    strategy
    for fallback in (Strategy.LAST_IMAGE_POSITION, Strategy.LAST_SCENE_POSITION, Strategy.TILE_SWEEP)
    for strategy in (
        Strategy.PREDICTION,
        Strategy.LOCAL_PROPOSALS,
        Strategy.GLOBAL_PROPOSALS,
        fallback,
        Strategy.BEST_LOCAL_PROPOSAL,
        Strategy.GLOBAL_PROPOSALS,
    )
)


class RedetectionScheduler:
    def __init__(
        self, kalman: BoxKalmanFilter, proposals: ProposalGenerator, search_factor: float, params: RedetectionParams
    ) -> None:
        self._kalman = kalman
        self._proposals = proposals
        self._search_factor = search_factor
        self._params = params
        self.reset()

    def reset(self) -> None:
        self.suggested_boxes: list[Box] = []  # searched before the schedule continues
        self._schedule = cycle(SCHEDULE)
        self._use_counts = Counter[Strategy]()

    def transform_suggestions(self, transform: Callable[[Box], Box]) -> None:
        self.suggested_boxes = [transform(box) for box in self.suggested_boxes]

    def select_regions(self, frame: Array) -> list[CropRegion]:
        """Return one region, or four for a mosaic."""
        if self.suggested_boxes:
            return [CropRegion.from_box(self.suggested_boxes.pop(0), self._search_factor)]
        strategy = next(self._schedule)
        use_count = self._use_counts[strategy]
        self._use_counts[strategy] += 1
        scale = self._params.scales[use_count % len(self._params.scales)]
        match strategy:
            case Strategy.PREDICTION:
                return self._select_position(frame, self._kalman.center, 1.0)
            case Strategy.LOCAL_PROPOSALS:
                return self._select_local_proposals(frame, _MOSAIC_TILE_COUNT)
            case Strategy.BEST_LOCAL_PROPOSAL:
                return self._select_local_proposals(frame, 1)
            case Strategy.GLOBAL_PROPOSALS:
                return self._select_global_proposals(frame, scale, use_count)
            case Strategy.LAST_IMAGE_POSITION:
                return self._select_position(frame, self._kalman.last_image_position, scale)
            case Strategy.LAST_SCENE_POSITION:
                return self._select_position(frame, self._kalman.last_scene_position, scale)
            case Strategy.TILE_SWEEP:
                side = self._params.tile_region_scale * self._search_factor * self._kalman.mean_size
                x, y = self._get_tile_center(frame, side, use_count)
                return [CropRegion(x, y, side)]

    def _select_position(self, frame: Array, position: complex, scale: float) -> list[CropRegion]:
        """The position is clamped to the frame, because a target usually re-enters where it left."""
        mean_size = self._kalman.mean_size
        x, y = _clamp_position(frame, position, mean_size)
        return [CropRegion(x, y, self._params.position_region_scale * self._search_factor * mean_size * scale)]

    def _select_local_proposals(self, frame: Array, count: int) -> list[CropRegion]:
        center = _clamp_position(frame, self._kalman.center, self._get_scan_side(frame, 1) / 2)
        return self._select_proposals(frame, center, 1, count)

    def _select_global_proposals(self, frame: Array, scale: float, use_count: int) -> list[CropRegion]:
        """Each scale has its own sweep, which advances by one tile whenever that scale is used."""
        scales = self._params.scales
        cycle_count, scale_index = divmod(use_count, len(scales))
        tile_index = cycle_count * scales.count(scale) + scales[:scale_index].count(scale)
        center = self._get_tile_center(frame, self._get_scan_side(frame, scale), tile_index)
        return self._select_proposals(frame, center, scale, _MOSAIC_TILE_COUNT)

    def _select_proposals(self, frame: Array, center: Array, scale: float, count: int) -> list[CropRegion]:
        kalman = self._kalman
        target_size = np.array([kalman.width, kalman.height]) * (scale * kalman.mean_size / kalman.size)
        scan_region = CropRegion(center[0], center[1], self._get_scan_side(frame, scale))
        prior_positions = [kalman.center, kalman.last_image_position, kalman.last_scene_position]
        centers = self._proposals.propose_centers(frame, scan_region, target_size, prior_positions, count)
        side = self._search_factor * kalman.mean_size * scale / math.sqrt(count)
        return [CropRegion(x, y, side) for x, y in centers]

    def _get_scan_side(self, frame: Array, scale: float) -> float:
        """Return the side of the largest region in which the proposal generator still resolves the target."""
        return min(float(max(frame.shape[:2])), SCAN_SIDE_PX / MIN_TARGET_SIDE_PX * self._kalman.mean_size * scale)

    def _get_tile_center(self, frame: Array, side: float, index: int) -> Array:
        """Overlapping squares of `side` cover the frame in row-major order. `index` wraps around."""
        axes = []
        for length in frame.shape[1::-1]:
            count = min(1 + math.ceil(max(length - side, 0) / (self._params.tile_stride * side)), _MAX_TILES_PER_AXIS)
            axes.append(np.linspace(side / 2, length - side / 2, count) if count > 1 else [length / 2])
        centers = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
        return centers[index % len(centers)]


def _clamp_position(frame: Array, position: complex, margin_px: float) -> Array:
    frame_size = np.array(frame.shape[1::-1])
    margins = np.minimum(margin_px, frame_size / 2)
    return np.clip((position.real, position.imag), margins, frame_size - margins)
