import cv2
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fastdet.data.augmentation import Augmentation, Source, _in_hsv, render
from tests.inputs import SEEDS

PLAIN = Augmentation(mosaic=0, mixup=0, scale=(1, 1), degrees=0, shear=0, translate=0, hsv=0, flip=0, ssd=False)
KINDS = {
    "mirrored": PLAIN._replace(flip=0.5),
    "mosaic": PLAIN._replace(mosaic=1, scale=(0.3, 2), translate=0.1, flip=0.5),
    "mixup": PLAIN._replace(mosaic=1, mixup=1, scale=(0.5, 1.5), flip=0.5),
    "turned": PLAIN._replace(mosaic=1, scale=(0.5, 1.5), degrees=10, shear=2, flip=0.5),
    "ssd": PLAIN._replace(ssd=True, flip=0.5),
}


@pytest.mark.parametrize("kind", KINDS)
@given(SEEDS, st.sampled_from([(96, 96), (70, 150)]))
@example(262144, (70, 150))
def test_boxes_cover_their_objects_and_little_else(kind, seed, size):
    random = np.random.default_rng(seed)

    def source():
        pixels, (left, top) = np.zeros((*random.integers(50, 90, 2), 3), np.uint8), random.integers(20, size=2)
        pixels[top : top + 25, left : left + 30] = 255
        return Source(pixels, np.array([[left, top, left + 30, top + 25, 3, 0]], np.float64))

    placed = render(canvas := np.empty((*size, 3), np.uint8), 0, source(), source, KINDS[kind], random)
    rows = np.concatenate([np.empty((0, 6)), *(own.rows for own in placed)])
    bright, covered = canvas[..., 0] > (70 if kind == "mixup" else 140), np.zeros(size, bool)
    assert (rows[:, 4] == 3).all()
    assert ((rows[:, :4] >= 0) & (rows[:, :4] <= size[::-1] * 2)).all()
    for left, top, right, bottom in rows[:, :4].round().astype(int):
        covered[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1] = True
        assert kind == "turned" or bright[top + 1 : max(bottom - 1, 0), left + 1 : max(right - 1, 0)].all()
    # A sliver at the edge of the canvas or of a tile has no box.
    assert not cv2.erode((bright & ~covered).astype(np.uint8), np.ones((2, 2)), borderValue=0).any()


def test_without_changes_a_sample_is_the_letterboxed_image():
    pixels, canvas = (
        np.random.default_rng(0).integers(256, size=(20, 32, 3), dtype=np.uint8),
        np.empty((32, 32, 3), np.uint8),
    )
    rows = np.array([[index % 30, 1, index % 30 + 2, 9, 0, index] for index in range(130)], np.float64)
    np.testing.assert_array_equal(
        render(canvas, 114, Source(pixels, rows), None, PLAIN, np.random.default_rng(0))[0].rows, rows
    )
    np.testing.assert_array_equal(canvas, np.vstack([pixels, np.full((12, 32, 3), 114)]))


@pytest.mark.parametrize("turn", [-9, 9])
def test_hues_turn_either_way_and_wrap(turn):
    def colours(hues):
        return cv2.cvtColor(np.dstack([hues % 180, *[np.full(180, 255)] * 2]).astype(np.uint8), cv2.COLOR_HSV2BGR)

    _in_hsv(canvas := colours(np.arange(180)), turn, lambda hsv, by: cv2.add(hsv, np.array([by, 0, 0, 0.0]), hsv))
    np.testing.assert_allclose(canvas, colours(np.arange(180) + turn), atol=2)
