import time
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import STORED
from fake_model import BLANK_FRAME, FakeModel, FakeObject, make_object

from edge_tracker import InputError, MultiTracker, Tracker
from edge_tracker.geometry import compute_iou
from edge_tracker.multi_tracker import MAX_TARGET_COUNT
from edge_tracker.tracking.assignment import find_vetoed_hypotheses
from edge_tracker.tracking.camera_motion import CameraMotionEstimator
from edge_tracker.tracking.interface import FrameContext, Hypothesis
from edge_tracker.tracking.params import AssignmentParams


def make_fake_tracker(*x_positions, **options):
    """Return a tracker with one target at each position, and the list of objects that its model detects."""
    objects = [make_object(x) for x in x_positions]
    tracker = MultiTracker(FakeModel(objects), **options)
    for fake_object in objects:
        tracker.add(BLANK_FRAME, fake_object.box)
    return tracker, objects


def get_states(results):
    return [result.state for result in results.values()]


def test_add_remove_primary_start_and_stop():
    tracker, objects = make_fake_tracker(50, 300, 550)
    assert list(tracker.update(BLANK_FRAME)) == [1, 2, 3] and tracker.primary == 1
    tracker.primary = 3
    tracker.remove(1)
    assert tracker.primary == 3 and tracker.add(BLANK_FRAME, objects[0].box) == 4
    tracker.remove(3)
    results = tracker.update(BLANK_FRAME)
    assert tracker.primary == 2 and {key: round(result.box[0]) for key, result in results.items()} == {2: 300, 4: 50}
    assert tracker.start(BLANK_FRAME, objects[2].box) == 5 == tracker.primary and list(tracker.results) == [5]
    tracker.stop()
    assert tracker.update(BLANK_FRAME) == {} and tracker.primary is None
    tracker.close()
    with pytest.raises(InputError, match="closed"):
        tracker.add(BLANK_FRAME, objects[0].box)


@pytest.mark.parametrize("target_id", [0, 2, None, "1", [1], np.array([1, 2])], ids=repr)
def test_unknown_target_id_is_rejected(target_id):
    tracker, _ = make_fake_tracker(50)
    with pytest.raises(InputError, match=r"there is no target .*; the target ids are \[1\]"):
        tracker.remove(target_id)
    with pytest.raises(InputError, match="there is no target"):
        tracker.primary = target_id


def test_add_beyond_limit_is_rejected():
    tracker, objects = make_fake_tracker(*range(10, 10 + 18 * MAX_TARGET_COUNT, 18))
    with pytest.raises(InputError, match=f"limit of {MAX_TARGET_COUNT} targets"):
        tracker.add(BLANK_FRAME, objects[0].box)
    assert len(tracker.update(BLANK_FRAME)) == MAX_TARGET_COUNT
    assert tracker.start(BLANK_FRAME, objects[0].box) == MAX_TARGET_COUNT + 1


def test_occluded_target_does_not_take_other_targets_object():
    single_tracker, single_objects = make_fake_tracker(345)
    tracker, objects = make_fake_tracker(300, 345)
    single_objects[:] = objects[:] = [make_object(300)]
    assert get_states(single_tracker.update(BLANK_FRAME)) == ["tracking"]
    for _ in range(60):
        results = tracker.update(BLANK_FRAME)
        assert results[1].state == "tracking" != results[2].state
    objects.append(make_object(345))
    assert [tracker.update(BLANK_FRAME) for _ in range(12)][-1][2].box == pytest.approx(objects[1].box, abs=1)


def test_target_that_passes_over_a_coasting_one_adds_no_templates():
    model = FakeModel([make_object(300), make_object(325)])
    tracker = MultiTracker(model)
    for fake_object in model.objects:
        tracker.add(BLANK_FRAME, fake_object.box)
    del model.objects[1]
    assert all(get_states(tracker.update(BLANK_FRAME)) == ["tracking", "coasting"] for _ in range(12))
    assert model.template_count == 1


def test_overlapping_targets_add_no_templates():
    for second_x, expected_count in ((325, 1), (400, 4)):
        model = FakeModel([make_object(300), make_object(second_x)])
        tracker = MultiTracker(model)
        for fake_object in model.objects:
            tracker.add(BLANK_FRAME, fake_object.box)
        assert all(get_states(tracker.update(BLANK_FRAME)) == ["tracking"] * 2 for _ in range(12))
        assert model.template_count == expected_count


@pytest.mark.parametrize("seed", range(20))
def test_assignment_leaves_no_two_accepted_hypotheses_on_one_object(seed):
    rng = np.random.default_rng(seed)
    hypotheses = [
        [Hypothesis((*rng.uniform(0, 50, 2), 40, 40), *rng.random(2)) for _ in range(rng.integers(4))] for _ in range(8)
    ]
    vetoes = find_vetoed_hypotheses(hypotheses, rng.random(8) < 0.5, AssignmentParams())
    best = [
        max((item for index, item in enumerate(row) if index not in vetoed), key=lambda item: item[1], default=None)
        for row, vetoed in zip(hypotheses, vetoes, strict=True)
    ]
    boxes = np.array([item.box for item in best if item and item.probability >= 0.5])
    assert len(boxes) and (np.triu(compute_iou(boxes[:, None], boxes), 1) <= 0.45).all()


@pytest.mark.parametrize(
    ("side", "was_tracked", "expected"), [(60, False, [0]), (60, True, []), (30, False, []), (90, True, [0])]
)
def test_assignment_of_nested_boxes(side, was_tracked, expected):
    hypotheses = [[Hypothesis((0, 0, 100, 100), 0.9, 0.9)], [Hypothesis((5, 5, side, side), 0.99, 0.8)]]
    assert find_vetoed_hypotheses(hypotheses, [True, was_tracked], AssignmentParams()) == [[], expected]


def test_camera_motion_is_estimated_once_per_frame(monkeypatch):
    tracker, objects = make_fake_tracker(50, 300)
    tracker.update(BLANK_FRAME, 1.0)
    objects.append(make_object(550))
    tracker.add(BLANK_FRAME, objects[-1].box)
    calls = []
    monkeypatch.setattr(CameraMotionEstimator, "estimate_motion", lambda *arguments: calls.append(arguments))
    tracker.update(BLANK_FRAME, 1.1)
    assert len(calls) == 1 and len(calls[0][2]) == 3


def test_update_target_replays_frames_for_one_target():
    tracker, objects = make_fake_tracker(50)
    latest_result = tracker.update(BLANK_FRAME, 5.0)[1]
    objects.append(make_object(200))
    target_id = tracker.add(BLANK_FRAME, objects[1].box, timestamp=4.0)
    for step in range(1, 11):
        objects[1] = make_object(200 + 20 * step)
        assert tracker.update_target(target_id, BLANK_FRAME, 4 + step / 10).state == "tracking"
    assert tracker.results[1] is latest_result
    objects.clear()  # so that the boxes are predictions, which show each target's time step
    results = tracker.update(BLANK_FRAME, 5.1)
    assert [result.box[0] for result in results.values()] == pytest.approx([50, 420], abs=2)


def test_budget_serves_primary_first_and_never_reports_skipped_target_as_tracking(monkeypatch):
    clock = SimpleNamespace(now_s=0.0)
    searched_x = []
    search = FakeModel.search

    def search_for_10_ms(model, *arguments):
        clock.now_s += 0.010
        searched_x.extend(round(region.cx - 20) for region in model.regions)
        return search(model, *arguments)

    monkeypatch.setattr(FakeModel, "search", search_for_10_ms)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now_s)
    tracker, objects = make_fake_tracker(50, 200, 350, 500, budget_ms=25)
    tracker.primary = 3
    for frame_index in range(1, 10):
        searched_x.clear()
        shift = 5 * frame_index
        objects[:] = [make_object(x + shift) for x in (50, 200, 350, 500)]
        results = tracker.update(BLANK_FRAME, motion=[[1, 0, 5], [0, 1, 0]])
        assert searched_x == [350 + shift, (50, 200, 500)[(frame_index - 1) % 3] + shift]
        assert [round(result.box[0]) - shift for result in results.values()] == [50, 200, 350, 500]
        for result in results.values():
            assert result.state == ("tracking" if round(result.box[0]) in searched_x else "coasting")


@pytest.mark.parametrize("model", ["tiny", STORED / "bundle-1"], ids=["SAM", "ViT"])
def test_shared_model_matches_separate_models(model, flight, images, monkeypatch):
    # Without camera motion and known distractors, a target's inputs are the same in both cases.
    monkeypatch.setattr(
        "edge_tracker.tracking.frame_history.FrameHistory.advance", lambda _, frame, *__: FrameContext(frame, 1 / 30)
    )
    monkeypatch.setattr("edge_tracker.tracking.distractors.DistractorTracker.set_other_targets", lambda *_: None)
    selections = [(flight.get_box(0), flight.text), ((60, 60, 50, 40), "a green tree")]
    expected = []
    with Tracker(model) as tracker:
        for selection in selections:
            tracker.start(images[0], *selection)
            expected.append([tracker.update(image) for image in images[1:10]])
    with MultiTracker(model) as tracker:
        for selection in selections:
            tracker.add(images[0], *selection)
        actual = [tracker.update(image).values() for image in images[1:10]]
    assert list(map(list, zip(*actual, strict=True))) == expected


def test_detections_recover_target_outside_search_schedule():
    def count_frames_to_recovery(use_detections):
        tracker, objects = make_fake_tracker(50)
        objects.clear()
        for _ in range(40):
            tracker.update(BLANK_FRAME)
        objects.append(FakeObject((560, 300, 40, 40)))
        detections = [objects[0].box] if use_detections else None
        states = [tracker.update(BLANK_FRAME, detections=detections)[1].state for _ in range(5)]
        return states.index("tracking") + 1 if "tracking" in states else None

    assert (count_frames_to_recovery(True), count_frames_to_recovery(False)) == (2, None)


def test_detection_that_was_visible_beside_the_target_is_not_followed():
    def get_final_state(use_detections):
        tracker, objects = make_fake_tracker(100)
        objects.append(make_object(142))
        for frame_index in range(12):
            if frame_index == 5:
                del objects[0]
            detections = [fake_object.box for fake_object in objects] if use_detections else None
            result = tracker.update(BLANK_FRAME, detections=detections)[1]
        return result.state

    assert (get_final_state(False), get_final_state(True)) == ("tracking", "coasting")


def test_point_inside_detection_selects_smallest_box():
    detections = [(0, 0, 600, 300), (290, 150, 50, 60), (10, 10, 5, 5)]
    result = Tracker(FakeModel([make_object(300)])).start(BLANK_FRAME, point=(320, 180), detections=detections)
    assert result.box == (290, 150, 50, 60)


@pytest.mark.parametrize(
    "detections",
    [[], (), np.zeros((0, 4)), [(5, 5, 0, 0), (-90, 0, 40, 40), (0, 0, 1e308, 1e308)], np.ones((3, 4), "u2") * 9],
)
def test_empty_and_degenerate_detections_are_accepted(detections):
    tracker, _ = make_fake_tracker(300)
    assert get_states(tracker.update(BLANK_FRAME, detections=detections)) == ["tracking"]


@pytest.mark.parametrize(
    ("detections", "message"),
    [
        ([(1, 2, 30, 40, 0.9, 0)], r"shape \(1, 6\)"),
        ([1, 2, 30, 40], r"shape \(4,\)"),
        ([(1, 2, 3, 4), (1, 2)], "rows of four numbers"),
        ([{"box": 1}], "rows of four numbers"),
        ([(1, np.nan, 3, 4)], "NaN"),
        ([(9, 9, -3, 4)], "negative"),
        ([(0.5, 0.5, 0.1, 0.1)], "give pixels"),
        (np.full((10_001, 4), 9), "at most 10000 rows"),
    ],
)
def test_invalid_detections_are_rejected(detections, message):
    tracker, _ = make_fake_tracker(300)
    with pytest.raises(InputError, match=message):
        tracker.update(BLANK_FRAME, detections=detections)
    assert get_states(tracker.update(BLANK_FRAME)) == ["tracking"]
