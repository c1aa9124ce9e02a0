import numpy as np
import pytest
from fake_model import BLANK_FRAME, DISTRACTOR_EMBEDDING, FakeModel, FakeObject, make_object

from edge_tracker.geometry import compute_iou
from edge_tracker.tracking.camera_motion import IDENTITY, SimilarityTransform
from edge_tracker.tracking.interface import FrameContext
from edge_tracker.tracking.pipeline import TrackingPipeline
from edge_tracker.tracking.state_machine import Phase

INITIAL_BOX = (300, 160, 40, 40)


class Scenario:
    def __init__(self, **verifier_weights):
        self.model = FakeModel([FakeObject(INITIAL_BOX)], **verifier_weights)
        self.pipeline = TrackingPipeline(self.model, BLANK_FRAME, INITIAL_BOX)

    def run_frames(self, *objects, count=1, elapsed_s=1 / 30, motion=IDENTITY, detections=None):
        """Return the last result of `count` frames that contain `objects`."""
        self.model.objects = objects
        detections = None if detections is None else np.array(detections, float).reshape(-1, 4)
        context = FrameContext(BLANK_FRAME, elapsed_s, motion, detections=detections)
        return [self.pipeline.update(context) for _ in range(count)][-1]


@pytest.mark.parametrize("fps", [4, 30, 120])
def test_coasts_for_one_second_at_any_frame_rate(fps):
    scenario = Scenario()
    assert scenario.run_frames(count=fps - 1, elapsed_s=1 / fps).state == "coasting"
    assert scenario.run_frames(count=2, elapsed_s=1 / fps).state == "lost"


def test_tracks_below_one_frame_per_second():
    scenario = Scenario()
    assert {scenario.run_frames(make_object(300 + 5 * n), elapsed_s=2).state for n in range(6)} == {"tracking"}


def test_search_region_has_minimum_side():
    scenario = Scenario()
    scenario.run_frames(FakeObject((316, 176, 8, 8)), count=60)
    assert 50 < scenario.model.regions[0].side < 70


def test_templates_require_confident_unoccluded_untruncated_box():
    scenario = Scenario()
    scenario.run_frames(make_object(300, 0.6), count=12)
    assert scenario.pipeline.phase == Phase.TRACKING
    assert scenario.model.template_count == 1
    scenario.run_frames(make_object(300), count=12)
    assert scenario.model.template_count == 4
    scenario.run_frames(FakeObject((300, 160, 40, 15)), count=5)
    scenario.run_frames(make_object(-10), motion=SimilarityTransform(1, -310))
    assert scenario.run_frames(make_object(-10), count=12).state == "tracking"
    assert scenario.model.template_count == 4


def test_active_templates_are_initial_midpoint_and_latest():
    scenario = Scenario()
    for template_number in range(1, 60):
        scenario.run_frames(make_object(300), count=4)
        initial, midpoint, latest = scenario.model.active_template_numbers
        assert (initial, latest) == (0, template_number)
        assert abs(midpoint - template_number / 2) <= 1 + template_number / 6


def test_doubtful_candidate_moves_box_but_is_reported_as_coasting():
    scenario = Scenario()
    result = scenario.run_frames(make_object(320, 0.6), count=40)
    assert result.state == "coasting" and result.box == pytest.approx((320, 160, 40, 40), abs=0.5)
    assert scenario.run_frames(make_object(320, 0.78)).state == "tracking"


def test_occluded_margins_keep_size_and_block_templates():
    scenario = Scenario()
    result = scenario.run_frames(FakeObject((300, 160, 15, 40), margins_px=(0, 0, 25, 0)), count=12)
    assert result.box == pytest.approx(INITIAL_BOX, abs=1)
    assert scenario.model.template_count == 1


@pytest.mark.parametrize(("described_confidence", "expected_x"), [(0.8, 325), (0.4, 275)])
def test_description_decides_only_between_acceptable_candidates(described_confidence, expected_x):
    scenario = Scenario()
    scenario.model.text_embedding = np.array([0, 1, 0])
    result = scenario.run_frames(make_object(275, 0.9), make_object(325, described_confidence, DISTRACTOR_EMBEDDING))
    assert result.box[0] == pytest.approx(expected_x)


def test_previous_probability_counts_only_for_same_object():
    def get_state(x):
        scenario = Scenario(last_belief=0.5)
        scenario.run_frames(make_object(300), count=5)
        return scenario.run_frames(make_object(x, 0.4)).state

    assert (get_state(305), get_state(345)) == ("tracking", "coasting")


def test_coasting_box_follows_velocity_and_camera_motion():
    scenario = Scenario()
    for n in range(1, 11):
        scenario.run_frames(make_object(300 + 4 * n))
    result = scenario.run_frames(count=5, motion=SimilarityTransform(1, 10j))
    assert result.state == "coasting" and compute_iou(result.box, (360, 210, 40, 40)) > 0.8


def test_coasting_confidence_ignores_adjacent_candidate():
    result = Scenario().run_frames(make_object(345, 0.45))
    assert result.state == "coasting" and result.confidence < 0.05


def test_candidate_outside_frame_is_rejected():
    scenario = Scenario()
    scenario.run_frames(make_object(0), motion=SimilarityTransform(1, -300))
    assert scenario.run_frames(make_object(-45)).state == "coasting"


def test_recovers_full_size_after_gradual_occlusion():
    scenario = Scenario(resizing=-2)
    for height in range(40, 6, -3):
        scenario.run_frames(FakeObject((300, 160, 40, height)))
    assert scenario.run_frames(count=40).state == "lost"
    scenario.pipeline.suggest_boxes([INITIAL_BOX])
    assert scenario.run_frames(make_object(300), count=2).state == "tracking"


def test_recovery_needs_verification_and_reinitializes_filter():
    scenario = Scenario()
    scenario.run_frames(count=40)
    target = FakeObject((60, 60, 60, 60))
    scenario.pipeline.suggest_boxes([target.box])
    assert scenario.run_frames(target).state == "lost"
    assert scenario.run_frames(target).box == pytest.approx(target.box, abs=0.5)


@pytest.mark.parametrize("weights", [{"neighbour": -10}, {"response": 6, "constant": -6}], ids=str)
def test_known_distractor_is_rejected(weights):
    def get_state_after_occlusion(*distractors):
        scenario = Scenario(**weights)
        scenario.run_frames(make_object(300), *distractors, count=30)
        scenario.run_frames(make_object(255, 0.8, DISTRACTOR_EMBEDDING), motion=SimilarityTransform(1, -100))
        return scenario.pipeline.phase.state

    assert get_state_after_occlusion() == "tracking"
    assert get_state_after_occlusion(make_object(355, 0.1, DISTRACTOR_EMBEDDING)) == "coasting"


def test_new_detection_is_searched_before_known_ones():
    scenario = Scenario()
    clutter = [(x, y, 40, 40) for x in range(200, 500, 60) for y in (60, 260)]
    scenario.run_frames(make_object(300), detections=[INITIAL_BOX, *clutter])
    assert scenario.run_frames(count=40, detections=clutter).state == "lost"
    target = FakeObject((20, 300, 40, 40))
    assert scenario.run_frames(target, detections=[*clutter, target.box]).state == "lost"
    assert scenario.run_frames(target).box == pytest.approx(target.box, abs=0.5)


def test_detection_is_not_accepted_without_verification():
    scenario = Scenario()
    distractor = FakeObject((20, 300, 40, 40), 0.4)
    assert "tracking" not in {scenario.run_frames(distractor, detections=[distractor.box]).state for _ in range(60)}


def test_false_detections_do_not_starve_redetection():
    scenario = Scenario()
    scenario.run_frames(count=40)
    positions = np.random.default_rng(0).uniform((0, 0), (100, 320), (40, 2))
    states = [scenario.run_frames(make_object(300), detections=[(x, y, 40, 40)]).state for x, y in positions]
    assert states[-1] == "tracking"


@pytest.mark.parametrize("frames_before_rescale", [0, 1], ids=["suggested box", "previous best box"])
def test_rescale_converts_pending_search_positions(frames_before_rescale):
    scenario = Scenario()
    scenario.run_frames(count=40)
    scenario.pipeline.suggest_boxes([(520, 260, 40, 40)])
    for _ in range(frames_before_rescale):
        scenario.run_frames(FakeObject((520, 260, 40, 40)))
    scenario.pipeline.rescale(0.5, 0.25)
    result = scenario.run_frames(FakeObject((260, 65, 20, 10)), count=2 - frames_before_rescale)
    assert result.box == pytest.approx((260, 65, 20, 10), abs=0.5)


def test_rescale_converts_mean_aspect_ratio():
    scenario = Scenario()
    scenario.pipeline.rescale(1, 0.5)
    assert scenario.run_frames(count=40).state == "lost"
    assert scenario.pipeline.box[2:] == pytest.approx((40, 20), abs=0.1)
