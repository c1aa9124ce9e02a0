"""Run a recipe, after the stages that it depends on."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace

from edge_tracker.errors import InputError
from satrack.data.crops import CropDataset
from satrack.data.pools import TrackPool, load_pool
from satrack.data.samples import ClipDataset
from satrack.model.checkpoint import load_checkpoint, serialize_state
from satrack.model.network import TrackerNetwork
from satrack.model.sam.network import SamTracker
from satrack.model.vit.network import VitTracker
from satrack.training.distillation import StemObjective, Teacher
from satrack.training.fingerprint import compute_fingerprint, verify_fingerprint
from satrack.training.initialization import load_initial_network, load_teacher, restructure_network
from satrack.training.objective import Objective
from satrack.training.pseudo_labels import PseudoLabelObjective, match_field_of_view
from satrack.training.recipe import CHECKPOINT_SUFFIX, Recipe, is_recipe, load_recipe
from satrack.training.run import TrainingRun
from satrack.training.sam_objective import SamObjective
from satrack.training.trainer import ProcessContext, SampleDataset, fit, run_local_leader_first, synchronize_processes
from satrack.training.vit_objective import VitObjective


class _Task(NamedTuple):
    objective: Objective
    samples: SampleDataset
    validation_samples: SampleDataset


def train_recipe(
    recipe: Recipe,
    data_directory: Path,
    output_directory: Path,
    process: ProcessContext,
    stop_step: int | None = None,
    overwrite: bool = False,
    is_dependency: bool = False,
) -> Path:
    """Return the model's path. Each stage that `recipe` names runs in a sibling of `output_directory`."""

    def train_dependency(name: str) -> str:
        directory = output_directory.resolve().with_name(Path(name).stem)
        if directory == output_directory.resolve():
            raise InputError(f"{output_directory} is where the stage `{name}` runs; choose another --out")
        model_path = train_recipe(load_recipe(name), data_directory, directory, process, None, overwrite, True)
        synchronize_processes()  # until the first process has saved it
        return str(model_path)

    run = TrainingRun(output_directory, overwrite)
    verify_fingerprint(run, compute_fingerprint(recipe, data_directory, output_directory), recipe.steps, is_dependency)
    if run.step >= recipe.steps:
        return run.model_path
    if recipe.previous_stage:
        recipe = replace(recipe, checkpoint=train_dependency(recipe.previous_stage))
    if recipe.teacher and is_recipe(recipe.teacher):
        recipe = replace(recipe, teacher=train_dependency(recipe.teacher))

    torch.manual_seed(recipe.seed)
    with run_local_leader_first():
        pools = [load_pool(dataset, data_directory, output_directory / "frames") for dataset in recipe.data]
        network, run.vocabulary = load_checkpoint(run.state_path) if run.step else load_initial_network(recipe)
        if not isinstance(network, SamTracker):
            task = _build_vit_task(network, recipe, run.vocabulary, pools)
        else:
            if not run.step:
                network = restructure_network(
                    network, recipe, lambda source: _build_clips(source, recipe, run.vocabulary, pools)[0], process
                )
            task = _build_sam_task(network, recipe, run.vocabulary, pools)
    if recipe.task == "prune":
        if process.rank == 0:
            run.save_without_training(recipe.steps, network)
        return run.model_path
    initial_state = None
    if recipe.initial_weight_fraction:
        initial_state = serialize_state(load_checkpoint(Path(str(recipe.checkpoint)))[0])
    fit(task.objective, task.samples, recipe, run, process, task.validation_samples, stop_step, initial_state)
    return run.model_path


def _build_vit_task(network: TrackerNetwork, recipe: Recipe, vocabulary: bytes, pools: list[TrackPool]) -> _Task:
    assert isinstance(network, VitTracker)
    if recipe.pruned_sizes:
        raise InputError("`prune` is for networks that start from SAM 2.1; for others, use `build_engine --prune`")
    if recipe.teacher or recipe.frozen_parts or recipe.task != "track":
        raise InputError("`teacher`, `freeze` and `task` are for networks that start from SAM 2.1")
    return _Task(VitObjective(network, recipe.frozen_blocks), *_build_clips(network, recipe, vocabulary, pools))


def _build_sam_task(network: SamTracker, recipe: Recipe, vocabulary: bytes, pools: list[TrackPool]) -> _Task:
    config = network.config
    teacher = load_teacher(recipe, config)
    if recipe.task == "stem":
        if teacher is None or not config.stem:
            raise InputError("the task `stem` needs `sam2` or a `teacher`, and the stem's widths in `model`")
        # No labels are used, so validation needs only another seed.
        samples, validation_samples = (
            CropDataset(pools, config.search_pixels, config.search_factor, recipe.seed + offset) for offset in (0, 1)
        )
        return _Task(StemObjective(network, teacher), samples, validation_samples)
    if recipe.task == "distill":
        if teacher is None or not (recipe.teacher or "").endswith(CHECKPOINT_SUFFIX):
            raise InputError("the task `distill` needs a recipe or a checkpoint of ours as its `teacher`")
        labeler = match_field_of_view(teacher, config)
        feature_teacher = Teacher(teacher, config, recipe.teacher_fraction, supervises_masks=False)
        return _Task(
            PseudoLabelObjective(network, recipe.frozen_parts, feature_teacher, labeler),
            *_build_clips(labeler, recipe, vocabulary, pools),
        )
    distillation = None if teacher is None else Teacher(teacher, config, recipe.teacher_fraction)
    objective = SamObjective(network, recipe.frozen_parts, distillation)
    return _Task(objective, *_build_clips(network, recipe, vocabulary, pools))


def _build_clips(
    network: TrackerNetwork, recipe: Recipe, vocabulary: bytes, pools: list[TrackPool]
) -> tuple[SampleDataset, SampleDataset]:
    """Return the training and validation samples, at the crop sizes of `network`."""
    training_pools, validation_pools = map(list, zip(*map(TrackPool.split_validation, pools), strict=True))
    return (
        ClipDataset(recipe.sampling, network, training_pools, vocabulary),
        ClipDataset(recipe.sampling, network, validation_pools, vocabulary),
    )
