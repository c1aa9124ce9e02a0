"""Synthetic camera and link perturbations for a labeled clip of 48 frames or more."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from edge_tracker.geometry import Array, clip_box

_SHAKE_FRAMES = 20


class LabeledClip(NamedTuple):
    images: list[Array]  # BGR
    boxes: Array  # x, y, w, h per image; NaN where the target is not visible, but never in the first image


class _PerturbationContext:
    """A clip, and the source of one perturbation's parameters: their defaults, or samples from `rng`."""

    def __init__(self, clip: LabeledClip, rng: np.random.Generator | None) -> None:
        self.clip = clip
        self._rng = rng
        self.indices = np.arange(len(clip.images))
        self.frame_size = np.array(clip.images[0].shape[1::-1])
        self.onset_index = round(self.sample_parameter(15, 8, 24))
        is_labeled = np.isfinite(clip.boxes[:, 0])
        centers = (clip.boxes[:, :2] + clip.boxes[:, 2:] / 2)[is_labeled]
        self.centers = np.column_stack([np.interp(self.indices, self.indices[is_labeled], axis) for axis in centers.T])

    def sample_parameter(self, default: float, low: float, high: float) -> float:
        return default if self._rng is None else float(self._rng.uniform(low, high))

    def sample_flag(self, threshold: float) -> bool:
        """Return False by default, and otherwise True with probability 1 - `threshold`."""
        return self.sample_parameter(0, 0, 1) > threshold

    def make_ramp(self, duration_frames: float, delay_frames: float = 0) -> Array:
        """Return a value per frame that rises linearly from 0 to 1, starting `delay_frames` after the onset."""
        return np.clip((self.indices - self.onset_index - delay_frames + 1) / duration_frames, 0, 1)

    def warp_clip(
        self, similarities: Array, output_centers: Array | None = None, output_size: Array | None = None
    ) -> LabeledClip:
        """Scale and rotate each frame about the target, and move the target to `output_centers`.

        `similarities` has one complex number per frame, whose modulus is the scale and whose argument is the roll.
        """
        width, height = (self.frame_size if output_size is None else output_size).tolist()
        if output_centers is None:
            output_centers = self.centers
        border_color = cv2.mean(self.clip.images[0])  # a reflected border would contain copies of the target
        images, boxes = [], []
        for image, box, similarity, center, output_center in zip(
            *self.clip, similarities, self.centers, output_centers, strict=True
        ):
            linear = np.array([[similarity.real, -similarity.imag], [similarity.imag, similarity.real]])
            matrix = np.column_stack([linear, output_center - 0.5 - linear @ (center - 0.5)])
            if output_size is not None or not np.allclose(matrix, np.eye(2, 3)):
                image = cv2.warpAffine(image, matrix, (width, height), borderValue=border_color)
            images.append(image)
            # Targets rarely fill the corners of their box, so the new box bounds the inscribed ellipse.
            extent = np.sqrt(linear**2 @ box[2:] ** 2)
            visible_box = np.isfinite(box[0]) and clip_box((*(output_center - extent / 2), *extent), width, height)
            boxes.append(visible_box or (np.nan,) * 4)
        return LabeledClip(images, np.array(boxes, float))

    def transform_from_onset(self, transform: Callable[[Array], Array]) -> LabeledClip:
        images = self.clip.images
        transformed = [transform(image) for image in images[self.onset_index :]]
        return LabeledClip(images[: self.onset_index] + transformed, self.clip.boxes.copy())


def _zoom_in(context: _PerturbationContext) -> LabeledClip:
    scale = context.sample_parameter(4, 2, 5)
    return context.warp_clip(scale ** context.make_ramp(context.sample_parameter(20, 10, 30)))


def _zoom_out(context: _PerturbationContext) -> LabeledClip:
    scale = context.sample_parameter(4, 2, 5)
    return context.warp_clip(scale ** (1 - context.make_ramp(context.sample_parameter(20, 10, 30))))


def _switch_lens(context: _PerturbationContext) -> LabeledClip:
    """Switch between a narrow and a wide lens in one frame. The default is from narrow to wide."""
    step = context.make_ramp(1)
    is_narrow = step if context.sample_flag(0.5) else 1 - step
    return context.warp_clip(context.sample_parameter(3, 1.5, 4) ** is_narrow)


def _roll_camera(context: _PerturbationContext) -> LabeledClip:
    angle = np.radians(context.sample_parameter(90, -180, 180))
    return context.warp_clip(np.exp(1j * angle * context.make_ramp(context.sample_parameter(15, 10, 30))))


def _pan_away_and_back(context: _PerturbationContext) -> LabeledClip:
    """Pan a narrow view off the target toward the scene's center, and return with a vertical offset."""
    view_size = np.maximum((context.frame_size * (0.4, 0.5)).astype(int), 1)
    absence_frames = context.sample_parameter(16, 6, 18)
    pan = context.make_ramp(8, -4) - context.make_ramp(8, 4 + absence_frames)
    max_x_offset = np.copysign(
        view_size[0] / 2 + np.nanmax(context.clip.boxes[:, 2]), context.centers[:, 0].mean() - context.frame_size[0] / 2
    )
    y_offsets = context.sample_parameter(0.3, -0.5, 0.5) * view_size[1] * (context.make_ramp(absence_frames, 4) - 0.5)
    output_centers = view_size / 2 + np.column_stack([pan * max_x_offset, y_offsets])
    return context.warp_clip(np.ones(len(pan)), output_centers, view_size)


def _reduce_brightness(context: _PerturbationContext) -> LabeledClip:
    gain = context.sample_parameter(0.35, 0.2, 0.6)
    return context.transform_from_onset(lambda image: cv2.convertScaleAbs(image, alpha=gain))


def _remove_color(context: _PerturbationContext) -> LabeledClip:
    return context.transform_from_onset(lambda image: cv2.merge([cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)] * 3))


def _draw_overlay(context: _PerturbationContext) -> LabeledClip:
    """Draw on-screen telemetry in the corners, and a crosshair at the target's initial position."""
    width, height = context.frame_size.tolist()
    x, y = np.rint(context.centers[0]).astype(int).tolist()
    radius = round(context.sample_parameter(20, 10, 45))
    has_ring = context.sample_flag(0.6)
    foreground = (60, 255, 60) if context.sample_flag(0.7) else (255, 255, 255)
    images = [image.copy() for image in context.clip.images]
    for index, image in enumerate(images):
        labels = [
            (f"H {52 + index / 9:.1f}m", (24, 44)),
            (f"SAT 14  {97 - index // 25}%", (width - 230, 44)),
            (f"D {310 + index // 2}m", (24, height - 24)),
        ]
        for color, thickness in (((0, 0, 0), 4), (foreground, 2)):
            cv2.line(image, (x - radius, y), (x + radius, y), color, thickness)
            cv2.line(image, (x, y - radius), (x, y + radius), color, thickness)
            if has_ring:
                cv2.circle(image, (x, y), radius, color, thickness)
            for text, origin in labels:
                cv2.putText(image, text, origin, cv2.FONT_HERSHEY_DUPLEX, 0.9, color, thickness)
    return LabeledClip(images, context.clip.boxes.copy())


def _shake_camera(context: _PerturbationContext) -> LabeledClip:
    """Oscillate the camera for _SHAKE_FRAMES frames, with the motion blur of a 180-degree shutter."""
    elapsed_frames = np.clip(context.indices - context.onset_index, 0, _SHAKE_FRAMES)
    angle = context.sample_parameter(0, 0, np.pi)
    amplitude_px = context.sample_parameter(60, 20, 80)
    cycle_count = round(context.sample_parameter(4, 2, 5))
    offsets = amplitude_px * np.sin(2 * np.pi * elapsed_frames / _SHAKE_FRAMES * cycle_count)
    direction = np.array([np.cos(angle), np.sin(angle)])
    images, boxes = context.warp_clip(np.ones(len(offsets)), context.centers + offsets[:, None] * direction)
    for index, displacement in enumerate(np.diff(offsets, prepend=0)):
        dx, dy = np.rint(direction * displacement / 4).astype(int).tolist()
        images[index] = _apply_motion_blur(images[index], dx, dy)
    return LabeledClip(images, boxes)


def _apply_motion_blur(image: Array, dx: int, dy: int) -> Array:
    """Average along the line from (-dx, -dy) to (dx, dy)."""
    kernel = np.zeros((2 * abs(dy) + 1, 2 * abs(dx) + 1), np.float32)
    if dx and dy:
        cv2.line(kernel, (abs(dx) - dx, abs(dy) - dy), (abs(dx) + dx, abs(dy) + dy), (1,))
        return cv2.filter2D(image, -1, kernel / kernel.sum())
    return cv2.blur(image, kernel.shape[::-1]) if dx or dy else image


def _repeat_frames(context: _PerturbationContext) -> LabeledClip:
    """Simulate a low-bandwidth link: repeat each frame, and stall once before skipping ahead."""
    indices = context.indices
    source_indices = indices - indices % round(context.sample_parameter(3, 2, 4))
    stall_end = context.onset_index + context.sample_parameter(15, 6, 18)
    source_indices[(indices >= context.onset_index) & (indices < stall_end)] = context.onset_index
    source_indices = np.maximum.accumulate(source_indices)
    return LabeledClip([context.clip.images[index] for index in source_indices], context.clip.boxes[source_indices])


# The keys are the values of `eval --situations`.
PERTURBATIONS: dict[str, Callable[[_PerturbationContext], LabeledClip]] = {
    "zoom-in": _zoom_in,
    "zoom-out": _zoom_out,
    "zoom-jump": _switch_lens,
    "roll": _roll_camera,
    "leave-and-return": _pan_away_and_back,
    "darker": _reduce_brightness,
    "no-colour": _remove_color,
    "overlay": _draw_overlay,
    "shake": _shake_camera,
    "repeats": _repeat_frames,
}


def apply_perturbation(name: str, clip: LabeledClip, rng: np.random.Generator | None = None) -> LabeledClip:
    """Use the default parameters, or random ones if `rng` is given. Unmodified images are shared with `clip`."""
    return PERTURBATIONS[name](_PerturbationContext(clip, rng))
