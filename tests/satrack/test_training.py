import json
import shutil

import cv2
import numpy as np
import pytest
import torch
import yaml
from conftest import STORED, make_toy_network, run_python
from safetensors.torch import load_file
from torch.utils.data import default_collate

from edge_tracker import InputError
from satrack.data.pools import DatasetSpec, load_pool
from satrack.data.samples import ClipDataset
from satrack.model.checkpoint import load_checkpoint, save_checkpoint
from satrack.model.sam.config import SamConfig
from satrack.training import sam_objective, soap, vit_objective
from satrack.training.clip_forward import forward_clip
from satrack.training.distillation import Teacher
from satrack.training.pseudo_labels import PseudoLabelObjective
from satrack.training.recipe import RECIPES_DIRECTORY, Recipe, load_recipe
from satrack.training.stages import train_recipe
from satrack.training.trainer import ProcessContext

pytestmark = pytest.mark.slow


def train(recipe_path, output_directory, **options):
    recipe = load_recipe(str(recipe_path))
    return train_recipe(recipe, recipe_path.parent, output_directory, ProcessContext(), **options)


@pytest.fixture(autouse=True)
def skip_plots(request, monkeypatch):
    """Plotting takes longer than a toy run."""
    if "resumed_run" not in request.node.name:
        monkeypatch.setattr("satrack.training.run.TrainingRun._plot_curves", lambda *_: None)


@pytest.fixture
def write_recipe(tmp_path, sequence, vocabulary):
    def write(family="sam", name="recipe", config=None, **overrides):
        torch.manual_seed(0)
        save_checkpoint(tmp_path / "start.safetensors", make_toy_network(family, **(config or {})), vocabulary)
        settings = {"data": [{"path": str(sequence)}], "checkpoint": str(tmp_path / "start.safetensors")}
        settings |= {"steps": 6, "batch": 2, "warmup_steps": 2, "keep_ratios": [0.5, 1], "validation": 2, **overrides}
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(settings))
        return tmp_path / f"{name}.yaml"

    return write


def read_log(directory, metric):
    return [json.loads(line)[metric] for line in (directory / "log.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(("family", "optimizer"), [("sam", "soap"), ("base", "adamw")])
def test_resumed_run_equals_an_uninterrupted_one(write_recipe, tmp_path, family, optimizer, monkeypatch):
    monkeypatch.setattr(soap, "EARLY_BASIS_INTERVAL", 2)
    recipe = write_recipe(family, optimizer=optimizer, steps=8, average_steps=8)
    train(recipe, tmp_path / "expected")
    train(recipe, tmp_path / "resumed", stop_step=5)
    with (tmp_path / "resumed/log.jsonl").open("a") as log:
        log.write('{"step": 6, "fo')  # killed in the middle of a line
    train(recipe, tmp_path / "resumed")
    expected, resumed = (load_file(tmp_path / name / "state.safetensors") for name in ("expected", "resumed"))
    assert all(torch.equal(expected[name], resumed[name]) for name in expected)
    assert read_log(tmp_path / "resumed", "total") == read_log(tmp_path / "expected", "total")
    assert cv2.imread(str(tmp_path / "expected/curves.png")).std() > 10


def test_stored_training_state_resumes_with_its_moments(write_recipe, tmp_path, caplog):
    shutil.copytree(STORED / "run-2", tmp_path / "run")  # stopped at step 4
    train(write_recipe("base", steps=5, optimizer="soap", average_steps=8), tmp_path / "run")
    stored, resumed = (load_file(path / "state.safetensors") for path in (STORED / "run-2", tmp_path / "run"))
    assert stored.keys() <= resumed.keys()
    assert {tensor.item() for name, tensor in resumed.items() if name.endswith(".step")} == {5}
    assert torch.equal(resumed["extra.average.patches.weight"], stored["extra.average.patches.weight"])
    assert "does not record its recipe and data" in caplog.text


def test_loss_falls_and_the_saved_model_is_the_average(write_recipe, tmp_path):
    recipe = write_recipe(steps=48, batch=3, head_rate=3e-3, average_steps=40, decay_share=0, save_every=24)
    model = load_file(train(recipe, tmp_path / "run"))
    totals = read_log(tmp_path / "run", "total")
    assert np.mean(totals[-10:]) < 0.8 * np.mean(totals[:5])
    rows = map(json.loads, (tmp_path / "run/log.jsonl").read_text().splitlines())
    assert [row["step"] for row in rows if "held_out_iou" in row] == [24, 48]
    state = load_file(tmp_path / "run/state.safetensors")
    assert torch.equal(model["head.out.bias"], state["extra.average.head.out.bias"])
    assert not torch.equal(model["head.out.bias"], state["head.out.bias"])


def test_start_share_interpolates_the_saved_model_after_a_resume(write_recipe, tmp_path):
    recipe = write_recipe(steps=3, start_share=0.25)
    train(recipe, tmp_path / "run", stop_step=2)
    model_path = train(recipe, tmp_path / "run")
    paths = model_path, tmp_path / "start.safetensors", model_path.with_name("state.safetensors")
    saved, initial, last = (load_file(path)["head.out.bias"] for path in paths)
    assert torch.allclose(saved, last.lerp(initial, 0.25))
    assert not torch.allclose(saved, last)


def test_foreign_output_file_needs_overwrite(write_recipe, tmp_path):
    recipe = write_recipe("base", steps=1)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/model.safetensors").write_text("foreign")
    with pytest.raises(InputError, match="--overwrite"):
        train(recipe, tmp_path / "run")
    assert (tmp_path / "run/model.safetensors").read_text() == "foreign"
    assert load_checkpoint(train(recipe, tmp_path / "run", overwrite=True))


def test_format_1_checkpoint_can_be_fine_tuned(write_recipe, tmp_path):
    stored_path = STORED / "bundle-1/model.safetensors"
    model_path = train(write_recipe("base", checkpoint=str(stored_path), steps=1), tmp_path / "run")
    assert load_checkpoint(model_path)[0].config == load_checkpoint(stored_path)[0].config
    assert min(read_log(tmp_path / "run", "match") + read_log(tmp_path / "run", "relevance")) > 0


def test_stage_is_reused_only_with_the_same_recipe_data_and_weights(write_recipe, tmp_path, sequence):
    shutil.copytree(sequence, tmp_path / "clip")

    def train_after_first(output_name, **overrides):
        first = write_recipe("base", "first", **{"steps": 1, "data": [{"path": "clip"}], **overrides})
        second = tmp_path / "second.yaml"
        second.write_text(yaml.safe_dump({"after": str(first), "steps": 1, "batch": 2, "validation": 0}))
        return train(second, tmp_path / output_name)

    train_after_first("second")
    modified_time = (tmp_path / "first/model.safetensors").stat().st_mtime_ns
    shutil.copytree(sequence, tmp_path / "moved")
    train_after_first("third", data=[{"path": "moved"}], workers=0)
    for overrides, key in [
        ({"seed": 1}, "seed"),
        ({"head_rate": 0.1}, "head_rate"),
        ({"config": {"keep_ratio": 0.7}}, "checkpoint"),
    ]:
        with pytest.raises(InputError, match=f"first holds a run that differs in `{key}`"):
            train_after_first("fourth", **overrides)
    with pytest.raises(InputError, match="second holds a run that differs in `after`"):
        train_after_first("second", seed=1)
    labels = tmp_path / "clip/groundtruth.txt"
    labels.write_text(labels.read_text().replace("1", "2", 1))  # the file's size stays the same
    with pytest.raises(InputError, match="first holds a run that differs in `data`"):
        train_after_first("fourth")
    assert (tmp_path / "first/model.safetensors").stat().st_mtime_ns == modified_time
    shutil.copy(STORED / "run-2/state.safetensors", tmp_path / "first")
    with pytest.raises(InputError, match="does not record its recipe and data"):
        train_after_first("fourth")


def test_run_can_be_extended_with_another_learning_rate_but_not_other_losses(write_recipe, tmp_path):
    train(write_recipe("base", steps=1), tmp_path / "run")
    train(write_recipe("base", steps=2, head_rate=1e-4), tmp_path / "run")
    assert read_log(tmp_path / "run", "step") == [1, 2]
    with pytest.raises(InputError, match="differs in `losses`"):
        train(write_recipe("base", steps=3, losses={"l1": 1}), tmp_path / "run")


def test_stages_of_the_bundled_recipes_at_toy_size(write_recipe, tmp_path, sequence, monkeypatch):
    """Only the sizes, the data and the published weights are replaced."""
    sizes = {
        "trunk": {"model": {"last_stage": False}, "prune": {"hidden": [32]}, "sam2": None},
        "stem": {"model": {"stem": [8, 8, 16, 16]}},
        "small": {"model": {"head_width": 32, "embedding_hidden": 8, "amodal": True}},
        "large": {"model": {"stem": [], "search_pixels": 96, "search_factor": 5.6}},
        "tiny": {"model": {"search_pixels": 48}, "prune": {"heads": [1]}},
    }
    published_config = {"stem": (), "last_stage": True}
    for name, overrides in sizes.items():
        settings = yaml.safe_load((RECIPES_DIRECTORY / f"{name}.yaml").read_text())
        settings |= {key: str(tmp_path / f"{settings[key]}.yaml") for key in ("after", "teacher") if key in settings}
        settings |= {"data": [{"path": str(sequence)}], "steps": 1, "batch": 3, "warmup_steps": 1, "validation": 0}
        write_recipe("sam", name, published_config, **(settings | overrides))
    published = load_checkpoint(tmp_path / "start.safetensors")[0]
    monkeypatch.setattr("satrack.training.initialization._load_published", lambda *_: published)
    for name in ("large", "tiny"):
        train(tmp_path / f"{name}.yaml", tmp_path / name)
    trunk, stem, small, large, tiny = (load_checkpoint(tmp_path / name / "model.safetensors")[0] for name in sizes)
    assert (trunk.config.hidden, trunk.config.last_stage) == ((32,), False)
    assert (large.config.search_pixels, large.config.amodal) == (96, True)
    assert (tiny.config.search_pixels, tiny.config.heads) == (48, (1,))

    def find_changed_modules(network, source):
        source_state = source.state_dict()
        state = network.state_dict().items()
        return {name.split(".")[0] for name, tensor in state if not tensor.equal(source_state.get(name, tensor + 1))}

    heads = {prefix.rstrip(".") for prefix in sam_objective.HEAD_MODULES}
    assert find_changed_modules(stem, trunk) == {"backbone"}
    assert find_changed_modules(small, stem) == find_changed_modules(large, trunk) == heads
    assert find_changed_modules(tiny, small) > heads | {"blocks", "memory_layers", "decoder"}
    stem_tensors = small.backbone.state_dict().items()
    changed_stem = [name for name, tensor in stem_tensors if not tensor.equal(tiny.backbone.state_dict()[name])]
    assert changed_stem == ["position_embedding"]  # cropped
    assert min(read_log(tmp_path / "small", "margins") + read_log(tmp_path / "tiny", "margins")) > 0


@pytest.fixture
def clip_batch(tmp_path, sequence, vocabulary):
    pool = load_pool(DatasetSpec(str(sequence)), tmp_path, tmp_path / "frames")
    dataset = ClipDataset(Recipe().sampling, make_toy_network("sam"), [pool], vocabulary)
    return default_collate([dataset[index] for index in range(2)])


def test_pseudo_labels_replace_the_search_labels_at_the_students_resolution(clip_batch):
    labeler = make_toy_network("sam")
    student = make_toy_network("sam", search_pixels=48)
    objective = PseudoLabelObjective(student, [], Teacher(labeler, student.config, supervises_masks=False), labeler)
    expected = objective.relabel_batch(clip_batch)
    actual = objective.relabel_batch(clip_batch | {"present": ~clip_batch["present"], "masks": 0 * clip_batch["masks"]})
    assert all(torch.equal(actual[name], expected[name]) for name in expected)
    assert not torch.allclose(actual["boxes"], clip_batch["boxes"], atol=0.01)
    assert (actual["searches"].shape[2:], actual["masks"].shape[2:]) == ((48, 48, 3), (12, 12))
    losses, _ = objective(clip_batch, 0.5, 2)
    sum(losses.values()).backward()
    assert student.head.output.weight.grad.any()
    assert labeler.head.output.weight.grad is None


def test_teacher_losses_are_zero_for_a_copy_and_reach_another_students_stem(clip_batch):
    network = make_toy_network("sam").eval()
    network.backbone.position_embedding.data.normal_()  # an untrained stem gives the same token for every cell
    output = forward_clip(network, clip_batch, keep_ratio=0.5)
    losses = Teacher(network, network.config)(clip_batch, output, torch.ones(8, dtype=torch.bool), 0.5)
    assert losses["features"] < 1e-6
    assert losses["stem"] == 0
    student = make_toy_network("sam")
    output = forward_clip(student, clip_batch, keep_ratio=0.5)
    losses = Teacher(network, student.config)(clip_batch, output, torch.ones(8, dtype=torch.bool), 0.5)
    for name in ("stem", "stem_details", "features", "details"):  # at the stem's output, and through the trunk
        (gradient,) = torch.autograd.grad(losses[name], student.backbone.fine_stage[0].weight, retain_graph=True)
        assert gradient.any()


def test_every_learning_rate_prefix_matches_a_parameter():
    sam_prefixes = (*sam_objective.HEAD_MODULES, *sam_objective.PROMPT_MODULES, sam_objective.MASK_DOWNSAMPLER)
    vit_prefixes = vit_objective.NEW_MODULES + vit_objective.EMBEDDING_MODULES
    for family, prefixes in (("sam", sam_prefixes), ("legacy", vit_prefixes)):
        names = make_toy_network(family).state_dict()
        assert [prefix for prefix in prefixes if not any(name.startswith(prefix) for name in names)] == []


# Each process saves its own weights. They see different samples, so they stay equal only by sharing gradients.
PROCESS_SCRIPT = """
import os, sys, torch
from satrack import train
from satrack.training import stages
fit = stages.fit
def fit_and_save(objective, *arguments):
    fit(objective, *arguments)
    torch.save(dict(objective.network.named_parameters()), sys.argv[-1] + os.environ["RANK"])
stages.fit = fit_and_save
train.main()
"""


@pytest.mark.parametrize("family", ["sam", "base"])
def test_two_gloo_processes_share_their_gradients(write_recipe, tmp_path, family):
    (tmp_path / "process.py").write_text(PROCESS_SCRIPT)
    is_sam = family == "sam"
    recipe = write_recipe(family, config={"amodal": True} if is_sam else None, steps=3, freeze=["trunk"] * is_sam)
    launcher = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    arguments = [tmp_path / "process.py", recipe, "--device", "cpu", "--out", tmp_path / "distributed"]
    run_python(*launcher.split(), "--local-addr=127.0.0.1", *arguments, env={"GLOO_SOCKET_IFNAME": "lo"})
    first, second = (torch.load(tmp_path / f"distributed{rank}") for rank in (0, 1))
    single = load_checkpoint(train(recipe, tmp_path / "single").with_name("state.safetensors"))[0].state_dict()
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert not all(torch.equal(first[name], single[name]) for name in first)


def test_bundled_recipes_load_and_their_model_keys_are_valid():
    recipes = {path.stem: load_recipe(path.stem) for path in RECIPES_DIRECTORY.glob("*.yaml")}
    assert recipes.keys() == {"base", "trunk", "large", "stem", "small", "tiny"}
    assert recipes["tiny"].data == recipes["large"].data != recipes["trunk"].data
    grids = [recipes[name].override_config(SamConfig()).search_grid for name in ("large", "small", "tiny")]
    assert grids == [16, 10, 7]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data": [{"path": "a", "wieght": 1}]}, "unknown key `data.wieght`"),
        ({"start_share": 0.5, "prune": {"heads": [1]}}, "start_share"),
        ({"teacher": "start.safetensors"}, "start from SAM"),
        ({"preset": "small"}, "preset"),
        ({"checkpoint": None}, "needs one of `after`"),
        ({"after": "recipe.yaml"}, "depends on itself"),
    ],
)
def test_invalid_recipe_is_rejected(write_recipe, tmp_path, monkeypatch, overrides, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        train(write_recipe("base", **overrides), tmp_path / "run")
