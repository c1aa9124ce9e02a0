"""Training of a SAM tracker on a teacher's outputs, which replace the labels of the clips."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from satrack.model.sam.config import MASK_SCALE, SamConfig
from satrack.model.sam.network import SamTracker
from satrack.model.sam.reconfigure import reconfigure_network
from satrack.training.clip_forward import forward_clip, unflatten_views
from satrack.training.distillation import Teacher
from satrack.training.losses import Losses, gather_at_peak
from satrack.training.objective import Batch
from satrack.training.sam_objective import NetworkPart, SamObjective


def match_field_of_view(teacher: SamTracker, student: SamConfig) -> SamTracker:
    """Return `teacher` for crops of the same regions as the student's, at its own resolution."""
    return reconfigure_network(teacher, replace(teacher.config, search_factor=student.search_factor))


class PseudoLabelObjective(SamObjective):
    """Takes clips at the resolution of `labeler`. Their own boxes only place the crops and prompt `labeler`."""

    def __init__(
        self, network: SamTracker, frozen_parts: Collection[NetworkPart], teacher: Teacher, labeler: SamTracker
    ) -> None:
        super().__init__(network, frozen_parts, teacher)
        self._labeler = labeler.requires_grad_(False)

    def forward(self, batch: Batch, keep_ratio: float, template_count: int) -> tuple[Losses, Tensor]:
        return super().forward(self.relabel_batch(batch), keep_ratio, template_count)

    @torch.no_grad()
    def relabel_batch(self, batch: Batch) -> Batch:
        """Return the clips at the student's resolution, with the labeler's boxes, presence, masks and margins."""
        labeler = self._labeler.eval()
        target_count, template_count = batch["templates"].shape[:2]
        side = self.network.config.search_pixels
        prediction = forward_clip(labeler, batch, labeler.config.keep_ratio).prediction
        cell_margins = torch.zeros_like(prediction.boxes) if prediction.margins is None else prediction.margins
        boxes, confidence, margins = (
            unflatten_views(gather_at_peak(prediction.score, values).float(), target_count)
            for values in (prediction.boxes, prediction.confidence, cell_margins.clamp(min=0))
        )
        masks = _resize_maps(prediction.mask_logits[:, None], self.network.config.search_grid * MASK_SCALE).sigmoid()
        return batch | {
            "templates": _resize_images(batch["templates"], side),
            "searches": _resize_images(batch["searches"], side),
            "template_boxes": boxes[:, :template_count],
            "boxes": boxes[:, template_count:],
            "present": confidence[:, template_count:] > 0,
            "masks": unflatten_views(masks[:, 0], target_count),
            "margins": margins,
        }


def _resize_maps(maps: Tensor, side: int) -> Tensor:
    return functional.interpolate(maps.float(), (side, side), mode="bilinear")


def _resize_images(images: Tensor, side: int) -> Tensor:
    """`images` is [targets, views, rows, columns, 3]."""
    resized = _resize_maps(images.flatten(0, 1).permute(0, 3, 1, 2), side)
    return resized.permute(0, 2, 3, 1).unflatten(0, images.shape[:2])
