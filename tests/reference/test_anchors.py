import pytest
import torch

import fastdet


def test_levels_come_in_order_row_by_row_and_round_up():
    anchors = fastdet.anchor_grid((9, 17), strides=(8, 32))
    assert anchors.dtype == torch.float32
    assert anchors.tolist() == [[x, y, 8] for y in (4, 12) for x in (4, 12, 20)] + [[16, 16, 32]]


def test_offset_and_device():
    assert fastdet.anchor_grid((8, 16), strides=[8], offset=0).tolist() == [[0, 0, 8], [8, 0, 8]]
    assert fastdet.anchor_grid(torch.Size([640, 640]), device="meta").is_meta


def test_it_is_the_grid_of_real_outputs(real_scene):
    assert torch.equal(fastdet.anchor_grid((640, 640)), real_scene.anchors)


@pytest.mark.parametrize(
    ("size", "strides", "cause"),
    [
        (640, (8,), "size"),
        ((3, 64, 64), (8,), "size"),
        ((-1, 8), (8,), "size"),
        ((8, 8), (), "strides"),
        ((8, 8), 8, "strides"),
        ((8, 8), [(8, 8)], "strides"),
        ((8, 8), (0,), "strides"),
    ],
)
def test_bad_arguments(size, strides, cause):
    with pytest.raises(ValueError, match=f"{cause} is"):
        fastdet.anchor_grid(size, strides)
