from edge_tracker import Tracker
from edge_tracker.bundle import Bundle
from edge_tracker.geometry import box_from_center, compute_iou, get_box_center
from edge_tracker.model import Model
from edge_tracker.selection.loose_box import tighten_loose_box


def test_exact_box_is_unchanged(flight, images):
    model = Model.open(Bundle.open("small"), "cpu", None, 1)
    assert tighten_loose_box(model, images[0], flight.get_box(0)) == flight.get_box(0)


def test_oversized_box_keeps_the_side_at_the_frame_edge(flight, images):
    model = Model.open(Bundle.open("small"), "cpu", None, 1)
    x, y, width, height = flight.get_box(0)
    image = images[0][: round(y + 0.8 * height)]
    visible_box = (x, y, width, len(image) - y)
    loose_box = (x - 0.3 * width, y - 0.3 * height, 1.6 * width, visible_box[3] + 0.3 * height)
    assert compute_iou(tighten_loose_box(model, image, loose_box), visible_box) > 0.7


def test_oversized_box_converges_to_target(flight, images):
    box = flight.get_box(0)
    with Tracker() as tracker:
        tracker.start(images[0], box_from_center(*get_box_center(box), 1.6 * box[2], 1.6 * box[3]))
        result = [tracker.update(image) for image in images[1:5]][-1]
    assert compute_iou(result.box, flight.get_box(4)) > 0.75
