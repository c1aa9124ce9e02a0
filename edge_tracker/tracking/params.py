"""The tunable parameters of the tracking pipeline.

Distances without a unit are multiples of the target's size, so that they do not depend on the zoom.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from edge_tracker.errors import InputError
from edge_tracker.model import TEMPLATE_CAPACITY
from edge_tracker.settings import parse_settings

# Parameters with these suffixes may be 0, which disables their effect. All others must be positive.
_OPTIONAL_SUFFIXES = ("_weight", "_penalty", "_gain", "_rate", "_threshold", "_score", "_iou", "_confidence")


@dataclass(frozen=True)
class TransitionParams:
    """Thresholds on the verifier's probability that the best candidate is the target."""

    track_threshold: float = 0.5  # accepts a candidate if the target was detected in the previous frame
    report_threshold: float = 0.75  # an accepted candidate below it moves the box, but is reported as `coasting`
    candidate_threshold: float = 0.1  # allows a soft update, and a centered search in the next frame
    recovery_threshold: float = 0.75  # accepts one after a miss, if the previous frame's reached track_threshold
    min_recovery_threshold: float = 0.6  # recovery_threshold falls to this during recovery_decay_interval_s
    recovery_decay_interval_s: tuple[float, float] = (2.0, 4.0)  # of the time since the last update
    coast_timeout_s: float = 1.0


@dataclass(frozen=True)
class SearchParams:
    max_candidates: int = 3
    min_candidate_score: float = 0.03  # does not apply to the best candidate
    shape_penalty: float = 1.0  # for each unit of log size difference from the expected box
    text_weight: float = 10.0  # of the cosine similarity with the description, in logits, when candidates are ranked
    margin_threshold: float = 0.03  # of the box's side; subtracted from the predicted occluded margins, as noise
    margin_gain: float = 1.0
    max_search_scale: float = 1.5  # of the search region, while coasting
    position_std_per_scale: float = 3.0  # the position uncertainty that would double the search region


@dataclass(frozen=True)
class KalmanParams:
    measurement_std: float = 0.06  # of a box's center
    camera_motion_std: float = 0.1  # the error of the camera motion estimate in one frame
    initial_velocity_std: float = 6.0  # per second
    process_noise: float = 60.0  # the initial growth of the velocity variance per second
    process_noise_range: float = 100.0  # the factor by which adaptation may raise or lower process_noise
    process_noise_gain: float = 0.1
    target_innovation: float = 0.5  # the normalized innovation squared at which process_noise is constant
    max_innovation: float = 6.0
    velocity_decay_s: float = 2.0  # time constant, while the target is missed
    max_prediction_s: float = 1.0
    size_gain: float = 0.6
    mean_size_gain: float = 0.06
    mean_size_weight: float = 0.4  # in the search size
    soft_update_std: float = 0.3  # a soft update's weight decays with distance, so that distractors do not pull


@dataclass(frozen=True)
class UpdateParams:
    """How an accepted candidate updates the box, the templates and the online models."""

    min_initial_iou: float = 0.4  # with the user's box; below it, the network's first box is ignored
    box_offset_gain: float = 0.75  # the fraction of the user's offset from the network's box that is kept
    max_box_offset: float = 0.4
    max_box_shrinkage: float = 0.05  # of the head's box, in log size; a user's box that is smaller still is an error
    mask_box_weight: float = 0.5  # of the mask's extent in the reported box; the rest is the head's box
    max_continuous_distance: float = 1.0  # a candidate further from the prediction reinitializes the filter
    min_edge_margin_px: float = 1.0  # a box closer to the frame's edge is truncated
    min_template_confidence: float = 0.5
    min_visibility: float = 0.72  # the unoccluded fraction of a box that may update the online models
    min_area_ratio: float = 0.5  # of such a box to the target's mean area
    max_other_target_iou: float = 0.1  # with more overlap, the online models would learn the other target
    template_stride: int = 4  # reliable frames between templates; each costs an encoding
    template_pool_size: int = 8


@dataclass(frozen=True)
class FeatureParams:
    """The verifier's features. Its weights are fitted for these values."""

    initial_probability: float = 0.9
    min_same_object_iou: float = 0.2  # between a candidate and the predicted box of the previous best one
    initial_similarity: float = 0.85
    initial_pattern_distance: float = 2.5
    initial_palette_distance: float = 2.0
    initial_color_distance: float = 2.6
    initial_token_distance: float = 3.2
    initial_pointer_distance: float = 3.5
    min_baseline_gain: float = 0.05  # of the running means
    size_tolerance_px: float = 4.0  # the size error of any box, which would dominate the ratio for a small one
    small_target_px: float = 16.0
    max_smallness: float = 2.0
    miss_duration_gain: float = 0.6


@dataclass(frozen=True)
class DistractorParams:
    max_count: int = 4
    max_new_per_update: int = 2
    min_similarity: float = 0.35  # cosine similarity with the target
    exclusion_ratio: float = 0.7  # cells within this fraction of the box's size from its center are the target's
    match_distance: float = 0.6
    similarity_gain: float = 10.0
    timeout_s: float = 3.0  # also of a detection that was a distractor; bounds the harm of a wrong association


@dataclass(frozen=True)
class RatioTestParams:
    """The comparison of doubtful candidates with the distractors in a keyframe."""

    skip_threshold: float = 0.95  # a tracked target with a higher probability is not tested, to save a forward pass
    keyframe_stride: int = 6  # reliable frames between keyframes
    keyframe_size: float = 10.0  # the side of the region around the target
    max_zoom: float = 4.0  # of the camera since the keyframe, in either direction
    max_distractors: int = 8  # the nearest of many more would be close by chance
    fill_ratio: float = 1.3  # of the removed area's sides to the target's
    cache_distance: float = 0.5  # a keyframe is not searched again this close to an earlier search


@dataclass(frozen=True)
class RedetectionParams:
    scales: tuple[float, ...] = (1.0, 0.55, 1.0, 1.8)  # of the mean size; the network tolerates the sizes between
    position_region_scale: float = 1.2
    tile_region_scale: float = 1.3
    tile_stride: float = 0.8  # as a fraction of the tile's side
    color_learning_rate: float = 0.25
    pattern_learning_rate: float = 0.4
    pattern_weight: float = 2.0
    distance_weight: float = 0.3
    distance_scale: float = 3.0


@dataclass(frozen=True)
class DetectionParams:
    """The use of boxes from an external detector."""

    max_count: int = 64  # those closest to the prediction in position and size are kept
    max_size_ratio: float = 3.0  # to the target's size, in either direction
    size_weight: float = 3.0  # of the log size ratio in the search order; the log distance has weight 1
    match_distance: float = 0.7  # between detections of one object in consecutive frames
    max_assigned_iou: float = 0.5  # with another target's box
    max_consecutive_searches: int = 3  # then one search follows the re-detection schedule
    timeout_s: float = 0.5


@dataclass(frozen=True)
class AssignmentParams:
    """The assignment of objects to several targets."""

    max_iou: float = 0.45  # hypotheses that overlap more are the same object
    max_containment: float = 0.8  # so are these, for a missed target: the intersection over the smaller area
    max_nested_area_ratio: float = 4.0  # a much smaller nested box is a separate object, as a person on a boat
    min_probability: float = 0.5  # a less probable hypothesis vetoes no other target's


@dataclass(frozen=True)
class TrackerParams:
    transition: TransitionParams = TransitionParams()
    search: SearchParams = SearchParams()
    kalman: KalmanParams = KalmanParams()
    update: UpdateParams = UpdateParams()
    features: FeatureParams = FeatureParams()
    distractors: DistractorParams = DistractorParams()
    ratio_test: RatioTestParams = RatioTestParams()
    redetection: RedetectionParams = RedetectionParams()
    detections: DetectionParams = DetectionParams()
    assignment: AssignmentParams = AssignmentParams()

    def __post_init__(self) -> None:
        for group, values in asdict(self).items():
            for name, value in values.items():
                numbers = value if isinstance(value, tuple) else (value,)
                may_be_zero = name.endswith(_OPTIONAL_SUFFIXES)
                if not numbers or not all(0 < number < math.inf or (may_be_zero and number == 0) for number in numbers):
                    raise InputError(f"{group}.{name} must be finite and {'>=' if may_be_zero else '>'} 0, not {value}")
        if not 2 <= self.update.template_pool_size < TEMPLATE_CAPACITY:
            raise InputError(f"update.template_pool_size must be from 2 to {TEMPLATE_CAPACITY - 1}")

    def with_overrides(self, overrides: Mapping[str, Any]) -> TrackerParams:
        """Return a copy with new values for keys of the form `GROUP.NAME`, such as `kalman.size_gain`."""
        groups = asdict(self)
        for key, value in overrides.items():
            group, _, name = key.partition(".")
            if group not in groups:
                raise InputError(f"unknown tracker parameter `{key}`; the groups are {', '.join(groups)}")
            groups[group][name] = value
        return parse_settings(TrackerParams, groups, "tracker parameters")


DEFAULT_PARAMS = TrackerParams()
