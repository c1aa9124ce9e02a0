import numpy as np
import pytest

from edge_tracker.geometry import NormalizedBox
from edge_tracker.tracking.candidates import Candidate
from edge_tracker.tracking.mask_box import measure_mask_box
from edge_tracker.tracking.params import UpdateParams
from edge_tracker.tracking.reported_box import BoxCorrector

MASK_SIDE = 40


def make_mask_logits(box):
    """Logits that fall by 4 for each pixel of distance, and are -1 on the outline of `box`."""
    centers = np.arange(MASK_SIDE) + 0.5
    depth_x = MASK_SIDE * box.width / 2 - np.abs(centers - MASK_SIDE * box.cx)
    depth_y = MASK_SIDE * box.height / 2 - np.abs(centers - MASK_SIDE * box.cy)
    return 4 * np.minimum(depth_x, depth_y[:, None]) - 1


def make_corrector(head_box, mask_box, initial_box):
    target = Candidate(head_box, NormalizedBox(0.5, 0.5, 0.3, 0.3), 0, 1, 1, 0, mask_box=mask_box)
    return BoxCorrector(target, initial_box, UpdateParams(box_offset_gain=1))


@pytest.mark.parametrize("seed", range(20))
def test_mask_extent_has_subpixel_precision_and_ignores_a_distant_object(seed):
    rng = np.random.default_rng(seed)
    box = NormalizedBox(*rng.uniform(0.45, 0.6, 2), *rng.uniform(0.15, 0.4, 2))
    logits = np.maximum(make_mask_logits(box), make_mask_logits(NormalizedBox(0.05, 0.05, 0.1, 0.1)))
    estimate = NormalizedBox(box.cx + 0.01, box.cy, 1.2 * box.width, 1.2 * box.height)
    assert tuple(measure_mask_box(logits, estimate)) == pytest.approx(tuple(box), abs=0.15 / MASK_SIDE)


@pytest.mark.parametrize("center", [-0.5, 0.05, 1.5])
def test_box_apart_from_the_mask_has_no_extent(center):
    logits = make_mask_logits(NormalizedBox(0.5, 0.5, 0.3, 0.3))
    assert measure_mask_box(logits, NormalizedBox(center, center, 0.1, 0.1)) is None


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_mask_has_no_extent(value):
    box = NormalizedBox(0.5, 0.5, 0.3, 0.3)
    logits = make_mask_logits(box)
    logits[20, 20] = value
    assert measure_mask_box(logits, box) is None


def test_each_estimate_has_its_own_offset_from_the_initial_box():
    corrector = make_corrector((100, 100, 40, 40), (104, 104, 32, 32), initial_box=(100, 100, 40, 40))
    assert corrector.correct_box((200, 100, 40, 40)) == pytest.approx((200, 100, 40, 40))
    assert corrector.correct_box((200, 100, 40, 40), (204, 104, 32, 32)) == pytest.approx((200, 100, 40, 40))
    assert corrector.correct_box((200, 100, 40, 40), (212, 104, 16, 32)) == pytest.approx((205, 100, 30, 40))


def test_undersized_initial_box_shrinks_later_boxes_by_a_bounded_factor():
    corrector = make_corrector((100, 100, 40, 40), None, initial_box=(106, 106, 28, 28))
    assert corrector.correct_box((100, 100, 40, 40))[2:] == pytest.approx([40 * np.exp(-0.05)] * 2)
