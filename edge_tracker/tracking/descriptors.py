"""Re-identification descriptors of a candidate, pooled under its mask so that they do not depend on the background."""

from __future__ import annotations

import math

import cv2
import numpy as np

from edge_tracker.decode import get_cell_centers
from edge_tracker.geometry import Array, NormalizedBox
from edge_tracker.model import CropFeatures

Descriptors = dict[str, Array]  # vectors by name, which are compared by Euclidean distance

CHANNEL_WEIGHTS = np.array([1, 2, 2], np.float32)  # YCrCb; chroma discriminates better than luma
_PATCH_SIDE_PX = 16
_GAUSSIAN = cv2.getGaussianKernel(_PATCH_SIDE_PX, 0.3 * _PATCH_SIDE_PX, cv2.CV_32F)
_PATCH_WEIGHTS = _GAUSSIAN * _GAUSSIAN.T
_MIN_MASK_WEIGHT = 0.04  # a candidate without a mask is described by its whole box
_BOX_MARGIN = 0.02  # normalized to the crop
_DIRECTION_LENGTH = 40.0  # of a normalized descriptor, so that its distances are comparable to color distances


def compute_mask_descriptors(image: Array, features: CropFeatures, box: NormalizedBox) -> Descriptors:
    """Describe the object at `box` in the search crop `image`."""
    mask_weights = (0.5 + _MIN_MASK_WEIGHT) + 0.5 * np.tanh(0.5 * features.mask_logits)
    return {
        "color": _compute_color_moments(sample_patch(image, box), sample_patch(mask_weights, box)),
        "token": _normalize_direction(_pool_tokens(features.tokens, mask_weights, box)),
        "pointer": _normalize_direction(features.object_pointer),
    }


def sample_patch(image: Array, box: NormalizedBox) -> Array:
    """Resample `box` of the square `image` to _PATCH_SIDE_PX."""
    cx, cy, w, h = (value * len(image) for value in box)
    side = _PATCH_SIDE_PX
    matrix = np.array([[w / side, 0, cx - (w + 1 - w / side) / 2], [0, h / side, cy - (h + 1 - h / side) / 2]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, matrix, (side, side), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _compute_color_moments(patch: Array, mask_weights: Array) -> Array:
    """Return the weighted means and standard deviations of the upper and the lower half."""
    colors = cv2.cvtColor(patch, cv2.COLOR_BGR2YCrCb).reshape(2, -1, 3) * CHANNEL_WEIGHTS
    weights = (mask_weights * _PATCH_WEIGHTS).reshape(2, 1, -1)
    weights /= weights.sum(2, keepdims=True)
    means = weights @ colors
    return np.concatenate([means, np.sqrt(weights @ (colors - means) ** 2)], None) * 0.5**0.5


def _pool_tokens(tokens: Array, mask_weights: Array, box: NormalizedBox) -> Array:
    """Return the mean token under the mask, minus the mean of all tokens that token filtering kept."""
    grid = math.isqrt(len(tokens))
    half_size = (box.width / 2 + _BOX_MARGIN, box.height / 2 + _BOX_MARGIN)
    coverage = ((half_size - np.abs(get_cell_centers(grid) - (box.cx, box.cy))) * grid + 0.5).clip(0, 1)
    cell_weights = cv2.resize(mask_weights, (grid, grid), interpolation=cv2.INTER_AREA).ravel()
    weights = (cell_weights * coverage[:, 0] * coverage[:, 1]) ** 2
    is_kept = tokens[:, 0] != 0
    return (weights / (weights.sum() + 1e-9) - is_kept / max(is_kept.sum(), 1)).astype(np.float32) @ tokens


def _normalize_direction(vector: Array) -> Array:
    return vector * (_DIRECTION_LENGTH / (float(vector @ vector) ** 0.5 + 1e-6))
