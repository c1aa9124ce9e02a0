"""Learning from a teacher network: its stem features, encoder features and masks."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from satrack.model.filtering import TokenSelection
from satrack.model.sam.backbone import CellFeatures
from satrack.model.sam.config import SamConfig
from satrack.model.sam.network import SamTracker
from satrack.model.sam.reconfigure import reconfigure_network
from satrack.training.clip_forward import ClipOutput, flatten_views
from satrack.training.losses import Losses
from satrack.training.objective import Batch, Objective, ParameterRole


def compute_unexplained_variance(student: Tensor, teacher: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the squared error over the teacher's variance. Most of a deep feature is common to all tokens."""
    student = student.float()
    teacher = teacher.float()
    weights = torch.ones_like(teacher[..., :1]) if weights is None else weights
    mean = (weights * teacher).sum((0, 1)) / weights.sum()
    return (weights * (student - teacher).square()).sum() / (weights * (teacher - mean).square()).sum()


def compute_stem_errors(student: CellFeatures, teacher: CellFeatures) -> tuple[Tensor, Tensor]:
    """Return the unexplained variance of the tokens, and the mean one of the two high-resolution features."""
    tokens, medium, fine = map(compute_unexplained_variance, student, teacher)
    return tokens, (medium + fine) / 2


def resize_teacher(teacher: SamTracker, student: SamConfig) -> SamTracker:
    return reconfigure_network(teacher, replace(teacher.config, search_pixels=student.search_pixels))


class StemObjective(Objective):
    """Trains only the convolutional stem, on single unlabeled crops."""

    network: SamTracker
    supports_cuda_graph = True

    def __init__(self, network: SamTracker, teacher: SamTracker) -> None:
        super().__init__(network)
        self._teacher = resize_teacher(teacher, network.config).backbone.requires_grad_(False)

    def get_parameter_role(self, name: str) -> ParameterRole:
        return "new" if name.startswith("backbone.") else "frozen"

    def forward(self, batch: Batch, keep_ratio: float, template_count: int) -> tuple[Losses, Tensor]:
        """The explained variance of the tokens is reported in place of the IoU."""
        images = batch["image"]
        tokens, details = compute_stem_errors(self.network.backbone(images), self._teacher.eval()(images))
        return {"features": tokens, "details": details}, 1 - tokens.detach()


class Teacher(nn.Module):
    """Supervises the student's features on the first `fraction` of each batch's targets.

    With `supervises_masks`, it also supervises the masks of the targets that have only a box as their label.
    """

    def __init__(
        self, teacher: SamTracker, student: SamConfig, fraction: float = 1.0, supervises_masks: bool = True
    ) -> None:
        super().__init__()
        self._teacher = resize_teacher(teacher, student).requires_grad_(False)
        self._has_student_stem = bool(student.stem)
        self._fraction = fraction
        self._supervises_masks = supervises_masks

    def forward(self, batch: Batch, output: ClipOutput, is_present: Tensor, keep_ratio: float) -> Losses:
        teacher = self._teacher.eval()
        prediction = output.prediction
        target_count = len(batch["ids"])
        rows = torch.arange(len(is_present), device=is_present.device).reshape(-1, target_count)
        rows = rows[:, : math.ceil(self._fraction * target_count)].flatten()
        is_selected = prediction.is_selected[rows, :, None].float()
        with torch.no_grad():
            features = teacher.backbone(flatten_views(batch["templates"], batch["searches"])[rows])
            # The teacher encodes the same cells as the student, so the two differ only in their weights.
            selection = TokenSelection(is_selected.shape[1], keep_ratio)
            tokens = selection.scatter(teacher.encode_image(features, selection, is_selected[..., 0]).tokens)
        losses = {"features": compute_unexplained_variance(prediction.image_tokens[rows], tokens, is_selected)}
        if self._supervises_masks:
            with torch.no_grad():
                boxes = flatten_views(batch["template_boxes"], batch["boxes"])[rows]
                masks = teacher.predict_from_prompt(features, boxes, keep_ratio=1.0).cell_mask_logits.sigmoid()
            logits = prediction.cell_mask_logits[rows]
            errors = is_selected * functional.binary_cross_entropy_with_logits(logits, masks, reduction="none")
            has_box_only = is_present & (flatten_views(batch["masks"][:, :, 0, 0]) < 0)
            losses["details"] = (has_box_only[rows, None, None] * errors).sum() / (2 * is_selected.sum())
        if self._has_student_stem and output.features.tokens.requires_grad:
            losses["stem"], losses["stem_details"] = compute_stem_errors(output.features.select_rows(rows), features)
        return losses
