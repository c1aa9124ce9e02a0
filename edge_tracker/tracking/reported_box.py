"""Converts the network's two box estimates to the reported box, which follows the user's way of drawing."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from edge_tracker.geometry import Box, box_from_center, get_box_center
from edge_tracker.tracking.candidates import Candidate
from edge_tracker.tracking.params import UpdateParams


class BoxOffset(NamedTuple):
    """The offset of the user's initial box from an estimate of the same object."""

    x: float  # as a fraction of the width
    y: float  # as a fraction of the height
    log_width: float
    log_height: float

    @classmethod
    def from_boxes(cls, predicted_box: Box, initial_box: Box, params: UpdateParams, max_shrinkage: float) -> BoxOffset:
        shift = np.subtract(get_box_center(initial_box), get_box_center(predicted_box)) / predicted_box[2:]
        log_ratios = np.log(np.divide(initial_box[2:], predicted_box[2:]))
        offset = np.r_[shift, np.maximum(log_ratios, -max_shrinkage)]
        return cls(*(params.box_offset_gain * offset.clip(-params.max_box_offset, params.max_box_offset)).tolist())

    def transform_box(self, box: Box) -> Box:
        cx, cy = get_box_center(box)
        _, _, w, h = box
        return box_from_center(
            cx + self.x * w, cy + self.y * h, w * math.exp(self.log_width), h * math.exp(self.log_height)
        )


class BoxCorrector:
    """Averages the head's box and the mask's extent, each moved by its own offset from the user's initial box.

    The head's box keeps the templates' shape, and the mask follows the current pose. Only the head's box feeds back
    into the search, because templates that follow the mask drift.
    """

    def __init__(self, target: Candidate, initial_box: Box, params: UpdateParams) -> None:
        self._head_offset = BoxOffset.from_boxes(target.box, initial_box, params, params.max_box_shrinkage)
        # The mask may include a shadow, so the user's box can be much smaller.
        self._mask_offset = BoxOffset.from_boxes(target.mask_box or target.box, initial_box, params, math.inf)
        self._mask_weight = params.mask_box_weight

    def correct_box(self, head_box: Box, mask_box: Box | None = None) -> Box:
        head_box = self._head_offset.transform_box(head_box)
        if mask_box is None:
            return head_box
        pairs = zip(head_box, self._mask_offset.transform_box(mask_box), strict=True)
        x, y, width, height = (head + self._mask_weight * (mask - head) for head, mask in pairs)
        return x, y, width, height
