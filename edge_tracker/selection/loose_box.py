"""Detects an initial box that was drawn far too large, and fits it to the object."""

from __future__ import annotations

import cv2
import numpy as np

from edge_tracker.geometry import Array, Box, NormalizedBox, get_box_center, warp_image
from edge_tracker.model import Model
from edge_tracker.tracking.templates import get_search_region

# SAM's mask grows to fill its prompt, so a loose box is tested with a smaller prompt, and fitted with a tight one.
_TEST_PROMPT_SCALE = 0.8
_FIT_PROMPT_SCALE = 0.64
_EDGE_MARGIN_PX = 1  # a side closer to the frame's edge is not shrunk
_MIN_SIZE_RATIO = 0.3  # of the mask's sides to the box's; a smaller mask is a detail of the object
# A logistic regression on exact boxes of training video and on 1.6 times larger ones. The limit is its 80% level.
_COLOR_WEIGHT = 0.36
_MAX_LOOSE_FILL = 0.82

# The box and its surroundings are resampled to a square. Radii are in units of half the box's width and height.
_PATCH_SIDE_PX = 96
_PATCH_RADIUS = 1.5
_CORE_RADIUS = 0.6
_BORDER_RADII = (0.66, 0.95)
_SURROUND_RADIUS = 1.05
_BIN_WIDTH = 22  # of each color channel
_BIN_COUNT = 256 // _BIN_WIDTH + 1


def tighten_loose_box(model: Model, frame: Array, box: Box) -> Box:
    """Return the extent of the object that `box` selects if neither its mask nor its colors fill `box`, else `box`."""
    size_ratios = np.divide(_predict_mask_extent(model, frame, box, _TEST_PROMPT_SCALE)[2:], box[2:])
    fill = size_ratios.max() + _COLOR_WEIGHT * _measure_border_color(frame, box)
    if fill >= _MAX_LOOSE_FILL:
        return box
    extent = _predict_mask_extent(model, frame, box, _FIT_PROMPT_SCALE)
    return extent if np.divide(extent[2:], box[2:]).min() > _MIN_SIZE_RATIO else box


def _measure_border_color(frame: Array, box: Box) -> float:
    """Return about 0 if the inner border of `box` has the colors of the surroundings, and 1 if those of its core."""
    step = _PATCH_RADIUS * np.array(box[2:]) / _PATCH_SIDE_PX
    matrix = np.column_stack([np.diag(step), get_box_center(box) - step * _PATCH_SIDE_PX / 2])
    patch = warp_image(frame, matrix, (_PATCH_SIDE_PX, _PATCH_SIDE_PX), cv2.BORDER_REFLECT)
    bins = (patch // _BIN_WIDTH) @ _BIN_COUNT ** np.arange(3)
    offsets = _PATCH_RADIUS * np.abs(2 * (np.arange(_PATCH_SIDE_PX) + 0.5) / _PATCH_SIDE_PX - 1)
    radii = np.maximum(offsets, offsets[:, None])
    core_bins = bins[radii < _CORE_RADIUS]
    border_bins = bins[(radii > _BORDER_RADII[0]) & (radii < _BORDER_RADII[1])]
    surround_bins = bins[radii > _SURROUND_RADIUS]
    core_histogram, surround_histogram = (
        np.bincount(values, minlength=_BIN_COUNT**3) / len(values) + 1e-3 for values in (core_bins, surround_bins)
    )
    posterior = core_histogram / (core_histogram + surround_histogram)
    core, border, surround = (posterior[values].mean() for values in (core_bins, border_bins, surround_bins))
    return float(np.clip((border - surround) / (core - surround + 0.02), -0.3, 1))


def _shrink_box(box: Box, scale: float, frame: Array) -> Box:
    """A side at the frame's edge stays there, because the object may be truncated."""
    low = np.array(box[:2], float)
    high = low + box[2:]
    inset = (1 - scale) / 2 * (high - low)
    left, top = (low + inset * (low >= _EDGE_MARGIN_PX)).tolist()
    right, bottom = (high - inset * (frame.shape[1::-1] - high >= _EDGE_MARGIN_PX)).tolist()
    return left, top, right - left, bottom - top


def _predict_mask_extent(model: Model, frame: Array, box: Box, prompt_scale: float) -> Box:
    """Segment `box`, scaled about its center. An empty mask has an extent of size 0."""
    prompt = _shrink_box(box, prompt_scale, frame)
    region = get_search_region(model.spec, prompt)
    logits = model.predict_mask_logits(model.crop_search_region(frame, [region]), region.normalize_box(prompt))
    side = model.spec.search_pixels
    mask = (cv2.resize(logits, (side, side)) > 0).astype(np.uint8)
    x, y, width, height = (value / side for value in cv2.boundingRect(mask))
    return region.denormalize_box(NormalizedBox(x + width / 2, y + height / 2, width, height))
