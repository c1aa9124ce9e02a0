"""The public tracker for several targets."""

from __future__ import annotations

import math
import shlex
import time
from collections.abc import Sequence
from numbers import Real
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from edge_tracker import arguments
from edge_tracker.bundle import Bundle
from edge_tracker.errors import InputError, NotFound
from edge_tracker.geometry import Array, Box
from edge_tracker.model import Model
from edge_tracker.result import Match, Result, State
from edge_tracker.selection.click import find_box_at_point, find_detection_at_point
from edge_tracker.selection.grounding import TextGrounder
from edge_tracker.selection.loose_box import tighten_loose_box
from edge_tracker.selection.redetection import TextRedetector
from edge_tracker.target import Target
from edge_tracker.tracking.assignment import find_vetoed_hypotheses
from edge_tracker.tracking.frame_history import FrameHistory
from edge_tracker.tracking.interface import FrameContext, Pipeline
from edge_tracker.tracking.latency import LatencyController
from edge_tracker.tracking.legacy.prompts import open_prompt_model
from edge_tracker.tracking.params import DEFAULT_PARAMS, TrackerParams
from edge_tracker.tracking.pipeline import TrackingPipeline
from edge_tracker.tracking.reference import ReferencePipeline

MAX_TARGET_COUNT = 32


class MultiTracker:
    """Tracks up to MAX_TARGET_COUNT targets with one model. Use it from one thread at a time.

    `model` is the name of a bundled model or a bundle's directory. `backend` is "auto", "cpu" or "tensorrt", and
    `precision` is "int8", "fp16" or "fp32" if the bundle has several. While updates would exceed `budget_ms`, searches
    keep fewer tokens, and then targets other than the primary one are skipped in round-robin order. With `masks`,
    each `tracking` result has a segmentation `mask`.
    """

    def __init__(
        self,
        model: str | Path | Model = "small",
        threads: int = 1,
        backend: str = "auto",
        precision: str | None = None,
        budget_ms: float | None = None,
        *,
        masks: bool = False,
        params: TrackerParams = DEFAULT_PARAMS,
    ) -> None:
        if budget_ms is not None and not (isinstance(budget_ms, Real) and 0 < budget_ms < math.inf):
            raise InputError(f"budget_ms must be a number of milliseconds above zero, not {budget_ms!r}")
        if not isinstance(params, TrackerParams):
            raise InputError(f"params must be a TrackerParams, not {type(params).__name__}")
        self._params = params
        self._grounder: TextGrounder | None = None
        self._model_name = "MODEL"
        owns_model = isinstance(model, str | Path)
        if isinstance(model, str | Path):
            bundle = Bundle.open(model)
            self._grounder = TextGrounder(bundle) if bundle.has_detector else None
            self._model_name = str(model)
            model = Model.open(bundle, backend, precision, threads)
        if masks and not model.predicts_masks:
            if owns_model:
                model.backend.close()
            raise InputError("masks=True needs a model with a mask decoder, such as `small`; this one is a ViT")
        self._returns_masks = masks
        self.backend = model.backend.name
        self._models = [model]  # the model and its forks; reused, because a backend frees memory only when it closes
        self._prompt_model = model if model.accepts_prompts else None
        self._latency = LatencyController(model, budget_ms) if budget_ms else None
        self._targets: dict[int, Target] = {}
        self._primary: int | None = None
        self._next_target_id = 1

    def add(
        self,
        frame: Array,
        box: Sequence[float] | Array | None = None,
        text: str | None = None,
        *,
        point: Sequence[float] | Array | None = None,
        timestamp: float | None = None,
        detections: ArrayLike | None = None,
    ) -> int:
        """Add a target and return its id. Ids count from 1 and are never reused. If this raises, nothing changes.

        `text` alone selects the best match. A `point` inside one of `detections` selects that box.
        """
        if len(self._targets) >= MAX_TARGET_COUNT:
            raise InputError(f"the limit of {MAX_TARGET_COUNT} targets is reached; remove one first")
        return self._insert_target(self._create_target(frame, box, text, point, timestamp, detections))

    def start(
        self,
        frame: Array,
        box: Sequence[float] | Array | None = None,
        text: str | None = None,
        *,
        point: Sequence[float] | Array | None = None,
        timestamp: float | None = None,
        detections: ArrayLike | None = None,
    ) -> int:
        """Like `add`, but the new target replaces all others."""
        target = self._create_target(frame, box, text, point, timestamp, detections)
        self.stop()
        return self._insert_target(target)

    def update(
        self,
        frame: Array,
        timestamp: float | None = None,
        motion: ArrayLike | None = None,
        detections: ArrayLike | None = None,
        *,
        target_ids: Sequence[int] | None = None,
    ) -> dict[int, Result]:
        """Track all targets in the next frame, and return their results by id.

        `timestamp` is the capture time in seconds. `motion` is the known camera motion: a 2x3 similarity transform from
        the previous frame's pixels to this one's. `detections` are rows of x, y, w, h from another detector.
        `target_ids` limits the update to those targets, while `update_target` replays older frames for another.
        """
        self._update_targets(
            list(self._targets if target_ids is None else target_ids), frame, timestamp, motion, detections
        )
        return self.results

    def update_target(
        self,
        target_id: int,
        frame: Array,
        timestamp: float | None = None,
        motion: ArrayLike | None = None,
        detections: ArrayLike | None = None,
    ) -> Result:
        """Advance one target only, to replay the frames since the older one on which it was added."""
        target = self._get_target(target_id)
        target.history = target.history.fork()
        self._update_targets([target_id], frame, timestamp, motion, detections)
        return target.result

    def remove(self, target_id: int) -> None:
        """Remove a target. If it was the primary one, the oldest remaining target becomes primary."""
        if redetector := self._get_target(target_id).text_redetector:
            redetector.cancel_search()
        del self._targets[target_id]
        if target_id == self._primary:
            self._primary = next(iter(self._targets), None)

    def find(self, frame: Array, text: str) -> list[Match]:
        """Return the matches for `text`, best first. It takes seconds, and may run in parallel with `update`."""
        self._check_open()
        arguments.validate_frame(frame)
        arguments.validate_text(text)
        if self._grounder is None:
            raise InputError(
                "this model has no detector to find a target by text. Give a box or a point, or use the bundle from: "
                f"python -m convert.build_engine --grounding --model {shlex.quote(self._model_name)}"
            )
        return self._grounder.search(np.asarray(frame), text).result()

    @property
    def primary(self) -> int | None:
        """The id of the target that the latency budget never skips. None if there are no targets."""
        return self._primary

    @primary.setter
    def primary(self, target_id: int) -> None:
        self._get_target(target_id)
        self._primary = int(target_id)

    @property
    def results(self) -> dict[int, Result]:
        """The latest result of each target by id, oldest target first. A new target's is its initial box."""
        return {target_id: target.result for target_id, target in self._targets.items()}

    @property
    def templates(self) -> list[Array]:
        """The primary target's active template images, the initial one first."""
        return [] if self._primary is None else self._targets[self._primary].model.active_template_images

    @property
    def non_finite_output_count(self) -> int:
        """The number of forward passes that produced NaN or infinity. Each counts as a frame without the target."""
        return sum(model.non_finite_output_count for model in self._models)

    def stop(self) -> None:
        """Remove all targets."""
        for target_id in list(self._targets):
            self.remove(target_id)

    def close(self) -> None:
        self.stop()
        if self._grounder:
            self._grounder.close()
        if self._models:
            self._models[0].backend.close()
        self._models = []
        self._prompt_model = None

    def __enter__(self) -> MultiTracker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _create_target(
        self, frame: Array, box: object, text: str | None, point: object, timestamp: float | None, detections: object
    ) -> Target:
        self._check_open()
        arguments.validate_frame(frame, timestamp)
        text = "" if text is None else text
        arguments.validate_text(text)
        initial_box = self._select_box(frame, box, text, point, detections)
        model = self._get_unused_model()
        model.set_text(text)
        is_drawn = box is not None and model.predicts_masks
        object_box = tighten_loose_box(model, frame, initial_box) if is_drawn else initial_box
        pipeline: Pipeline = (
            ReferencePipeline(model, frame, initial_box)
            if model.spec.loop == "reference"
            else TrackingPipeline(model, frame, object_box, self._params)
        )
        redetector = TextRedetector(self._grounder, text) if self._grounder and text else None
        result = Result(State.TRACKING, initial_box, 1.0)
        target = Target(model, pipeline, FrameHistory(frame, timestamp), redetector, result)
        if self._returns_masks:
            target.attach_mask(frame)
        return target

    def _select_box(self, frame: Array, box: object, text: str, point: object, detections: object) -> Box:
        if box is None and point is None and text.strip():
            if not (matches := self.find(frame, text)):
                raise NotFound(text)
            box = matches[0].box
        if (box is None) == (point is None):
            raise InputError("give either box=(x, y, w, h) or point=(x, y), or text that describes the target")
        if box is None and detections is not None:
            x, y = arguments.parse_point(point, frame)
            box = find_detection_at_point(arguments.parse_detections(detections, frame), x, y)
        if box is None:
            x, y = arguments.parse_point(point, frame)
            self._prompt_model = self._prompt_model or open_prompt_model()
            box = find_box_at_point(self._prompt_model, frame, x, y)
        return arguments.parse_box(box, frame)

    def _insert_target(self, target: Target) -> int:
        target_id = self._next_target_id
        self._next_target_id += 1
        self._targets[target_id] = target
        self._primary = self._primary or target_id
        return target_id

    def _get_unused_model(self) -> Model:
        used_models = [target.model for target in self._targets.values()]
        if len(used_models) == len(self._models):
            self._models.append(self._models[0].fork())
        return next(model for model in self._models if model not in used_models)

    def _update_targets(
        self, target_ids: list[int], frame: Array, timestamp: float | None, motion: object, detections: object
    ) -> None:
        self._check_open()
        arguments.validate_frame(frame, timestamp)
        known_motion = None if motion is None else arguments.parse_motion(motion)
        detection_boxes = None if detections is None else arguments.parse_detections(detections, frame)
        if not target_ids:
            return
        start_time = time.perf_counter()
        targets = [self._get_target(target_id) for target_id in target_ids]
        contexts: dict[Target, FrameContext] = {}
        for history, group in _group_by_previous_frame(targets).items():
            if resize_factors := history.get_resize_factors(frame):
                for target in group:
                    target.rescale(*resize_factors)
            boxes = [target.pipeline.box for target in group]
            contexts |= dict.fromkeys(group, history.advance(frame, timestamp, boxes, known_motion, detection_boxes))

        scheduled_targets = self._schedule_targets(targets)
        for target in targets:
            if target not in scheduled_targets:
                target.skip_frame(contexts[target])
        self._run_pipelines({target: target.begin_update(contexts[target]) for target in scheduled_targets})
        if self._latency:
            levels = [level for target in scheduled_targets for level in target.model.search_counts.elements()]
            self._latency.record_latency(time.perf_counter() - start_time, levels)

    def _schedule_targets(self, targets: list[Target]) -> list[Target]:
        """Return the targets to search in this frame: the primary one, then those that have waited longest."""
        primary = self._targets.get(self._primary or 0)
        targets = sorted(targets, key=lambda target: (target is not primary, -target.skipped_frame_count))
        if self._latency is None:
            return targets
        level, count = self._latency.plan_update(len(targets))
        allows_second_search = self._latency.allows_second_search(level, count)
        for target in targets:
            target.model.max_keep_ratio_level = level
            target.model.allows_second_search = allows_second_search
            target.model.search_counts.clear()
        return targets[:count]

    def _run_pipelines(self, contexts: dict[Target, FrameContext]) -> None:
        predictions = [target.pipeline.predict(context) for target, context in contexts.items()]
        hypotheses = [
            target.pipeline.search(context, [other for other in predictions if other and other is not prediction])
            for (target, context), prediction in zip(contexts.items(), predictions, strict=True)
        ]
        was_tracked = [bool(prediction and prediction.was_tracked) for prediction in predictions]
        vetoes = find_vetoed_hypotheses(hypotheses, was_tracked, self._params.assignment)
        for (target, context), vetoed in zip(contexts.items(), vetoes, strict=True):
            target.result = target.pipeline.apply_transition(context, vetoed)
            if self._returns_masks:
                target.attach_mask(context.image)
            if target.text_redetector and (boxes := target.text_redetector.update(context, target.result.state)):
                target.pipeline.suggest_boxes(boxes)

    def _get_target(self, target_id: int) -> Target:
        self._check_open()
        if not isinstance(target_id, int | np.integer) or target_id not in self._targets:
            raise InputError(f"there is no target {target_id!r:.40}; the target ids are {list(self._targets)}")
        return self._targets[target_id]

    def _check_open(self) -> None:
        if not self._models:
            raise InputError("this tracker is closed; create a new one")


def _group_by_previous_frame(targets: list[Target]) -> dict[FrameHistory, list[Target]]:
    """Merge the histories of targets whose previous frame is the same, so that they share one motion estimate."""
    groups: dict[FrameHistory, list[Target]] = {}
    for target in targets:
        if target.history not in groups:
            target.history = next((other for other in groups if other.has_same_frame(target.history)), target.history)
        groups.setdefault(target.history, []).append(target)
    return groups
