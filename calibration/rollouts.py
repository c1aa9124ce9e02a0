"""Runs the tracking pipeline on augmented labeled clips, and labels each candidate with its IoU."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from tqdm import tqdm

from edge_tracker.evaluation.erase import OCCLUDERS, occlude_box
from edge_tracker.evaluation.perturbations import PERTURBATIONS, LabeledClip, apply_perturbation
from edge_tracker.geometry import Array, clip_box, compute_iou, get_box_center, to_bgr
from edge_tracker.io.sequences import LabeledSequence
from edge_tracker.model import Model
from edge_tracker.result import State
from edge_tracker.tracking.frame_history import FrameHistory
from edge_tracker.tracking.params import DEFAULT_PARAMS
from edge_tracker.tracking.pipeline import TrackingPipeline
from edge_tracker.tracking.ratio_test import DistanceRatios

CLIP_FRAME_COUNT = 48
MISS_IOU = 0.1  # a box with a lower IoU is not on the target

_MAX_FRAME_STRIDE = 4
_MIN_DISTINCT_FRAMES = 34  # limits the stride in a short track, whose repeated frames would be too easy to recognize
_TARGET_SIZE_RANGE_PX = (14, 90)  # typical of aerial video
_EVENT_START_RANGE = (8, 20)  # the frame at which an occlusion begins
_OCCLUSION_LENGTH_RANGE = (4, 22)
_SLIDE_OFFSETS = (0.0, 0.6, 0.8, 1.0)  # of an occluder in box lengths, by frames from the full occlusion
_CUT_DELAY_FRAMES = 20
_OCCLUSION_PROBABILITY = 0.7
_DISTRACTOR_PROBABILITY = 0.35
_PERTURBATION_PROBABILITY = 0.55  # of a clip without occlusion
_CUT_PROBABILITY = 0.4  # of a clip with neither
_MAX_WRONG_FRAMES = 3  # after that many on another object, the templates show that object
_UNTESTED_RATIOS = DistanceRatios(np.nan, np.nan, np.nan)


class RolloutLabels(NamedTuple):
    iou: float  # with the ground truth
    is_probable: bool  # according to the verifier that ran the rollout
    has_drifted: bool  # the tracker has followed another object earlier in the rollout


def iterate_rollouts(model: Model, sequences: list[LabeledSequence], rollout_count: int) -> Iterator[Array]:
    """Yield the rows of `run_rollout` for random augmented clips, with the verifier that `model` has at that time."""
    rng = np.random.default_rng(0)
    previous_clip = None
    for index in tqdm(np.resize(rng.permutation(len(sequences)), rollout_count), "rollouts", disable=None):
        if clip := sample_clip(sequences[index], rng):
            text = sequences[index].text if rng.random() < 0.5 else ""
            yield run_rollout(model, augment_clip(clip, previous_clip or clip, rng), text, 1 / rng.choice([10, 30]))
            previous_clip = clip


def sample_clip(sequence: LabeledSequence, rng: Generator) -> LabeledClip | None:
    """Return CLIP_FRAME_COUNT frames at a random stride, scale and direction. A short track plays back and forth."""
    labeled = np.flatnonzero(np.isfinite(sequence.boxes[:, 0]))
    if not len(labeled):
        return None
    length = labeled[-1] + 1 - labeled[0]
    stride = int(rng.integers(1, np.clip(length // _MIN_DISTINCT_FRAMES, 1, _MAX_FRAME_STRIDE) + 1))
    span = CLIP_FRAME_COUNT * stride
    start = int(rng.choice(labeled[labeled <= labeled[0] + max(0, length - span)]))
    indices = labeled[(labeled >= start) & (labeled < start + span) & ((labeled - start) % stride == 0)]
    boxes = sequence.boxes[start : indices[-1] + 1 : stride]
    target_size = float(np.nanmedian(np.sqrt(boxes[:, 2] * boxes[:, 3])))
    scale = min(1.0, float(np.exp(rng.uniform(*np.log(_TARGET_SIZE_RANGE_PX)))) / target_size)
    with sequence.open() as source:
        images = [
            cv2.resize(to_bgr(frame.image), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            for frame in islice(source.iterate_frames(start), 0, len(boxes) * stride, stride)
        ]
    last = len(images) - 1
    order = np.abs((np.arange(CLIP_FRAME_COUNT) + last) % max(2 * last, 1) - last)
    order = last - order if rng.random() < 0.5 and np.isfinite(boxes[last, 0]) else order
    return LabeledClip([images[index] for index in order], scale * boxes[order])


def augment_clip(clip: LabeledClip, other_clip: LabeledClip, rng: Generator) -> LabeledClip:
    """Add a distractor at random, and at most one of an occlusion, a camera perturbation and a cut to `other_clip`."""
    event_start = int(rng.integers(*_EVENT_START_RANGE))
    is_occluded = rng.random() < _OCCLUSION_PROBABILITY
    images, boxes = _add_occlusion(clip, event_start, rng) if is_occluded else (list(clip.images), clip.boxes.copy())
    if rng.random() < _DISTRACTOR_PROBABILITY:
        images = _add_distractor(images, clip, rng)
    if not is_occluded and rng.random() < _PERTURBATION_PROBABILITY:
        return apply_perturbation(str(rng.choice(list(PERTURBATIONS))), LabeledClip(images, boxes), rng)
    if not is_occluded and rng.random() < _CUT_PROBABILITY:
        cut_index = event_start + _CUT_DELAY_FRAMES
        images[cut_index:] = [cv2.resize(image, images[0].shape[1::-1]) for image in other_clip.images[cut_index:]]
        boxes[cut_index:] = np.nan
    return LabeledClip(images, boxes)


def _add_occlusion(clip: LabeledClip, start: int, rng: Generator) -> LabeledClip:
    """An occluder slides over the target and off it again, or appears at once. Hidden targets get NaN boxes."""
    occluder = OCCLUDERS[rng.integers(len(OCCLUDERS))]
    stop = start + int(rng.integers(*_OCCLUSION_LENGTH_RANGE))
    transition_frames = int(rng.choice([0, len(_SLIDE_OFFSETS) - 1]))
    direction = np.eye(4)[rng.integers(2)] * rng.choice([-1, 1])
    images = list(clip.images)
    boxes = clip.boxes.copy()
    for index in range(start - transition_frames, stop + transition_frames):
        box = clip.boxes[index]
        if np.isfinite(box[0]):
            frame_offset = index - min(max(index, start), stop - 1)
            offset = np.copysign(_SLIDE_OFFSETS[abs(frame_offset)], frame_offset)
            images[index] = occlude_box(images[index], box + offset * direction * np.tile(box[2:], 2), occluder)
    boxes[start:stop] = np.nan
    return LabeledClip(images, boxes)


def _add_distractor(images: list[Array], source: LabeledClip, rng: Generator) -> list[Array]:
    """Paste a recolored copy of the target, taken from half a clip later in `source`, on an orbit around it."""
    initial_angle = rng.uniform(0, 2 * np.pi)
    angle_step = rng.normal(0, 0.03)
    radius = rng.uniform(0.9, 1.7)  # in box lengths
    gains = np.exp(rng.uniform(0.7, 3) * (rng.normal(0, 0.12, 3) + rng.choice([-0.3, 0.2])))
    color_matrix = np.column_stack([np.diag(gains), rng.normal(0, 8, 3)])
    results = []
    for index, image in enumerate(images):
        source_index = (index + CLIP_FRAME_COUNT // 2) % CLIP_FRAME_COUNT
        box = source.boxes[index]
        source_box = source.boxes[source_index]
        if np.isfinite(box[0] + source_box[0]):
            angle = initial_angle + angle_step * index
            center = get_box_center(tuple(box)) + radius * box[2:] * (np.cos(angle), np.sin(angle))
            matrix = np.column_stack([np.eye(2), center - get_box_center(tuple(source_box))])
            shifted = cv2.warpAffine(
                source.images[source_index], matrix, image.shape[1::-1], borderMode=cv2.BORDER_REPLICATE
            )
            alpha: Array = np.zeros(image.shape[:2], np.float32)
            alpha = cv2.blur(cv2.ellipse(alpha, (tuple(center), tuple(1.15 * source_box[2:]), 0), 1, -1), (5, 5))
            image = cv2.blendLinear(cv2.transform(shifted, color_matrix), image, alpha, 1 - alpha)
        results.append(image)
    return results


def run_rollout(model: Model, clip: LabeledClip, text: str, frame_interval_s: float) -> Array:
    """Return one row for each candidate: the columns of `VerifierFeatures`, `DistanceRatios` and `RolloutLabels`."""
    height, width = clip.images[0].shape[:2]
    model.set_text(text)
    initial_box = clip_box(tuple(clip.boxes[0]), width, height) or (0, 0, width, height)
    pipeline = TrackingPipeline(model, clip.images[0], initial_box)
    history = FrameHistory(clip.images[0], None)
    rows = []
    wrong_frame_count = 0
    for image, true_box in zip(clip.images[1:], np.nan_to_num(clip.boxes[1:]), strict=True):
        result = pipeline.update(replace(history.advance(image, None, [pipeline.box]), elapsed_s=frame_interval_s))
        has_drifted = wrong_frame_count >= _MAX_WRONG_FRAMES
        for _, _, features, (box, probability, _), ratios in pipeline.scored_candidates:
            is_probable = probability >= DEFAULT_PARAMS.transition.track_threshold
            labels = RolloutLabels(float(compute_iou(box, true_box)), is_probable, has_drifted)
            rows.append((*features, *(ratios or _UNTESTED_RATIOS), *labels))
        is_wrong = result.state == State.TRACKING and compute_iou(result.box or true_box, true_box) < MISS_IOU
        wrong_frame_count = wrong_frame_count + 1 if is_wrong or has_drifted else 0
    return np.array(rows)
