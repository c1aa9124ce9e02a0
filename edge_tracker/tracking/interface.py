"""The interface between the multi-target tracker and a per-target pipeline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from edge_tracker.geometry import Array, Box, CropRegion, clip_box
from edge_tracker.result import Result
from edge_tracker.tracking.camera_motion import IDENTITY, SimilarityTransform


class KnownObject(NamedTuple):
    """Another target that is not lost, at its predicted position in the current frame."""

    box: Box
    embedding: Array | None
    was_tracked: bool = True  # false if it was missed in the previous frame


@dataclass(frozen=True)
class FrameContext:
    """The input of one update. Times and motion are relative to the pipeline's previous update."""

    image: Array
    elapsed_s: float
    camera_motion: SimilarityTransform = IDENTITY
    is_cut: bool = False
    detections: Array | None = None  # rows of x, y, w, h; None if no detector ran on this frame

    def clip_box(self, box: Box) -> Box | None:
        height, width = self.image.shape[:2]
        return clip_box(box, width, height)


class Hypothesis(NamedTuple):
    """A candidate as the assignment between targets uses it."""

    box: Box  # as it would be reported
    probability: float  # that it is the target
    confidence: float  # that it is the target and its IoU is over 0.5


class Pipeline(Protocol):
    """An update is `predict`, `search`, then `apply_transition`. Each step runs for all targets before the next."""

    @property
    def box(self) -> Box:
        """The current estimate, also while the target is missed."""

    @property
    def search_region(self) -> CropRegion:
        """The region of the last search, which the mask logits cover."""

    def predict(self, context: FrameContext) -> KnownObject | None:
        """Advance the motion model. Return the predicted target, or None if it is lost."""

    def search(self, context: FrameContext, other_targets: Sequence[KnownObject] = ()) -> list[Hypothesis]:
        """Search the frame once, and score the candidates."""

    def apply_transition(self, context: FrameContext, vetoed: Sequence[int] = ()) -> Result:
        """Update the state with the best hypothesis whose index is not in `vetoed`."""

    def extrapolate_box(self, context: FrameContext) -> Box | None:
        """Return the predicted box without changing any state, or None if the target would be lost."""

    def rescale(self, scale_x: float, scale_y: float) -> None:
        """Convert all geometric state to a new frame resolution."""

    def suggest_boxes(self, boxes: list[Box]) -> None:
        """Queue boxes to search first while the target is missed."""
