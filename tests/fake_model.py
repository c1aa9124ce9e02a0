"""A model with scripted outputs, so that tests of the tracking logic do not depend on any weights."""

from collections import Counter
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from edge_tracker.bundle import VerifierWeights
from edge_tracker.decode import get_cell_centers
from edge_tracker.geometry import crop_image
from edge_tracker.model import KeepRatioLevel, PredictionMaps

BLANK_FRAME = np.full((360, 640, 3), 120, np.uint8)
TARGET_EMBEDDING = (1, 0, 0)
DISTRACTOR_EMBEDDING = (0.8, 0.6, 0)
BACKGROUND_EMBEDDING = (0, 0, 1)


class FakeObject(NamedTuple):
    box: tuple
    confidence: float = 0.95
    embedding: tuple = TARGET_EMBEDDING
    margins_px: tuple | None = None  # occluded beyond the left, top, right and bottom sides


def make_object(x, confidence=0.95, embedding=TARGET_EMBEDDING):
    return FakeObject((x, 160, 40, 40), confidence, embedding)


class FakeModel:
    """Detects the entries of `objects` in a single search region, and nothing in a mosaic. Forks share `objects`.

    The verifier's probability is the object's confidence, plus `verifier_weights` (by manifest key) in log odds.
    """

    accepts_prompts = True
    predicts_masks = False
    text_embedding = None

    def __init__(self, objects, **verifier_weights):
        weights = {"confidence": 1, **verifier_weights}
        verifier = VerifierWeights(weights, weights, {"constant": 20})
        self.spec = SimpleNamespace(
            grid=10, search_factor=4, search_pixels=160, slots=3, verifier=verifier, loop="satrack"
        )
        self.backend = SimpleNamespace(name="fake", close=lambda: None)
        self.objects = objects
        self.regions = []
        self.search_counts = Counter()
        self.template_count = 0
        self.template_numbers = {}  # by cache index: the position of its template in the order of encoding

    def fork(self):
        return FakeModel(self.objects, **self.spec.verifier.same)

    def crop_search_region(self, frame, regions):
        self.regions = regions
        return crop_image(frame, regions[0], 160)

    def search(self, *_):
        self.search_counts[KeepRatioLevel.DEFAULT] += 1
        boxes = np.column_stack([get_cell_centers(10), np.full((100, 2), 0.01)])
        scores = np.full(100, 1e-4)
        embeddings = np.tile(np.array(BACKGROUND_EMBEDDING, float), (100, 1))
        margins = None
        for box, confidence, embedding, margins_px in self.objects if len(self.regions) == 1 else []:
            normalized_box = self.regions[0].normalize_box(box)
            if 0 <= normalized_box.cx < 1 and 0 <= normalized_box.cy < 1:
                cell = int(normalized_box.cy * 10) * 10 + int(normalized_box.cx * 10)
                boxes[cell] = tuple(normalized_box)
                scores[cell] = confidence
                embeddings[cell] = embedding
                if margins_px:
                    margins = np.zeros((100, 4))
                    margins[cell] = np.divide(margins_px, self.regions[0].side)
        return PredictionMaps(scores, boxes, scores, embeddings, margins)

    def encode_template(self, index, *_):
        self.template_numbers[index] = self.template_count
        self.template_count += 1

    def set_text(self, text):
        pass

    def set_active_templates(self, indices):
        self.active_template_numbers = [self.template_numbers[index] for index in indices]
