"""A bundle: a directory of graphs with a manifest. It is the only contract between `convert` and the runtime."""

from __future__ import annotations

import atexit
import hashlib
import json
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field

from edge_tracker.delta import DELTA_SUFFIX, apply_delta
from edge_tracker.errors import InputError
from edge_tracker.io.files import compute_checksum, read_text
from edge_tracker.settings import parse_settings

# Format 1 has no verifier and no `start` graph. Format 2 has no source graphs and no delta files.
FORMAT = 3
MANIFEST_FILE = "manifest.json"
VOCABULARY_FILE = "vocab.txt"
WEIGHTS_FILE = "weights.bin"  # the external data of the graphs in the same directory
DETECTOR_DIRECTORY = "grounding"  # the optional open-vocabulary detector
# In ascending order of keep ratio. Only the middle one is required. All of them read the same memory buffers.
SEARCH_GRAPHS = ("search-few", "search", "search-all")
MODELS_DIRECTORY = Path(__file__).with_name("models")

Shapes = dict[str, tuple[int, ...]]

# The `name` of each field below is its key in manifest.json, and must not change when the field is renamed.


class VerifierWeights(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Logistic regression coefficients, by serialized feature name."""

    same: dict[str, float] = field(name="same")  # a candidate is the target, given that it was tracked last frame
    again: dict[str, float] = field(name="again")  # a candidate is the target, given that it was missed last frame
    tight: dict[str, float] = field(name="tight")  # the candidate's IoU is over 0.5, given that it is accepted
    ratio_test: dict[str, float] | None = field(name="ratio_test", default=None)  # revises `same` and `again`


class ModelSpec(Struct, frozen=True, forbid_unknown_fields=True):
    """The properties of a network that the tracking pipeline depends on."""

    template_pixels: int = field(name="template_pixels")
    template_factor: float = field(name="template_factor")
    search_pixels: int = field(name="search_pixels")
    search_factor: float = field(name="search_factor")
    grid: int = field(name="grid")  # cells along each side of the search grid
    slots: int = field(name="slots")  # templates that one search reads
    text_length: int = field(name="text_length")
    loop: Literal["satrack", "reference"] = field(name="loop")
    memory: tuple[str, ...] = field(name="memory")  # tensors that pass between graphs without leaving the backend
    verifier: VerifierWeights | None = field(name="verifier", default=None)


class Signature(Struct, frozen=True, forbid_unknown_fields=True):
    inputs: Shapes = field(name="inputs")
    outputs: Shapes = field(name="outputs")


class Engines(Struct, frozen=True, forbid_unknown_fields=True):
    """TensorRT engines run only on the GPU model and the TensorRT version that built them."""

    tensorrt: str = field(name="tensorrt")
    device: str = field(name="device")


class Variant(Struct, forbid_unknown_fields=True):
    """One precision of the graphs, stored in the directory of the variant's name."""

    size_mb: float = field(name="size_mb")
    latency_ms: float | None = field(name="latency_ms", default=None)  # of the search graph, on the build machine
    agreement: float | None = field(name="agreement", default=None)  # with FP32, of the worst search graph
    engines: Engines | None = field(name="engines", default=None)


class Manifest(Struct, forbid_unknown_fields=True):
    model: ModelSpec = field(name="model")
    graphs: dict[str, Signature] = field(name="graphs")
    variants: dict[str, Variant] = field(name="variants")
    source: dict[str, str] = field(name="source")
    settings: dict[str, Any] = field(name="settings")
    versions: dict[str, str] = field(name="versions")
    checksums: dict[str, str] = field(name="checksums", default_factory=dict)
    base: str | None = field(name="base", default=None)  # the sibling bundle that NAME.delta files refer to
    format: int = field(name="format", default=FORMAT)


def get_memory_owner(graph: str) -> str:
    """The name of the graph whose memory buffers `graph` uses."""
    return "search" if graph in SEARCH_GRAPHS else graph


def list_bundled_models() -> list[str]:
    return sorted(path.parent.name for path in MODELS_DIRECTORY.glob(f"*/{MANIFEST_FILE}"))


@dataclass(frozen=True)
class Bundle:
    """A file's name is its path relative to `directory`, as listed in `manifest.checksums`."""

    directory: Path
    manifest: Manifest

    @classmethod
    def open(cls, model: str | Path) -> Bundle:
        """`model` is the name of a bundled model, or a bundle's directory."""
        names = list_bundled_models()
        directory = MODELS_DIRECTORY / model if model in names else Path(model).expanduser()
        path = directory / MANIFEST_FILE
        if not path.is_file():
            raise InputError(
                f"{model} is neither a bundled model ({', '.join(names)}) nor a directory with {path.name}"
            )
        try:
            data = json.loads(read_text(path))
            is_newer = data["format"] > FORMAT
        except (ValueError, KeyError, TypeError):
            raise InputError(f"the bundle {directory} is damaged: cannot parse {path.name}; rebuild it") from None
        if is_newer:
            raise InputError(f"the bundle {directory} has format {data['format']}; upgrade edge-tracker to read it")
        return cls(directory, parse_settings(Manifest, data, f"the bundle {directory} is damaged"))

    @property
    def has_detector(self) -> bool:
        return f"{DETECTOR_DIRECTORY}/image.onnx" in self.manifest.checksums

    @property
    def has_keep_ratios(self) -> bool:
        return len(self.manifest.graphs.keys() & SEARCH_GRAPHS) > 1

    def get_signatures(self, variant: str) -> dict[str, Signature]:
        """The graphs of `variant`. A TensorRT variant may lack the search graphs of the other keep ratios."""
        return {
            name: signature
            for name, signature in self.manifest.graphs.items()
            if name == get_memory_owner(name) or f"{variant}/{name}.onnx" in self.manifest.checksums
        }

    def read_file(self, name: str) -> bytes:
        """Return a file's content after verifying its checksum."""
        if not self._is_delta(name):
            return self.verify_file(name).read_bytes()
        base_path = self.directory.resolve().parent / (self.manifest.base or "") / name
        if not base_path.is_file():
            raise InputError(
                f"the bundle {self.directory} shares {name} with {base_path}, which is missing; copy both directories"
            )
        try:
            content = apply_delta((self.directory / (name + DELTA_SUFFIX)).read_bytes(), base_path.read_bytes())
        except ValueError:
            raise self._make_damage_error(f"{name}{DELTA_SUFFIX} cannot be decoded") from None
        if hashlib.sha256(content).hexdigest() != self.manifest.checksums.get(name):
            raise self._make_damage_error(f"{name}, which it shares with {base_path}, does not match its checksum")
        return content

    def verify_file(self, name: str) -> Path:
        """Return a file's path after verifying its checksum. A delta is expanded to a file that lasts until exit."""
        if self._is_delta(name):
            directory = tempfile.mkdtemp(prefix="edge-tracker-")
            atexit.register(shutil.rmtree, directory, ignore_errors=True)
            path = Path(directory, Path(name).name)
            path.write_bytes(self.read_file(name))
            return path
        path = self.directory / name
        if not path.is_file():
            raise self._make_damage_error(f"{name} is missing")
        if compute_checksum(path) != self.manifest.checksums.get(name):
            raise self._make_damage_error(f"{name} does not match its checksum")
        return path

    @contextmanager
    def open_graphs(self, variant: str) -> Iterator[dict[str, Path]]:
        """Yield the verified path of each graph of `variant`, with its external data beside it."""
        graph_files = {name: f"{variant}/{name}.onnx" for name in self.get_signatures(variant)}
        names = [*graph_files.values(), *self.manifest.checksums.keys() & {f"{variant}/{WEIGHTS_FILE}"}]
        if not any(map(self._is_delta, names)):
            paths = {name: self.verify_file(name) for name in names}
            yield {graph: paths[name] for graph, name in graph_files.items()}
            return
        with tempfile.TemporaryDirectory(prefix="edge-tracker-", ignore_cleanup_errors=True) as directory:
            for name in names:
                Path(directory, Path(name).name).write_bytes(self.read_file(name))
            yield {graph: Path(directory, Path(name).name) for graph, name in graph_files.items()}

    def format_build_command(self, variant: str) -> str:
        """The command that builds this bundle's engines on the device."""
        model = self.directory.name if self.directory.parent == MODELS_DIRECTORY else shlex.quote(str(self.directory))
        return f"python -m convert.build_engine --{variant.removeprefix('trt-')} --model {model}"

    def _is_delta(self, name: str) -> bool:
        return bool(self.manifest.base) and (self.directory / (name + DELTA_SUFFIX)).is_file()

    def _make_damage_error(self, cause: str) -> InputError:
        return InputError(f"the bundle {self.directory} is damaged: {cause}; copy or build it again")
