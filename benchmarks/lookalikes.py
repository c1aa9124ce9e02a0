"""Whether text distinguishes two similar objects: python benchmarks/lookalikes.py PHOTOS [MODEL ...]

PHOTOS are in the `yolo` layout, and must not be training data. Each colored car is selected in a gray image. It is
then shown in color beside a copy whose channels are swapped, so that only the text identifies the target.
"""

import sys
from pathlib import Path

import common  # noqa: F401
import cv2
import numpy as np

from edge_tracker.bundle import Bundle
from edge_tracker.geometry import CropRegion, crop_image, get_box_center
from edge_tracker.io.sources import read_image
from edge_tracker.model import Model
from edge_tracker.selection.colors import get_color_name
from edge_tracker.tracking.interface import FrameContext
from edge_tracker.tracking.pipeline import TrackingPipeline
from satrack.data.tracks import read_yolo_tracks

IMAGE_SIDE_PX = 320
TARGET_SIZE_PX = 44
MAX_CASE_COUNT = 150
UPDATE_COUNT = 3  # a target that is missed in the first frame takes two more to confirm
FRAME_INTERVAL_S = 1 / 30
MIN_OFFSET = 0.1  # of the reported box from the midpoint between the cars, in widths of a car
HUES = {"red", "orange", "yellow", "green", "blue", "purple"}


def generate_cases(root):
    """Yield a gray initial image, its box, an image with both cars, and the colors of the left and the right car."""
    for track in read_yolo_tracks(root):
        _, _, w, h = box = track.boxes[0]
        if track.label != "car" or w * h < 30**2 or w > 1.6 * h:
            continue
        scale = TARGET_SIZE_PX / (w * h) ** 0.5
        image = crop_image(
            read_image(track.frames[0]), CropRegion(*get_box_center(box), IMAGE_SIDE_PX / scale), IMAGE_SIDE_PX
        )
        w, h, center = w * scale, h * scale, IMAGE_SIDE_PX // 2
        variants = [image, np.ascontiguousarray(image[..., ::-1])]
        colors = [get_color_name(variant[center - 8 : center + 8, center - 8 : center + 8]) for variant in variants]
        if len(HUES.intersection(colors)) == 2:
            gray_image = cv2.transform(image, np.full((3, 3), 1 / 3))
            shifts = round(0.6 * w), -round(0.6 * w)
            halves = [np.roll(variant, -shift, 1) for variant, shift in zip(variants, shifts, strict=True)]
            combined_image = np.hstack([halves[0][:, :center], halves[1][:, center:]])
            yield gray_image, (center - w / 2, center - h / 2, w, h), combined_image, colors


def is_described_car_chosen(model, initial_image, box, combined_image, color, side):
    """Track for UPDATE_COUNT frames. `side` is -1 for the left car and 1 for the right one."""
    model.set_text(f"a {color} car")
    pipeline = TrackingPipeline(model, initial_image, box)
    for _ in range(UPDATE_COUNT):
        result = pipeline.update(FrameContext(combined_image, FRAME_INTERVAL_S))
    return bool(result.box) and side * (get_box_center(result.box)[0] - IMAGE_SIDE_PX / 2) > MIN_OFFSET * box[2]


cases = [case for case, _ in zip(generate_cases(Path(sys.argv[1])), range(MAX_CASE_COUNT), strict=False)]
for name in sys.argv[2:] or ["small", "tiny"]:
    model = Model.open(Bundle.open(name), "cpu", None, 1)
    are_correct = [
        is_described_car_chosen(model, *arguments, color, side)
        for *arguments, colors in cases
        for side, color in zip((-1, 1), colors, strict=True)
    ]
    print(
        f"{name}: the described car is chosen in {np.mean(are_correct):.0%} of {len(are_correct)} trials; chance is 50%"
    )
