"""One search: crop the frame, run the network, and extract candidate boxes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from edge_tracker.decode import PRIOR_STD, decode_box, make_gaussian_prior
from edge_tracker.geometry import Array, Box, CropRegion, NormalizedBox
from edge_tracker.model import CropFeatures, KeepRatioLevel, Model, PredictionMaps
from edge_tracker.tracking.mask_box import measure_mask_box
from edge_tracker.tracking.params import DEFAULT_PARAMS, SearchParams

_MIN_NORMALIZED_SIDE = 1e-3


class Candidate(NamedTuple):
    box: Box  # includes the occluded part, if the network predicts it
    normalized_box: NormalizedBox  # in the search crop
    cell: int
    score: float
    confidence: float
    second_best_score: float  # the highest score of the other candidates
    response: float = 0.0  # of the online target classifier; 0 without one
    visibility: float = 1.0  # the unoccluded fraction of the box, if the network predicts occlusion
    mask_box: Box | None = None  # the extent of the network's mask, if it has one at `box`


class SearchResult(NamedTuple):
    image: Array
    regions: list[CropRegion]
    maps: PredictionMaps
    candidates: list[Candidate]
    features: CropFeatures | None = None  # of a network with masks; valid until the backend's next call

    def get_embedding(self, candidate: Candidate) -> Array:
        """Return the candidate's embedding, or a zero vector if the network has none."""
        return np.zeros(1, np.float32) if self.maps.identity is None else self.maps.identity[candidate.cell]


def search_candidates(
    model: Model,
    frame: Array,
    regions: list[CropRegion],
    expected_box: Box | None,
    level: KeepRatioLevel,
    classify: Callable[[Array | None], Array | float] | None = None,
    params: SearchParams = DEFAULT_PARAMS.search,
) -> SearchResult:
    """Search one region, or a 2x2 mosaic of four.

    With `expected_box`, on which the region is centered, cells near the center and of that size rank higher.
    `classify` maps the cells' embeddings to weights for their scores. Non-finite outputs yield no candidates.
    """
    grid = model.spec.grid
    image = model.crop_search_region(frame, regions)
    prior = make_gaussian_prior(grid, 0.5, 0.5, PRIOR_STD) if expected_box else None
    maps = model.search(image, prior, level)
    if not maps.is_finite:
        return SearchResult(image, regions, maps, [])
    responses = np.broadcast_to(classify(maps.identity), maps.score.shape) if classify else None
    ranking = maps.score.copy() if responses is None else maps.score * responses
    corrections = _compute_amodal_corrections(maps, params)
    visible_sizes = maps.boxes[:, 2:]
    maps = maps._replace(boxes=maps.boxes + corrections)
    if expected_box:  # some cells on the target predict a box that includes an adjacent object
        size_error = np.abs(np.log(maps.boxes[:, 2:] * regions[0].side / expected_box[2:] + 1e-6)).sum(1)
        ranking *= prior * np.exp(-params.shape_penalty * size_error)
    peaks = _extract_peaks(maps, ranking, grid, params)
    features = model.read_crop_features() if model.predicts_masks else None
    candidates = []
    for cell, box in peaks:
        mask_box = None
        if features and (extent := measure_mask_box(features.mask_logits, box)):
            amodal_extent = NormalizedBox(*map(operator.add, extent, corrections[cell].tolist()))
            mask_box = _denormalize_mosaic_box(amodal_extent, regions)
        visible_area, area = (math.prod(sizes.tolist()) for sizes in (visible_sizes[cell], maps.boxes[cell, 2:]))
        candidates.append(
            Candidate(
                box=_denormalize_mosaic_box(box, regions),
                normalized_box=box,
                cell=cell,
                score=float(maps.score[cell]),
                confidence=float(maps.confidence[cell]),
                second_best_score=max((float(maps.score[other]) for other, _ in peaks if other != cell), default=0.0),
                response=0.0 if responses is None else float(responses[cell]),
                visibility=visible_area / area if area else 1.0,
                mask_box=mask_box,
            )
        )
    return SearchResult(image, regions, maps, candidates, features)


def _compute_amodal_corrections(maps: PredictionMaps, params: SearchParams) -> Array:
    """Return the changes of center and size that add the occluded margins, so that a hidden part still counts."""
    if maps.margins is None:
        return np.zeros_like(maps.boxes)
    margins = maps.margins.reshape(-1, 2, 2) - params.margin_threshold * maps.boxes[:, None, 2:]
    before, after = (params.margin_gain * np.maximum(margins, 0)).swapaxes(0, 1)
    return np.concatenate([(after - before) / 2, before + after], 1)


def _extract_peaks(
    maps: PredictionMaps, ranking: Array, grid: int, params: SearchParams
) -> list[tuple[int, NormalizedBox]]:
    """Return the cell and the box of each peak, by non-maximum suppression. `ranking` is modified."""
    peaks: list[tuple[int, NormalizedBox]] = []
    while len(peaks) < params.max_candidates:
        cell = int(ranking.argmax())
        if peaks and ranking[cell] < params.min_candidate_score:
            break
        cx, cy, width, height = decode_box(maps.score, maps.boxes, cell, grid)
        peaks.append((cell, NormalizedBox(cx, cy, max(width, _MIN_NORMALIZED_SIDE), max(height, _MIN_NORMALIZED_SIDE))))
        # Suppress the cells whose predicted center is inside this box.
        ranking[(np.abs(maps.boxes[:, 0] - cx) < width / 2) & (np.abs(maps.boxes[:, 1] - cy) < height / 2)] = -1
        ranking[cell] = -1
    return peaks


def _denormalize_mosaic_box(box: NormalizedBox, regions: list[CropRegion]) -> Box:
    if len(regions) == 1:
        return regions[0].denormalize_box(box)
    column, row = box.cx > 0.5, box.cy > 0.5
    tile_box = NormalizedBox(2 * box.cx - column, 2 * box.cy - row, 2 * box.width, 2 * box.height)
    return regions[2 * row + column].denormalize_box(tile_box)
