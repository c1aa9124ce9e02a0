"""A training recipe. docs/training.md describes the keys of its YAML file."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from edge_tracker.errors import InputError
from edge_tracker.settings import load_yaml, parse_settings
from satrack.data.params import SamplingConfig
from satrack.data.pools import DatasetSpec
from satrack.model.sam.config import SamConfig
from satrack.model.vit.config import VitConfig
from satrack.training.losses import LossWeights
from satrack.training.sam_objective import NetworkPart

PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeInt = Annotated[int, Meta(ge=0)]
PositiveFloat = Annotated[float, Meta(gt=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
PositiveFraction = Annotated[float, Meta(gt=0, le=1)]
ConfigT = TypeVar("ConfigT", VitConfig, SamConfig)

RECIPES_DIRECTORY = Path(__file__).with_name("recipes")
CHECKPOINT_SUFFIX = ".safetensors"


class Recipe(Struct, frozen=True):
    data: list[DatasetSpec] = []  # if empty, that of `previous_stage`
    task: Literal["track", "distill", "stem", "prune"] = "track"

    # The initial network
    previous_stage: str | None = field(default=None, name="after")  # a recipe
    checkpoint: str | None = None  # ours, or an ODTrack or OSTrack file
    sam2: str | None = None
    preset: Literal["base"] | None = None
    bert: str = "google-bert/bert-base-uncased"
    model_overrides: dict[str, Any] = field(default_factory=dict, name="model")
    pruned_sizes: dict[str, tuple[int, ...]] = field(default_factory=dict, name="prune")

    frozen_blocks: NonNegativeInt = 0
    frozen_parts: list[NetworkPart] = field(default_factory=list, name="freeze")
    teacher: str | None = None  # a checkpoint of ours, a recipe, or SAM 2.1
    teacher_fraction: PositiveFraction = field(default=1.0, name="teacher_share")

    seed: int = 0
    steps: PositiveInt = 1000
    batch_size: PositiveInt = field(default=8, name="batch")  # targets per process
    template_count: PositiveInt = field(default=2, name="templates")
    search_count: PositiveInt = field(default=2, name="searches")
    keep_ratios: Annotated[list[PositiveFraction], Meta(min_length=1)] = field(default_factory=lambda: [1.0])
    text_probability: Fraction = field(default=0.5, name="text_share")
    absent_probability: Fraction = field(default=0.15, name="absent_share")

    optimizer: Literal["adamw", "soap"] = "adamw"
    backbone_lr: PositiveFloat = field(default=1e-4, name="backbone_rate")
    head_lr: PositiveFloat = field(default=2e-3, name="head_rate")
    weight_decay: Annotated[float, Meta(ge=0)] = 1e-4
    warmup_steps: PositiveInt = 100
    decay_fraction: Fraction = field(default=0.5, name="decay_share")  # of the steps, at the end
    loss_weights: LossWeights = field(default_factory=LossWeights, name="losses")

    mixed_precision: bool = True
    worker_count: NonNegativeInt | None = field(default=None, name="workers")
    save_interval: PositiveInt = field(default=100, name="save_every")
    average_steps: NonNegativeInt = 0
    initial_weight_fraction: Fraction = field(default=0.0, name="start_share")  # in the saved model
    validation_size: NonNegativeInt = field(default=48, name="validation")

    @property
    def sampling(self) -> SamplingConfig:
        return SamplingConfig(
            self.seed, self.template_count, self.search_count, self.text_probability, self.absent_probability
        )

    @property
    def starts_from_own_checkpoint(self) -> bool:
        return bool(self.previous_stage) or str(self.checkpoint).endswith(CHECKPOINT_SUFFIX)

    def override_config(self, config: ConfigT) -> ConfigT:
        return parse_settings(type(config), asdict(config) | self.model_overrides, "the recipe's `model`")


def find_recipe(name: str) -> Path:
    """Return the path of a bundled recipe, or `name` as a path."""
    bundled = RECIPES_DIRECTORY / f"{name}.yaml"
    return bundled if bundled.is_file() else Path(name)


def is_recipe(name: str) -> bool:
    return find_recipe(name).suffix in (".yaml", ".yml")


def load_recipe(name: str, dependents: tuple[str, ...] = ()) -> Recipe:
    """Also validate the recipes that `name` refers to. `dependents` is the chain of recipes that led to it."""
    if name in dependents:
        raise InputError(f"the recipe {name} depends on itself: {' -> '.join((*dependents, name))}")
    recipe = load_yaml(Recipe, find_recipe(name))
    if not (recipe.data or recipe.previous_stage):
        raise InputError(f"the recipe {name} lists no `data`")
    if not (recipe.previous_stage or recipe.checkpoint or recipe.sam2 or recipe.preset):
        raise InputError(f"the recipe {name} needs one of `after`, `checkpoint`, `sam2` or `preset: base`")
    changes_architecture = recipe.pruned_sizes or recipe.model_overrides
    if recipe.initial_weight_fraction and (changes_architecture or not recipe.starts_from_own_checkpoint):
        raise InputError("`start_share` needs `after` or a checkpoint of ours, and neither `prune` nor `model`")
    teacher_stage = recipe.teacher if recipe.teacher and is_recipe(recipe.teacher) else None
    references = filter(None, (recipe.previous_stage, teacher_stage))
    referenced = [load_recipe(reference, (*dependents, name)) for reference in references]
    return recipe if recipe.data else replace(recipe, data=referenced[0].data)
