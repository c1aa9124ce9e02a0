"""Measures an object's box from the network's mask, with subpixel precision."""

from __future__ import annotations

import math

from edge_tracker.geometry import Array, NormalizedBox

_OUTLINE_LOGIT = -1.0  # below 0, because a low-resolution mask omits thin parts
_WINDOW_SCALE = 0.6  # the mask is measured within this fraction of the box's width and height from its center
_OUTSIDE_LOGIT = -10.0  # of the pixels beyond that window


def measure_mask_box(mask_logits: Array, box: NormalizedBox) -> NormalizedBox | None:
    """Return the extent of the mask around `box`, or None if the mask is empty or not finite there."""
    side = len(mask_logits)
    columns = _get_window(box.cx * side, box.width * side)
    rows = _get_window(box.cy * side, box.height * side)
    window = mask_logits[rows, columns]
    if not _OUTLINE_LOGIT < window.max(initial=_OUTSIDE_LOGIT) < math.inf:
        return None
    center_x, width = _measure_extent(window.max(0))
    center_y, height = _measure_extent(window.max(1))
    return NormalizedBox((columns.start + center_x) / side, (rows.start + center_y) / side, width / side, height / side)


def _get_window(center: float, length: float) -> slice:
    radius = _WINDOW_SCALE * length
    return slice(max(math.floor(center - radius), 0), max(math.ceil(center + radius), 0))


def _measure_extent(logits: Array) -> tuple[float, float]:
    """Return the center and the length of the interval between the outermost crossings of _OUTLINE_LOGIT."""
    values = [logit - _OUTLINE_LOGIT for logit in (_OUTSIDE_LOGIT, *logits.tolist(), _OUTSIDE_LOGIT)]
    inside_indices = [index for index, value in enumerate(values) if value > 0]
    first, last = inside_indices[0], inside_indices[-1]
    start = first - values[first] / (values[first] - values[first - 1])
    stop = last + values[last] / (values[last] - values[last + 1])
    return (start + stop - 1) / 2, stop - start  # values[1] is at the first pixel's center, 0.5
