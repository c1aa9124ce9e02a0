"""The verifier and its inputs: candidates, distractors and proposals."""

from types import SimpleNamespace

import numpy as np
import pytest

from edge_tracker.bundle import VerifierWeights
from edge_tracker.decode import get_cell_centers
from edge_tracker.geometry import CropRegion, crop_image, get_box_center
from edge_tracker.model import KeepRatioLevel, PredictionMaps
from edge_tracker.tracking.camera_motion import IDENTITY, SimilarityTransform
from edge_tracker.tracking.candidates import search_candidates
from edge_tracker.tracking.distractors import DistractorTracker
from edge_tracker.tracking.interface import KnownObject
from edge_tracker.tracking.proposals import ProposalGenerator
from edge_tracker.tracking.verifier import Verifier, VerifierFeatures

REGION = CropRegion(50, 50, 100)
TARGET = (1, 0, 0)
DISTRACTOR = (0.8, 0.6, 0)
ZERO_FEATURES = VerifierFeatures(*[0.0] * (len(VerifierFeatures._fields) - 1))


def run_fake_search(objects, regions=(REGION,)):
    """`objects` maps a cell index to a score and an embedding. The next cell predicts the same box."""
    boxes = np.column_stack([get_cell_centers(10), np.full((100, 2), 0.2)])
    scores = np.zeros(100)
    embeddings = np.tile([0.0, 0, 1], (100, 1))
    for cell, (score, embedding) in objects.items():
        scores[[cell, cell + 1]] = score, 0.8 * score
        boxes[cell + 1] = boxes[cell]
        embeddings[cell] = embedding
    model = SimpleNamespace(
        spec=SimpleNamespace(grid=10), crop_search_region=lambda *_: None, predicts_masks=False, text_embedding=None
    )
    model.search = lambda *_: PredictionMaps(scores, boxes, scores, embeddings)
    return search_candidates(model, None, list(regions), None, KeepRatioLevel.DEFAULT)


def compute_match_score(distractors, cell, embedding):
    search = run_fake_search({cell: (0.9, embedding)})
    return distractors.compute_match_score(search, search.candidates[0], np.dot(embedding, TARGET), target_size=20)


def test_each_object_yields_one_candidate():
    first, second = run_fake_search({44: (0.9, TARGET), 17: (0.3, DISTRACTOR)}).candidates
    assert (first.score, first.second_best_score, second.score, second.second_best_score) == (0.9, 0.3, 0.3, 0.9)
    assert first.box == pytest.approx((35, 35, 20, 20)) and get_box_center(second.box) == pytest.approx((75, 15))


def test_mosaic_candidate_is_mapped_to_its_region():
    regions = [CropRegion(1000 * index, 0, 50) for index in range(4)]
    assert run_fake_search({27: (0.9, TARGET)}, regions).candidates[0].box == pytest.approx((990, -10, 20, 20))


def test_prediction_maps_copy_optional_margins():
    outputs = {"score": np.zeros((1, 9)), "boxes": np.zeros((1, 9, 4)), "confidence": np.zeros((1, 9))}
    assert PredictionMaps.from_outputs(outputs).margins is None
    outputs["margins"] = np.ones((1, 9, 4))
    maps = PredictionMaps.from_outputs(outputs)
    outputs["margins"][...] = 2
    assert np.array_equal(maps.margins, np.ones((9, 4)))


def test_distractor_matches_until_timeout():
    distractors = DistractorTracker()
    search = run_fake_search({43: (0.9, TARGET), 47: (0.01, DISTRACTOR)})
    distractors.update(search, search.candidates[0], target_size=20)
    distractors.predict(SimilarityTransform(1, -20), 0j, 0.1)
    assert compute_match_score(distractors, 45, DISTRACTOR) > 0.8
    assert compute_match_score(distractors, 45, TARGET) < 0.2
    assert compute_match_score(distractors, 90, DISTRACTOR) < 0.05
    candidate = run_fake_search({45: (0.9, TARGET)}).candidates[0]
    assert distractors.compute_proximity_score(candidate, 2, target_size=20) > 0.8
    assert distractors.compute_proximity_score(candidate, 0, target_size=20) == 0
    distractors.predict(IDENTITY, 0j, 5)
    assert compute_match_score(distractors, 45, DISTRACTOR) == 0
    assert distractors.compute_proximity_score(candidate, 2, target_size=20) == 0


def test_other_target_is_a_distractor():
    distractors = DistractorTracker()
    distractors.set_other_targets([KnownObject((45, 35, 20, 20), np.array(DISTRACTOR))])
    assert compute_match_score(distractors, 45, DISTRACTOR) > 0.8
    distractors.set_other_targets([])
    assert compute_match_score(distractors, 45, DISTRACTOR) == 0


def test_proposals_find_gray_target_by_pattern():
    rng = np.random.default_rng(0)
    frame = np.full((360, 640, 3), 120, np.uint8)
    pattern = rng.integers(256, size=(4, 4, 1), dtype=np.uint8)
    for x, y in ((300, 160), (380, 200), (440, 90)):  # equal histograms; only the last has the target's pattern
        cells = pattern if x == 440 else rng.permutation(pattern.ravel()).reshape(pattern.shape)
        frame[y : y + 32, x : x + 32] = cells.repeat(8, 0).repeat(8, 1)
    proposals = ProposalGenerator()
    region = CropRegion(456, 106, 128)
    proposals.update(crop_image(frame, region, 196), region.normalize_box((440, 90, 32, 32)))
    (center,) = proposals.propose_centers(frame, CropRegion(320, 180, 640), np.array([32, 32]), [340 + 180j], 1)
    assert np.abs(center - (456, 106)).max() < 6


def test_confidence_is_product_of_two_probabilities():
    features = ZERO_FEATURES._replace(confidence_logit=np.log(3))
    verifier = Verifier(VerifierWeights({"confidence": 1}, {"confidence": -1}, {}))
    assert verifier(features) == pytest.approx((0.75, 0.375))
    assert verifier(features._replace(miss_duration=0.4)) == pytest.approx((0.25, 0.125))
    with pytest.raises(ValueError, match="unknown feature `mood`"):
        Verifier(VerifierWeights({"mood": 1}, {}, {}))
    with pytest.raises(ValueError, match="unknown feature `mood`"):
        Verifier(VerifierWeights({}, {}, {}, ratio_test={"mood": 1}))


@pytest.mark.parametrize(
    "row",
    """confidence=confidence_logit score=score_logit rival=second_best_score first_likeness=initial_similarity
    likeness=similarity response=classifier_response confidence_drop=confidence_drop likeness_drop=similarity_drop
    colour_change=pattern_distance_increase palette_change=palette_distance_increase surprise=innovation
    distance=distance resizing=size_change neighbour=distractor_match neighbours_place=distractor_proximity
    smallness=smallness unseen=miss_duration last_belief=previous_logit constant=bias""".split(),  # noqa: SIM905
)
def test_format_2_manifest_key_weights_its_feature(row):
    key, field = row.split("=")
    verifier = Verifier(VerifierWeights({key: 1}, {key: 1}, {}))
    assert verifier(ZERO_FEATURES._replace(**{field: np.log(3)}))[0] == pytest.approx(0.75)
