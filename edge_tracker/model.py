"""A network on a backend: encodes and caches one target's text and templates, and searches crops."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from edge_tracker.backends import Backend, open_backend
from edge_tracker.backends.tokenizer import TextTokenizer
from edge_tracker.bundle import SEARCH_GRAPHS, VOCABULARY_FILE, Bundle, ModelSpec, Signature
from edge_tracker.decode import PRIOR_STD, make_gaussian_prior
from edge_tracker.geometry import Array, CropRegion, NormalizedBox, crop_image

TEMPLATE_CAPACITY = 18  # encoded templates cached for each target
_FEATURE_TENSOR = "seen"  # one row for each cell, which ends with the cell's mask logits in row-major order
_POINTER_TENSOR = "pointer"
_EMBEDDING_TENSOR = "votes"  # of the text and of each template, in the space of the cells' embeddings
_MASK_CELL_SIDE = 4  # mask pixels along each side of a cell
_MASKED_LOGIT = -1e4  # zero after softmax, and representable in FP16


class KeepRatioLevel(IntEnum):
    """The fraction of search tokens that token filtering (CMTF) keeps. Each level is a separate graph."""

    LOW = 0
    DEFAULT = 1
    HIGH = 2


class PredictionMaps(NamedTuple):
    """The network's outputs, with one row for each cell of the search grid."""

    score: Array
    boxes: Array  # center and size, normalized to the crop
    confidence: Array
    identity: Array | None  # unit-length embeddings; zero for cells that token filtering dropped
    margins: Array | None = None  # occluded extent beyond the box's left, top, right and bottom, normalized to the crop

    @classmethod
    def from_outputs(cls, outputs: dict[str, Array]) -> PredictionMaps:
        """Copy a graph's outputs, which the backend overwrites in its next run."""
        score, boxes, confidence = (outputs[name][0].copy() for name in ("score", "boxes", "confidence"))
        identity, margins = (outputs[name][0].copy() if name in outputs else None for name in ("identity", "margins"))
        return cls(score, boxes, confidence, identity, margins)

    @property
    def is_finite(self) -> bool:
        """False if any output is NaN or infinite, as after an FP16 overflow."""
        return all(values is None or np.isfinite(values).all() for values in self)


class CropFeatures(NamedTuple):
    """The network's internal features of one search crop. The arrays are valid until the backend's next call."""

    tokens: Array  # one row for each cell; zero for cells that token filtering dropped
    mask_logits: Array  # a square map that covers the crop
    object_pointer: Array  # the mask decoder's summary of the segmented object


@dataclass
class _SharedState:
    """State that a model shares with its forks."""

    tokenizer: TextTokenizer
    buffer_owner: Model  # whose tensors are in the search graph's buffers


class Model:
    """One target's view of a network. `fork` returns another view of the same weights."""

    def __init__(
        self,
        spec: ModelSpec,
        graphs: dict[str, Signature],
        vocabulary: bytes,
        backend: Backend,
        shared: _SharedState | None = None,
    ) -> None:
        self.spec = spec
        self.backend = backend
        self._graphs = graphs
        self._shared: _SharedState = shared or _SharedState(TextTokenizer(vocabulary, spec.text_length), self)
        # A network with a mask decoder segments a prompt, and encodes templates from the features of a search crop.
        self.accepts_prompts = "start" in graphs

        # Element counts by tensor name. Each memory input of the search graph holds the text, then each slot.
        self._text_sizes = _count_elements(graphs["text"].outputs) if "text" in graphs else {}
        self._template_sizes = _count_elements(graphs["template"].outputs)
        self._feature_sizes = _count_elements(
            {name: shape for name, shape in graphs["template"].inputs.items() if name in spec.memory}
        )
        self._cached_text = {name: backend.allocate(size) for name, size in self._text_sizes.items()}
        self._cached_features = {name: backend.allocate(size) for name, size in self._feature_sizes.items()}
        self._cached_templates = {
            name: backend.allocate(TEMPLATE_CAPACITY * size) for name, size in self._template_sizes.items()
        }
        self._text_ids: Array | None = None
        self.text_embedding: Array | None = None  # of unit length; None without a description
        self._feature_image: Array | None = None  # the crop of this model's last search
        self._template_images: dict[int, Array] = {}
        self._slot_templates: list[int | None] = [None] * spec.slots  # the template index in each slot
        self._slot_bias = np.zeros((1, spec.slots), np.float32)
        self.state = np.zeros(graphs["search"].inputs.get("state", 0), np.float32)  # of a recurrent network

        self._uniform_prior = np.ones((1, spec.grid**2), np.float32)
        self._search_graphs = [name if name in graphs else "search" for name in SEARCH_GRAPHS]
        self.keep_ratio_levels = [level for level in KeepRatioLevel if SEARCH_GRAPHS[level] in graphs]
        self.max_keep_ratio_level = KeepRatioLevel.HIGH
        self.allows_second_search = True  # in one update; false if it would exceed the latency budget
        self.search_counts = Counter[KeepRatioLevel]()
        self.non_finite_output_count = 0

    @classmethod
    def from_bundle(cls, bundle: Bundle, backend: Backend) -> Model:
        spec = bundle.manifest.model
        vocabulary = bundle.verify_file(VOCABULARY_FILE).read_bytes() if spec.text_length else b""
        return cls(spec, backend.signatures, vocabulary, backend)

    @classmethod
    def open(cls, bundle: Bundle, backend: str, precision: str | None, threads: int) -> Model:
        return cls.from_bundle(bundle, open_backend(bundle, backend, precision, threads))

    def fork(self) -> Model:
        """Return a model for another target. It shares the backend, and its caches last until the backend is closed."""
        return Model(self.spec, self._graphs, b"", self.backend, self._shared)

    def set_text(self, text: str) -> None:
        """Encode a new target's description, and reset the recurrent state."""
        text_ids = self._shared.tokenizer(text)
        self.state[...] = 0
        if self._text_sizes and (self._text_ids is None or (text_ids != self._text_ids).any()):
            self._acquire_buffers()
            self._text_ids = text_ids
            self.backend.run("text", {"ids": text_ids[None]})
            for name, size in self._text_sizes.items():
                self.backend.copy(self._cached_text[name], 0, self.backend.get_buffer("text", name), 0, size)
            self._load_text()
            self.text_embedding = None
            if text_ids.any() and _EMBEDDING_TENSOR in self._text_sizes:
                buffer = self._cached_text[_EMBEDDING_TENSOR]
                self.text_embedding = self.backend.read(buffer, self._text_sizes[_EMBEDDING_TENSOR]).copy()

    def encode_template(self, index: int, image: Array, box: NormalizedBox) -> None:
        """Encode the crop `image`, with the target at `box`, into cache entry `index`. Entry 0 is the initial one."""
        backend = self.backend
        is_initial = index == 0
        self._acquire_buffers()
        if self._feature_sizes:
            source_graph = self._compute_features(image, box, is_initial)
            for name, size in self._feature_sizes.items():
                backend.copy(backend.get_buffer("template", name), 0, backend.get_buffer(source_graph, name), 0, size)
        feeds = {"box": np.array([box], np.float32), "first": np.array([[is_initial]], np.float32)}
        backend.run("template", {"image": image[None], **feeds})
        self._template_images[index] = image
        for name, size in self._template_sizes.items():
            backend.copy(self._cached_templates[name], index * size, backend.get_buffer("template", name), 0, size)
        self._slot_templates = [None if loaded == index else loaded for loaded in self._slot_templates]

    def predict_from_prompt(self, image: Array, prompt: NormalizedBox) -> PredictionMaps:
        """Predict the object that `prompt` selects, without templates. A point is a box of zero size."""
        feeds = {"image": image[None], "prompt": np.array([prompt], np.float32)}
        return self._read_maps(self.backend.run("start", feeds))

    def set_active_templates(self, indices: Sequence[int]) -> None:
        """Select the cache entries for later searches.

        Remaining slots repeat the first entry, and are masked if the graph has a `slot_bias` input.
        """
        self._acquire_buffers()
        for slot in range(self.spec.slots):
            is_used = slot < len(indices)
            index = indices[slot if is_used else 0]
            self._slot_bias[0, slot] = 0 if is_used else _MASKED_LOGIT
            if self._slot_templates[slot] != index:
                self._slot_templates[slot] = index
                self._load_template(slot, index)

    @property
    def active_template_images(self) -> list[Array]:
        return [self._template_images[index] for index in self._slot_templates if index is not None]

    def crop_search_region(self, frame: Array, regions: Sequence[CropRegion]) -> Array:
        """Return the search crop of one region, or a 2x2 mosaic of four."""
        if len(regions) == 1:
            return crop_image(frame, regions[0], self.spec.search_pixels)
        tiles = [crop_image(frame, region, self.spec.search_pixels // 2) for region in regions]
        return np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])])

    def search(
        self, image: Array, prior: Array | None = None, level: KeepRatioLevel = KeepRatioLevel.DEFAULT
    ) -> PredictionMaps:
        """Run one forward pass. Token filtering prefers cells with a high `prior`."""
        self._acquire_buffers()
        prior = self._uniform_prior if prior is None else prior[None]
        feeds = {"image": image[None], "prior": prior, "slot_bias": self._slot_bias, "state": self.state}
        level = min(level, self.max_keep_ratio_level)
        self.search_counts[level] += 1
        self._feature_image = image
        outputs = self.backend.run(self._search_graphs[level], feeds)
        if "next_state" in outputs and np.isfinite(outputs["next_state"]).all():
            self.state[...] = outputs["next_state"]
        return self._read_maps(outputs)

    @property
    def predicts_masks(self) -> bool:
        return _FEATURE_TENSOR in self._feature_sizes

    def read_crop_features(self) -> CropFeatures:
        """Return the features of this model's last search."""
        is_owner = self._shared.buffer_owner is self
        features, pointer = (
            self.backend.read(
                self.backend.get_buffer("search", name) if is_owner else self._cached_features[name],
                self._feature_sizes[name],
            )
            for name in (_FEATURE_TENSOR, _POINTER_TENSOR)
        )
        tokens = features.reshape(self.spec.grid**2, -1)[:, : len(pointer)]
        return CropFeatures(tokens, self._decode_mask_logits(features), pointer)

    @contextmanager
    def preserve_features(self) -> Iterator[None]:
        """Restore the features of the last search on exit, for its template and its mask."""
        self._acquire_buffers()
        feature_image = self._feature_image
        self._save_features()
        try:
            yield
        finally:
            self._load_features()
            self._feature_image = feature_image

    def predict_mask_logits(self, image: Array, prompt: NormalizedBox) -> Array:
        """Return a square map of mask logits that covers `image`, for the object that `prompt` selects."""
        self.predict_from_prompt(image, prompt)
        buffer = self.backend.get_buffer("start", _FEATURE_TENSOR)
        return self._decode_mask_logits(self.backend.read(buffer, self._feature_sizes[_FEATURE_TENSOR]))

    def _decode_mask_logits(self, features: Array) -> Array:
        grid = self.spec.grid
        cells = features.reshape(grid, grid, -1)[..., -(_MASK_CELL_SIDE**2) :]
        cells = cells.reshape(grid, grid, _MASK_CELL_SIDE, _MASK_CELL_SIDE)
        return cells.transpose(0, 2, 1, 3).reshape(grid * _MASK_CELL_SIDE, -1).copy()

    def _read_maps(self, outputs: dict[str, Array]) -> PredictionMaps:
        maps = PredictionMaps.from_outputs(outputs)
        if not maps.is_finite:
            self.non_finite_output_count += 1
            self._text_ids = None  # the cached text may be the cause, so the next `set_text` encodes it again
        return maps

    def _compute_features(self, image: Array, box: NormalizedBox, is_initial: bool) -> str:
        """Return the graph whose buffers hold the features of `image`. The last search's features are reused."""
        if is_initial:
            self.predict_from_prompt(image, box)
            return "start"
        if image is not self._feature_image:
            self.search(image, make_gaussian_prior(self.spec.grid, 0.5, 0.5, PRIOR_STD))
        return "search"

    def _acquire_buffers(self) -> None:
        """Swap this target's tensors into the search graph's buffers. Without forks, this copies nothing."""
        previous_owner = self._shared.buffer_owner
        if previous_owner is self:
            return
        self._shared.buffer_owner = self
        previous_owner._save_features()
        self._load_features()
        self._load_text()
        for slot, index in enumerate(self._slot_templates):
            if index is not None:
                self._load_template(slot, index)

    def _save_features(self) -> None:
        for name, size in self._feature_sizes.items():
            self.backend.copy(self._cached_features[name], 0, self.backend.get_buffer("search", name), 0, size)

    def _load_features(self) -> None:
        for name, size in self._feature_sizes.items():
            self.backend.copy(self.backend.get_buffer("search", name), 0, self._cached_features[name], 0, size)

    def _load_text(self) -> None:
        for name, size in self._text_sizes.items():
            self.backend.copy(self.backend.get_buffer("search", name), 0, self._cached_text[name], 0, size)

    def _load_template(self, slot: int, index: int) -> None:
        for name, size in self._template_sizes.items():
            buffer = self.backend.get_buffer("search", name)
            offset = self._text_sizes.get(name, 0) + slot * size
            self.backend.copy(buffer, offset, self._cached_templates[name], index * size, size)


def _count_elements(shapes: dict[str, tuple[int, ...]]) -> dict[str, int]:
    return {name: math.prod(shape) for name, shape in shapes.items()}
