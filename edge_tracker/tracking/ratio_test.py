"""The ratio test: is a candidate nearer to the target's appearance, or to that of an object that was there before?

A keyframe is a recent reliable frame from which the target is removed, so whatever the network finds in it is a
distractor. A similar object that is taken for a hidden target was usually visible there already.
"""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

import cv2
import numpy as np

from edge_tracker.geometry import (
    Array,
    Box,
    CropRegion,
    box_from_center,
    clip_box,
    get_box_center,
    get_box_size,
    to_bgr,
)
from edge_tracker.model import KeepRatioLevel, Model
from edge_tracker.tracking.appearance import AppearanceScores, compute_log_distance
from edge_tracker.tracking.camera_motion import SimilarityTransform
from edge_tracker.tracking.candidates import Candidate, search_candidates
from edge_tracker.tracking.descriptors import Descriptors, compute_mask_descriptors
from edge_tracker.tracking.params import RatioTestParams
from edge_tracker.tracking.proposals import ProposalGenerator
from edge_tracker.tracking.templates import get_search_region


class DistanceRatios(NamedTuple):
    """For each descriptor, the log of the distance to the nearest distractor over the distance to the target."""

    color: float
    token: float
    pointer: float


class _Distractor(NamedTuple):
    search_center: complex  # in the keyframe
    descriptors: Descriptors


class Keyframe:
    """The surroundings of the target in one frame. It is searched on demand, and the results are cached."""

    def __init__(self, model: Model, frame: Array, box: Box, params: RatioTestParams) -> None:
        self._model = model
        self._params = params
        size = get_box_size(box)
        side = params.keyframe_size * size
        left, top, width, height = _round_box(box_from_center(*get_box_center(box), side, side), frame)
        scale = min(model.spec.search_pixels / (model.spec.search_factor * size), 1.0)  # a search crop's resolution
        image_size = math.ceil(scale * width), math.ceil(scale * height)
        self._image = to_bgr(cv2.resize(frame[top : top + height, left : left + width], image_size))
        self._scale = scale
        self._from_frame = SimilarityTransform(scale, -scale * complex(left, top))
        self._target_box = self._from_frame.transform_box(box)
        self._is_target_removed = False
        self._distractors = deque[_Distractor](maxlen=params.max_distractors)

    @property
    def is_obsolete(self) -> bool:
        """True once the camera has zoomed too far for a comparison."""
        return not 1 / self._params.max_zoom < self._from_frame.scale / self._scale < self._params.max_zoom

    def apply_camera_motion(self, motion: SimilarityTransform) -> None:
        self._from_frame = motion.inverse.compose(self._from_frame)

    def find_distractor(self, image: Array, candidate: Candidate) -> None:
        """Search the part of the keyframe that is most similar to `candidate` of the crop `image`, if it is new."""
        if not self._covers_box(candidate.box):
            return
        self._remove_target()
        box = self._propose_box(image, candidate)
        center = complex(*get_box_center(box))
        radius = self._params.cache_distance * get_box_size(box)
        if any(abs(center - distractor.search_center) < radius for distractor in self._distractors):
            return
        # The region's minimum side is in pixels of the original frame.
        region = get_search_region(self._model.spec, SimilarityTransform(1 / self._scale).transform_box(box))
        region = CropRegion(*(self._scale * value for value in region))
        with self._model.preserve_features():
            search = search_candidates(self._model, self._image, [region], box, KeepRatioLevel.DEFAULT)
            if search.features:
                best_box = search.candidates[0].normalized_box
                descriptors = compute_mask_descriptors(search.image, search.features, best_box)
                self._distractors.append(_Distractor(center, descriptors))

    def compute_ratios(self, box: Box, descriptors: Descriptors, scores: AppearanceScores) -> DistanceRatios | None:
        """Return None if the keyframe does not cover `box`. `scores` compare `descriptors` with the target's."""
        if not self._distractors or not self._covers_box(box):
            return None
        ratios = []
        for name in DistanceRatios._fields:
            gallery = np.array([distractor.descriptors[name] for distractor in self._distractors])
            ratios.append(compute_log_distance(gallery, descriptors[name]) - scores.distances[name])
        return DistanceRatios(*ratios)

    def _covers_box(self, frame_box: Box) -> bool:
        center = self._from_frame(complex(*get_box_center(frame_box)))
        height, width = self._image.shape[:2]
        return 0 <= center.real <= width and 0 <= center.imag <= height

    def _propose_box(self, image: Array, candidate: Candidate) -> Box:
        """Match the candidate's colors and pattern. A distractor is usually static, or moves with the target."""
        box = self._from_frame.transform_box(candidate.box)
        proposals = ProposalGenerator()
        proposals.update(image, candidate.normalized_box)
        height, width = self._image.shape[:2]
        region = CropRegion(width / 2, height / 2, max(width, height))
        priors = [complex(*get_box_center(box)), complex(*get_box_center(self._target_box))]
        ((x, y),) = proposals.propose_centers(self._image, region, np.array(box[2:]), priors, 1)
        return box_from_center(x, y, *box[2:])

    def _remove_target(self) -> None:
        """Fill the target's box with the mean color of its border. Most keyframes are never searched."""
        if self._is_target_removed:
            return
        self._is_target_removed = True
        fill_size = (self._params.fill_ratio * side for side in self._target_box[2:])
        fill_box = box_from_center(*get_box_center(self._target_box), *fill_size)
        left, top, width, height = _round_box(fill_box, self._image)
        pixels = self._image[top : top + height, left : left + width]
        pixels[:] = np.vstack([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]).mean(0)


def _round_box(box: Box, image: Array) -> tuple[int, int, int, int]:
    """Return the pixels of `image` that `box` touches, or its first pixel if there are none."""
    x, y, w, h = clip_box(box, image.shape[1], image.shape[0]) or (0, 0, 1, 1)
    return int(x), int(y), math.ceil(x + w) - int(x), math.ceil(y + h) - int(y)
