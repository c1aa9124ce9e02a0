"""One target's update: predict, search, score the candidates, apply the state transition, and build the result."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

from edge_tracker.errors import NonFiniteOutputError
from edge_tracker.geometry import (
    Array,
    Box,
    CropRegion,
    box_from_center,
    compute_iou,
    get_box_center,
    get_box_size,
    scale_box,
)
from edge_tracker.model import KeepRatioLevel, Model
from edge_tracker.result import Result, State
from edge_tracker.tracking.appearance import Appearance, AppearanceModel
from edge_tracker.tracking.candidates import Candidate, SearchResult, search_candidates
from edge_tracker.tracking.descriptors import compute_mask_descriptors
from edge_tracker.tracking.detections import DetectionQueue
from edge_tracker.tracking.distractors import DistractorTracker
from edge_tracker.tracking.features import FeatureExtractor
from edge_tracker.tracking.interface import FrameContext, Hypothesis, KnownObject
from edge_tracker.tracking.kalman import BoxKalmanFilter
from edge_tracker.tracking.legacy.descriptors import compute_box_descriptors
from edge_tracker.tracking.legacy.target_classifier import OnlineTargetClassifier
from edge_tracker.tracking.params import DEFAULT_PARAMS, TrackerParams
from edge_tracker.tracking.proposals import ProposalGenerator
from edge_tracker.tracking.ratio_test import DistanceRatios, Keyframe
from edge_tracker.tracking.redetection import RedetectionScheduler
from edge_tracker.tracking.reported_box import BoxCorrector
from edge_tracker.tracking.state_machine import (
    Action,
    Observation,
    Phase,
    SearchMode,
    compute_transition,
    get_reported_state,
    select_search_mode,
)
from edge_tracker.tracking.templates import TemplateMemory, get_search_region
from edge_tracker.tracking.verifier import Verifier, VerifierFeatures, compute_logit


class ScoredCandidate(NamedTuple):
    candidate: Candidate
    appearance: Appearance
    features: VerifierFeatures
    hypothesis: Hypothesis
    ratios: DistanceRatios | None = None  # if the ratio test revised the hypothesis


class SearchPlan(NamedTuple):
    regions: list[CropRegion]
    expected_box: Box | None
    level: KeepRatioLevel = KeepRatioLevel.DEFAULT


class TrackingPipeline:
    """Implements `interface.Pipeline`. The caller estimates the camera motion and sets the model's text."""

    def __init__(self, model: Model, frame: Array, box: Box, params: TrackerParams = DEFAULT_PARAMS) -> None:
        self._model = model
        self._params = params
        self._verifier = Verifier(model.spec.verifier)
        self._templates = TemplateMemory(model, frame, box, params.update)
        region = get_search_region(model.spec, box)
        search = search_candidates(model, frame, [region], box, KeepRatioLevel.DEFAULT, params=params.search)
        if not search.candidates:
            raise NonFiniteOutputError
        target = max(search.candidates, key=lambda candidate: float(compute_iou(candidate.box, box)))
        if compute_iou(target.box, box) < params.update.min_initial_iou:
            target = target._replace(box=box, normalized_box=region.normalize_box(box), mask_box=None)

        self._box_corrector = BoxCorrector(target, box, params.update)
        self._kalman = BoxKalmanFilter(target.box, params.kalman)
        self._appearance = AppearanceModel(self._compute_appearance(search, target))
        self._classifier = OnlineTargetClassifier(search, target) if self._verifier.uses_classifier else None
        self._distractors = DistractorTracker(params.distractors)
        self._distractors.update(search, target, self._kalman.search_size)
        self._proposals = ProposalGenerator(params.redetection)
        self._proposals.update(search.image, target.normalized_box)
        self._keyframe = self._make_keyframe(frame, target.box)
        self._features = FeatureExtractor(self._kalman, self._distractors, target.confidence, params)
        self._redetection = RedetectionScheduler(
            self._kalman, self._proposals, model.spec.search_factor, params.redetection
        )
        self._detections = DetectionQueue(params.detections, params.distractors.timeout_s)

        self.phase = Phase.TRACKING
        self._search_mode = SearchMode.PREDICTION
        self._search = search
        self.scored_candidates: list[ScoredCandidate] = []  # of the last search
        self._embedding = search.get_embedding(target)  # of the last reliable frame
        self._other_boxes: list[Box] = []  # of the other targets
        self._previous_best_box = box
        self._observation = Observation(params.features.initial_probability, 0.0, is_in_frame=True, is_cut=False)
        self._confidence = 0.0  # of the last result
        self._reliable_frame_count = 0

    @property
    def box(self) -> Box:
        return self._kalman.box

    @property
    def search_region(self) -> CropRegion:
        return self._search.regions[0]

    @property
    def _probability(self) -> float:
        """Of the last best candidate, or 0 if there was none."""
        return max(self._observation.probability, 0.0)

    def update(self, context: FrameContext) -> Result:
        """Run all steps of an update for a target that is tracked alone."""
        self.predict(context)
        self.search(context)
        return self.apply_transition(context)

    def predict(self, context: FrameContext) -> KnownObject | None:
        kalman = self._kalman
        motion = context.camera_motion
        height, width = context.image.shape[:2]
        self._previous_best_box = motion.transform_box(self._previous_best_box)
        self._redetection.transform_suggestions(motion.transform_box)
        self._distractors.predict(motion, kalman.velocity, context.elapsed_s)
        if self._keyframe:
            self._keyframe.apply_camera_motion(motion)
            if self._keyframe.is_obsolete:
                self._keyframe = None
        kalman.predict(motion, context.elapsed_s)
        if self.phase.state == State.LOST:
            kalman.mark_lost()
        kalman.clamp_size(width, height)
        self._detections.update(context, kalman.box)
        if self.phase.state == State.LOST or context.is_cut:
            return None
        return KnownObject(kalman.box, self._embedding, was_tracked=self.phase == Phase.TRACKING)

    def search(self, context: FrameContext, other_targets: Sequence[KnownObject] = ()) -> list[Hypothesis]:
        params = self._params
        self._other_boxes = [target.box for target in other_targets]
        self._distractors.set_other_targets(other_targets)
        self._search_mode = select_search_mode(self.phase, self._search_mode, self._observation, params.transition)
        regions, expected_box, level = self._plan_search(context.image)
        had_candidates = bool(self._search.candidates)
        classify = self._classifier.compute_response if self._classifier else None
        self._search = search_candidates(
            self._model, context.image, regions, expected_box, level, classify, params.search
        )
        if not had_candidates and not self._search.candidates:  # repeated NaN: a cached template may contain one
            self._templates.reset()
        self.scored_candidates = [self._score_candidate(context, candidate) for candidate in self._search.candidates]
        if self._keyframe and self.scored_candidates and len(regions) == 1:
            self._apply_ratio_test(self._keyframe)
        return [scored.hypothesis for scored in self.scored_candidates]

    def apply_transition(self, context: FrameContext, vetoed: Sequence[int] = ()) -> Result:
        best = max(
            (scored for index, scored in enumerate(self.scored_candidates) if index not in vetoed),
            key=self._rank_candidate,
            default=None,
        )
        self._confidence = best.hypothesis.confidence if best else 0.0
        self._observation = Observation(
            probability=best.hypothesis.probability if best else -math.inf,
            time_since_update_s=self._kalman.time_since_update_s,
            is_in_frame=context.clip_box(self._kalman.box) is not None,
            is_cut=context.is_cut,
            is_centered=self._search_mode != SearchMode.REDETECTION,
            previous_probability=self._probability,
        )
        self.phase, action = compute_transition(self.phase, self._observation, self._params.transition)
        if best is None:
            box = self._box_corrector.correct_box(self._kalman.box)
        elif action in (Action.UPDATE, Action.REINITIALIZE):
            box = self._accept_candidate(context.image, best, action)
        else:
            box = self._handle_miss(best, action)
        return self._build_result(context, box, best)

    def extrapolate_box(self, context: FrameContext) -> Box | None:
        kalman = copy.copy(self._kalman)
        kalman.predict(context.camera_motion, context.elapsed_s)
        has_timed_out = kalman.time_since_update_s > self._params.transition.coast_timeout_s
        if self.phase.state == State.LOST or context.is_cut or has_timed_out:
            return None
        return context.clip_box(self._box_corrector.correct_box(kalman.box))

    def rescale(self, scale_x: float, scale_y: float) -> None:
        self._kalman.rescale(scale_x, scale_y)
        self._distractors.rescale(scale_x, scale_y)
        self._detections.rescale(scale_x, scale_y)
        self._keyframe = None
        self._redetection.transform_suggestions(lambda box: scale_box(box, scale_x, scale_y))
        self._previous_best_box = scale_box(self._previous_best_box, scale_x, scale_y)

    def suggest_boxes(self, boxes: list[Box]) -> None:
        self._redetection.suggested_boxes = boxes

    def _plan_search(self, frame: Array) -> SearchPlan:
        spec = self._model.spec
        kalman = self._kalman
        params = self._params.search
        if self._search_mode == SearchMode.REDETECTION:
            if box := self._detections.select_box(kalman.box, self._other_boxes):
                return SearchPlan([get_search_region(spec, box)], box)
            return SearchPlan(self._redetection.select_regions(frame), None)
        if self._search_mode == SearchMode.PREVIOUS_BEST:
            return SearchPlan([get_search_region(spec, self._previous_best_box)], self._previous_best_box)
        cx, cy, side = get_search_region(spec, kalman.box)
        side = side * kalman.search_size / kalman.size
        level = KeepRatioLevel.DEFAULT
        if self.phase == Phase.COASTING:
            side *= min(1 + kalman.innovation_std / params.position_std_per_scale, params.max_search_scale)
            level = KeepRatioLevel.HIGH
        return SearchPlan([CropRegion(cx, cy, side)], kalman.box, level)

    def _score_candidate(self, context: FrameContext, candidate: Candidate) -> ScoredCandidate:
        # Evidence accumulates over frames, but only for the object that was the previous frame's best candidate.
        previous_box = self._kalman.box if self.phase == Phase.TRACKING else self._previous_best_box
        is_same_object = compute_iou(candidate.box, previous_box) > self._params.features.min_same_object_iou
        previous_probability = self._probability if is_same_object else min(self._probability, 0.5)
        appearance = self._compute_appearance(self._search, candidate)
        features = self._features.compute_features(
            self._search,
            candidate,
            self._appearance.compare_appearance(appearance),
            context.elapsed_s,
            previous_probability,
        )
        box = self._box_corrector.correct_box(candidate.box, candidate.mask_box)
        is_possible = context.clip_box(box) and not self._detections.is_distractor(box)
        probability, confidence = self._verifier(features) if is_possible else (0.0, 0.0)
        return ScoredCandidate(candidate, appearance, features, Hypothesis(box, probability, confidence))

    def _apply_ratio_test(self, keyframe: Keyframe) -> None:
        """Revise the probabilities of the plausible candidates. It costs at most one forward pass."""
        min_probability = self._params.transition.candidate_threshold
        best = max(self.scored_candidates, key=lambda scored: scored.hypothesis.probability)
        probability = best.hypothesis.probability
        is_certain = self.phase == Phase.TRACKING and probability > self._params.ratio_test.skip_threshold
        if is_certain or probability < min_probability:
            return
        if self._model.allows_second_search:
            keyframe.find_distractor(self._search.image, best.candidate)
        for index, scored in enumerate(self.scored_candidates):
            if scored.hypothesis.probability <= min_probability:  # an impossible candidate stays so
                continue
            scores = self._appearance.compare_appearance(scored.appearance)
            if ratios := keyframe.compute_ratios(scored.candidate.box, scored.appearance.descriptors, scores):
                hypothesis = Hypothesis(scored.hypothesis.box, *self._verifier(scored.features, ratios))
                self.scored_candidates[index] = scored._replace(hypothesis=hypothesis, ratios=ratios)

    def _make_keyframe(self, frame: Array, box: Box) -> Keyframe | None:
        is_supported = self._verifier.uses_ratio_test and self._model.predicts_masks
        return Keyframe(self._model, frame, box, self._params.ratio_test) if is_supported else None

    def _rank_candidate(self, scored: ScoredCandidate) -> tuple[bool, bool, float]:
        """The description decides between similar candidates, but never displaces the only acceptable one."""
        probability = scored.hypothesis.probability
        is_acceptable = probability >= self._params.transition.track_threshold
        text_embedding = self._model.text_embedding
        text_similarity = 0.0 if text_embedding is None else float(scored.appearance.embedding @ text_embedding)
        logit = compute_logit(probability) + self._params.search.text_weight * text_similarity
        return is_acceptable, probability > 0, logit

    def _compute_appearance(self, search: SearchResult, candidate: Candidate) -> Appearance:
        if search.features and self._verifier.uses_masks:
            descriptors = compute_mask_descriptors(search.image, search.features, candidate.normalized_box)
        else:
            descriptors = compute_box_descriptors(search, candidate)
        return Appearance(search.get_embedding(candidate), descriptors)

    def _accept_candidate(self, frame: Array, best: ScoredCandidate, action: Action) -> Box:
        """Update all models with the target. Return the box to report, from its measured center and filtered size."""
        kalman = self._kalman
        params = self._params.update
        box = best.candidate.box
        is_discontinuous = (
            self._search_mode != SearchMode.PREDICTION and kalman.compute_distance(box) > params.max_continuous_distance
        )
        if action == Action.REINITIALIZE or is_discontinuous:
            kalman.reinitialize(box)
            self._redetection.reset()
        x, y, w, h = box
        height, width = frame.shape[:2]
        is_truncated = min(x, y, width - x - w, height - y - h) <= params.min_edge_margin_px
        kalman.update(box, is_truncated)
        self._detections.mark_distractors(box)
        # The network underestimates occlusion, which a sudden decrease of the area also indicates.
        area_ratio = (get_box_size(box) / kalman.mean_size) ** 2
        is_unoccluded = best.candidate.visibility > params.min_visibility and area_ratio > params.min_area_ratio
        if self._other_boxes:
            is_unoccluded &= bool(compute_iou(self._other_boxes, box).max() <= params.max_other_target_iou)
        is_certain = self._probability >= self._params.transition.report_threshold
        if not is_truncated and is_unoccluded and is_certain and self._confidence >= params.min_template_confidence:
            self._update_online_models(frame, best)
        filtered_box = box_from_center(*get_box_center(box), kalman.width, kalman.height)
        return self._box_corrector.correct_box(filtered_box, best.candidate.mask_box)

    def _handle_miss(self, best: ScoredCandidate, action: Action) -> Box:
        """Return a probable candidate's box, or else the predicted one with a confidence scaled by their IoU."""
        kalman = self._kalman
        candidate = best.candidate
        if action == Action.SOFT_UPDATE:
            deviation = kalman.compute_distance(candidate.box) / self._params.kalman.soft_update_std
            kalman.soft_update(candidate.box, self._probability * math.exp(-0.5 * deviation**2))
        self._previous_best_box = candidate.box
        if self._probability >= self._params.transition.track_threshold:
            return best.hypothesis.box
        self._confidence *= float(compute_iou(kalman.box, candidate.box))
        return self._box_corrector.correct_box(kalman.box)

    def _update_online_models(self, frame: Array, best: ScoredCandidate) -> None:
        search = self._search
        target = best.candidate
        self._reliable_frame_count += 1
        self._embedding = best.appearance.embedding
        self._features.update_baseline(best.features)
        self._templates.update(frame, search, target)
        # The offset selects the round-robin's idle frame.
        if (self._reliable_frame_count - 2) % self._params.ratio_test.keyframe_stride == 0:
            self._keyframe = self._make_keyframe(frame, target.box)
        match self._reliable_frame_count % 3:  # round-robin, to bound the latency of one frame
            case 1:
                self._appearance.update(best.appearance)
                self._distractors.update(search, target, self._kalman.search_size)
            case 2 if self._classifier:
                self._classifier.update(search, target)
            case 0:
                self._proposals.update(search.image, target.normalized_box)

    def _build_result(self, context: FrameContext, box: Box, best: ScoredCandidate | None) -> Result:
        visible_box = context.clip_box(box)
        if visible_box is None and best:
            visible_box = context.clip_box(best.hypothesis.box)
        if self.phase.state == State.LOST or visible_box is None:
            return Result(State.LOST)
        state = get_reported_state(self.phase, self._probability, self._params.transition)
        return Result(state, visible_box, self._confidence)
