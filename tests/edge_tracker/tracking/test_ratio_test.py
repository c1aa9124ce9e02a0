from contextlib import closing

import cv2
import numpy as np
import pytest

from edge_tracker import Tracker
from edge_tracker.bundle import Bundle
from edge_tracker.geometry import compute_iou
from edge_tracker.model import KeepRatioLevel, Model
from edge_tracker.tracking.appearance import Appearance, AppearanceModel
from edge_tracker.tracking.camera_motion import SimilarityTransform
from edge_tracker.tracking.candidates import search_candidates
from edge_tracker.tracking.descriptors import compute_mask_descriptors
from edge_tracker.tracking.params import DEFAULT_PARAMS
from edge_tracker.tracking.ratio_test import Keyframe
from edge_tracker.tracking.templates import TemplateMemory, get_search_region

TARGET_BOX = (300, 220, 48, 30)
NEIGHBOR_BOX = (400, 220, 48, 30)
TARGET_COLOR = (40, 40, 200)
NEIGHBOR_COLOR = (40, 70, 185)


def render_scene(*cars, seed=0):
    image = cv2.resize(np.random.default_rng(0).integers(95, 125, (60, 160, 3), np.uint8), (1280, 480))
    for (x, y, w, h), color in cars:
        cv2.rectangle(image, (x, y, w, h), color, cv2.FILLED)
        cv2.rectangle(image, (x + w // 4, y + h // 6, w // 5, 2 * h // 3), (50, 40, 30), cv2.FILLED)
    return cv2.add(image, np.random.default_rng(seed).integers(0, 20, image.shape, np.uint8))


FIRST_FRAME = render_scene((TARGET_BOX, TARGET_COLOR), (NEIGHBOR_BOX, NEIGHBOR_COLOR))


@pytest.fixture(scope="module")
def model():
    model = Model.open(Bundle.open("small"), "cpu", None, 1)
    with closing(model.backend):
        model.set_text("")
        TemplateMemory(model, FIRST_FRAME, TARGET_BOX)
        yield model


def search_box(model, frame, box):
    search = search_candidates(model, frame, [get_search_region(model.spec, box)], box, KeepRatioLevel.DEFAULT)
    candidate = search.candidates[0]
    assert compute_iou(candidate.box, box) > 0.5
    descriptors = compute_mask_descriptors(search.image, search.features, candidate.normalized_box)
    return search.image, candidate, Appearance(search.get_embedding(candidate), descriptors)


def compute_ratios(model, keyframe, box, color):
    """Test a car that is alone in a later frame."""
    gallery = AppearanceModel(search_box(model, FIRST_FRAME, TARGET_BOX)[2])
    image, candidate, appearance = search_box(model, render_scene((box, color), seed=1), box)
    keyframe.find_distractor(image, candidate)
    return keyframe.compute_ratios(candidate.box, appearance.descriptors, gallery.compare_appearance(appearance))


def make_keyframe(model, frame=FIRST_FRAME):
    return Keyframe(model, frame, TARGET_BOX, DEFAULT_PARAMS.ratio_test)


@pytest.mark.parametrize("box", [TARGET_BOX, NEIGHBOR_BOX, (330, 300, 48, 30)])
def test_ratios_separate_the_target_from_its_neighbor_at_any_position(model, box):
    assert compute_ratios(model, make_keyframe(model), box, TARGET_COLOR).color > 0.3
    assert compute_ratios(model, make_keyframe(model), box, NEIGHBOR_COLOR).color < -0.3


def test_keyframe_covers_the_surroundings_and_follows_the_camera(model):
    keyframe = make_keyframe(model)
    far_box = (1000, 220, 48, 30)
    assert compute_ratios(model, keyframe, far_box, NEIGHBOR_COLOR) is None
    keyframe.apply_camera_motion(SimilarityTransform(1, 600))
    assert compute_ratios(model, keyframe, far_box, NEIGHBOR_COLOR).color < -0.3


@pytest.mark.parametrize("zoom", [0.5, 2])
def test_keyframe_is_obsolete_after_a_large_zoom(model, zoom):
    keyframe = make_keyframe(model)
    keyframe.apply_camera_motion(SimilarityTransform(zoom))
    assert not keyframe.is_obsolete
    keyframe.apply_camera_motion(SimilarityTransform(zoom**2))
    assert keyframe.is_obsolete


def test_keyframe_neither_modifies_nor_refers_to_the_callers_frame(model):
    frame = FIRST_FRAME.copy()
    expected = compute_ratios(model, make_keyframe(model, frame), NEIGHBOR_BOX, NEIGHBOR_COLOR)
    assert np.array_equal(frame, FIRST_FRAME)
    keyframe = make_keyframe(model, frame)
    frame[:] = 0
    assert compute_ratios(model, keyframe, NEIGHBOR_BOX, NEIGHBOR_COLOR) == expected


def test_keyframe_search_is_cached_and_preserves_the_frames_mask(model):
    keyframe = make_keyframe(model)
    image, candidate, _ = search_box(model, FIRST_FRAME, TARGET_BOX)
    expected_mask = model.read_crop_features().mask_logits
    model.search_counts.clear()
    keyframe.find_distractor(image, candidate)
    keyframe.find_distractor(image, candidate)
    assert model.search_counts.total() == 1
    assert np.array_equal(model.read_crop_features().mask_logits, expected_mask)


@pytest.mark.parametrize(
    ("skip_threshold", "budget_ms", "is_searched"), [(1, None, True), (0, None, False), (1, 0.01, False)]
)
def test_keyframe_is_searched_only_for_a_doubtful_candidate_within_the_budget(
    monkeypatch, skip_threshold, budget_ms, is_searched
):
    calls = []
    monkeypatch.setattr(Keyframe, "find_distractor", lambda *arguments: calls.append(arguments))
    params = DEFAULT_PARAMS.with_overrides({"ratio_test.skip_threshold": skip_threshold})
    with Tracker("small", params=params, budget_ms=budget_ms) as tracker:
        tracker.start(FIRST_FRAME, TARGET_BOX)
        assert tracker.update(FIRST_FRAME).state == "tracking"
    assert len(calls) == is_searched


def test_similar_neighbor_does_not_replace_a_hidden_target():
    with Tracker("small") as tracker:
        tracker.start(FIRST_FRAME, TARGET_BOX)
        for seed in range(10):
            tracker.update(render_scene((TARGET_BOX, TARGET_COLOR), (NEIGHBOR_BOX, NEIGHBOR_COLOR), seed=seed))
        states = {tracker.update(render_scene((NEIGHBOR_BOX, NEIGHBOR_COLOR), seed=seed)).state for seed in range(40)}
        assert "tracking" not in states
        results = [tracker.update(FIRST_FRAME) for _ in range(10)]
    assert results[-1].state == "tracking"
    assert compute_iou(results[-1].box, TARGET_BOX) > 0.7
