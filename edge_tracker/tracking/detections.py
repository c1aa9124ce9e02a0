"""An external detector's boxes: search regions for a missed target, and objects that cannot be the target."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from edge_tracker.geometry import Array, Box, compute_iou, get_box_center, get_box_size
from edge_tracker.tracking.interface import FrameContext
from edge_tracker.tracking.params import DetectionParams

_NOT_SEARCHED = -1


class DetectionQueue:
    """Associates detections between frames by position, so that a newly appeared object is searched first."""

    def __init__(self, params: DetectionParams, distractor_timeout_s: float) -> None:
        self._params = params
        self._distractor_timeout_s = distractor_timeout_s
        self._boxes = np.zeros((0, 4))
        self._last_search_ids = np.zeros(0, int)  # for each box, the value of _search_id when it was last excluded
        self._distractor_ages_s = np.zeros(0)  # for each box, the time since it was visible apart from the target
        self._search_id = 0
        self._consecutive_search_count = 0
        self._age_s = 0.0

    def update(self, context: FrameContext, target_box: Box) -> None:
        """Replace the boxes. Without new detections, they move with the background until `timeout_s`."""
        params = self._params
        self._age_s += context.elapsed_s
        if len(self._boxes):
            self._distractor_ages_s += context.elapsed_s
            self._move_boxes(context)
            if context.is_cut or (context.detections is None and self._age_s > params.timeout_s):
                self.clear()
        if context.detections is None:
            return
        boxes = context.detections
        size_ratios = _get_sizes(boxes) / get_box_size(target_box)
        boxes = boxes[(size_ratios < params.max_size_ratio) & (size_ratios > 1 / params.max_size_ratio)]
        boxes = boxes[np.argsort(self._compute_costs(boxes, target_box), kind="stable")[: params.max_count]]
        previous_indices = self._associate_boxes(boxes)  # -1 selects the value that is appended for a new object
        self._last_search_ids = np.append(self._last_search_ids, _NOT_SEARCHED)[previous_indices]
        self._distractor_ages_s = np.append(self._distractor_ages_s, np.inf)[previous_indices]
        self._boxes = boxes
        self._age_s = 0.0

    def mark_distractors(self, target_box: Box) -> None:
        """Give low priority to the objects that are visible beside the tracked target, and high priority to itself."""
        if len(self._boxes):
            ious = compute_iou(self._boxes, target_box)
            is_target = ious > self._params.max_assigned_iou
            self._last_search_ids = np.where(is_target, _NOT_SEARCHED, self._search_id)
            self._distractor_ages_s[ious == 0] = 0
            self._distractor_ages_s[is_target] = np.inf
        self._consecutive_search_count = 0

    def is_distractor(self, box: Box) -> bool:
        """Return whether the detection that matches `box` best was recently visible apart from the tracked target."""
        if not len(self._boxes):
            return False
        ious = compute_iou(self._boxes, box)
        index = ious.argmax()
        is_recent = self._distractor_ages_s[index] < self._distractor_timeout_s
        return bool(is_recent and ious[index] > self._params.max_assigned_iou)

    def select_box(self, target_box: Box, assigned_boxes: Sequence[Box]) -> Box | None:
        """Return the detection to search in this frame, or None to use the re-detection schedule.

        Boxes that were never searched come first. The others alternate with the schedule, least recent first, so that
        a target which the detector misses is still found.
        """
        is_free = np.ones(len(self._boxes), bool)
        for box in assigned_boxes:
            is_free &= compute_iou(self._boxes, box) <= self._params.max_assigned_iou
        indices = np.flatnonzero(is_free)
        has_new_box = (self._last_search_ids[indices] == _NOT_SEARCHED).any()
        search_limit = self._params.max_consecutive_searches if has_new_box else 1
        if not len(indices) or self._consecutive_search_count >= search_limit:
            self._consecutive_search_count = 0
            return None
        costs = self._compute_costs(self._boxes[indices], target_box)
        index = indices[np.lexsort((costs, self._last_search_ids[indices]))[0]]
        self._consecutive_search_count += 1
        self._search_id += 1
        self._last_search_ids[index] = self._search_id
        x, y, width, height = self._boxes[index].tolist()
        return x, y, width, height

    def rescale(self, scale_x: float, scale_y: float) -> None:
        self._boxes = self._boxes * (scale_x, scale_y, scale_x, scale_y)

    def clear(self) -> None:
        self._boxes = self._boxes[:0]
        self._last_search_ids = self._last_search_ids[:0]
        self._distractor_ages_s = self._distractor_ages_s[:0]

    def _move_boxes(self, context: FrameContext) -> None:
        motion = context.camera_motion
        centers = motion.factor * _get_centers(self._boxes) + motion.shift
        sizes = self._boxes[:, 2:] * motion.scale
        self._boxes = np.hstack([np.column_stack([centers.real, centers.imag]) - sizes / 2, sizes])

    def _associate_boxes(self, boxes: Array) -> Array:
        """Return, for each of `boxes`, the index of its mutual nearest neighbor among the previous boxes, or -1."""
        if not len(boxes) or not len(self._boxes):
            return np.full(len(boxes), -1)
        distances = np.abs(_get_centers(boxes)[:, None] - _get_centers(self._boxes))
        nearest = distances.argmin(1)
        is_mutual = distances.argmin(0)[nearest] == np.arange(len(boxes))
        is_near = distances.min(1) < self._params.match_distance * _get_sizes(boxes)
        return np.where(is_mutual & is_near, nearest, -1)

    def _compute_costs(self, boxes: Array, target_box: Box) -> Array:
        distances = np.abs(_get_centers(boxes) - complex(*get_box_center(target_box))) / get_box_size(target_box)
        size_errors = np.abs(np.log(boxes[:, 2:] / target_box[2:])).mean(1)
        return np.log1p(distances) + self._params.size_weight * size_errors


def _get_centers(boxes: Array) -> Array:
    return boxes[:, 0] + boxes[:, 2] / 2 + 1j * (boxes[:, 1] + boxes[:, 3] / 2)


def _get_sizes(boxes: Array) -> Array:
    return np.sqrt(boxes[:, 2] * boxes[:, 3])
