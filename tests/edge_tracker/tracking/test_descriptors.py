import numpy as np

from edge_tracker.geometry import NormalizedBox
from edge_tracker.model import CropFeatures
from edge_tracker.tracking.appearance import Appearance, AppearanceModel
from edge_tracker.tracking.descriptors import compute_mask_descriptors

RED, BLUE, GREEN, GRAY = (0, 0, 200), (200, 0, 0), (0, 200, 0), (120, 120, 120)


def make_appearance(color, background_color, token=(1, 0), pointer=(1, 0)):
    """An object that fills the left half of its box, in a crop of 10 x 10 cells."""
    image = np.full((160, 160, 3), background_color, np.uint8)
    image[48:112, 48:80] = color
    mask_logits = np.full((40, 40), -10, np.float32)
    mask_logits[12:28, 12:20] = 10
    tokens = np.ones((10, 10, 2), np.float32)
    tokens[3:7, 3:5] += token
    features = CropFeatures(tokens.reshape(100, 2), mask_logits, np.float32(pointer))
    return Appearance(np.ones(1), compute_mask_descriptors(image, features, NormalizedBox(0.5, 0.5, 0.4, 0.4)))


def test_color_under_the_mask_outweighs_the_background_inside_the_box():
    gallery = AppearanceModel(make_appearance(RED, GRAY))
    new_background = gallery.compare_appearance(make_appearance(RED, GREEN)).distances["color"]
    new_object = gallery.compare_appearance(make_appearance(BLUE, GRAY)).distances["color"]
    assert new_object - new_background > np.log(3)


def test_tokens_are_compared_with_the_gallery_and_the_pointer_only_with_the_initial_one():
    initial = make_appearance(RED, GRAY)
    changed = make_appearance(RED, GRAY, token=(0, 1), pointer=(0, 1))
    gallery = AppearanceModel(initial)
    minimum = gallery.compare_appearance(initial).distances["token"]
    before = gallery.compare_appearance(changed).distances
    gallery.update(changed)
    after = gallery.compare_appearance(changed).distances
    assert before["token"] > after["token"] == minimum
    assert before["pointer"] == after["pointer"] > minimum
