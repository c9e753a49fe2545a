import torch
from hypothesis import given
from hypothesis import strategies as st

import fastdet
from fastdet import reference
from tests.inputs import BOX_FORMATS, NON_FINITE, SEEDS, assert_identical, from_corners, random_boxes, sprinkle, stored


@given(st.data())
def test_masks_equal_the_reference(backend, data):
    draw = data.draw
    torch.manual_seed(draw(SEEDS))
    anchors = fastdet.anchor_grid((draw(st.sampled_from([0, 8, 70, 300])), draw(st.sampled_from([8, 64, 250]))))
    if draw(st.booleans()):
        anchors = torch.cat([anchors, anchors[:, 2:] / 2], dim=1)[torch.randperm(len(anchors))]
    shape = *draw(st.sampled_from([(), (0,), (3,)])), draw(st.sampled_from([0, 1, 5, 40]))
    boxes = (random_boxes(*shape, size=50).round() * 4).float()  # edges often pass through anchors
    if draw(st.booleans()):
        anchors, boxes = sprinkle(anchors, (*NON_FINITE, -8), 0.02), sprinkle(boxes, (*NON_FINITE, 0), 0.05)
    options = {"box_format": draw(BOX_FORMATS), "center_radius": draw(st.sampled_from([0.1, 1.5, 2.5, torch.inf]))}
    arguments = stored(draw, anchors), stored(draw, from_corners(boxes, options["box_format"]))
    assert_identical(
        backend(fastdet.candidate_masks, *arguments, **options), reference.candidate_masks(*arguments, **options)
    )


def test_edges_are_outside_and_empty_boxes_have_no_centre(backend):
    anchors = torch.tensor([[x, 4.0, 4] for x in (0, 1, 2, 8, 14, 15, 16)])
    boxes = torch.tensor([[0.0, 0, 16, 8], [8, 4, 8, 4]])
    in_box, in_center = backend(fastdet.candidate_masks, anchors, boxes, center_radius=1.5)
    assert in_box.int().tolist() == [[0, 1, 1, 1, 1, 1, 0], [0] * 7]
    assert in_center.int().tolist() == [[0, 0, 0, 1, 0, 0, 0], [0] * 7]
