import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet.data.depth import to_8_bits
from fastdet.data.pixel_range import choose_pixel_range
from fastdet.data.reading import read_split
from tests.data import shapes

RAMP = np.linspace(0, 1, shapes.HEIGHT * shapes.WIDTH).reshape(shapes.HEIGHT, shapes.WIDTH)
SPANS = [
    (np.uint16, 51241, 52181),
    (np.uint16, 0, 4095),
    (np.int16, -1000, 400),
    (np.int32, 2**30, 2**30 + 900),
    (np.float32, 0, 1),
    (np.float32, -20, -5),
    (np.float64, 1e-9, 2e-9),
]
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def outliers_of(dtype):
    if np.issubdtype(dtype, np.integer):
        return [np.iinfo(dtype).min, np.iinfo(dtype).max]
    return [np.nan, np.inf, -np.inf, np.finfo(dtype).min, np.finfo(dtype).max, -9999, 1.01]


@settings(derandomize=True, max_examples=80, deadline=None)
@given(st.sampled_from(SPANS), st.data())
def test_a_few_outliers_change_little_in_any_range(span, data):
    dtype, low, high = span
    pixels, is_ordinary = (low + RAMP * (high - low)).astype(dtype), np.ones(RAMP.shape, bool)
    for place in data.draw(st.sets(st.integers(0, RAMP.size - 1), max_size=5)):
        pixels.flat[place], is_ordinary.flat[place] = data.draw(st.sampled_from(outliers_of(dtype))), False
    grey = to_8_bits(pixels, "percentiles")[..., 0]
    np.testing.assert_allclose(grey[is_ordinary], 255 * RAMP[is_ordinary], atol=2)


@pytest.mark.parametrize("columns", [1, 30])
@pytest.mark.parametrize("no_data", [-9999, 65535, np.nan])
def test_a_dead_column_or_a_border_leaves_most_of_the_greys(columns, no_data):
    pixels = (280 + 20 * RAMP).astype(np.float32)
    pixels[:, :columns] = no_data
    assert len(np.unique(to_8_bits(pixels, "percentiles"))) > 150


def test_a_tiny_object_on_a_plain_background_stays_visible():
    pixels = np.full((1000, 1000), 30000, np.uint16)
    pixels[5:9, 5:9], pixels[0, 0] = 30100, 65535
    assert to_8_bits(pixels, "percentiles")[[6, 500], 6, 0].tolist() == [255, 0]


@pytest.mark.parametrize("value", [0, 1e30, np.nan])
def test_a_blank_image_is_black(value):
    assert not to_8_bits(np.full((4, 4), value, np.float32), "percentiles").any()


def test_a_given_range_is_linear_and_clips():
    pixels = np.array([[-np.inf, -11, -10, 0, 40, 41, 1e38, np.inf, np.nan]], np.float32)
    assert to_8_bits(pixels, (-10.0, 41.0))[0, :, 1].tolist() == [0, 0, 0, 50, 250, 255, 255, 255, 0]


def dataset_of(folder, images):
    shapes.yolo(folder, [[(0, 10, 10, 12, 12)]] * len(images))
    for number, pixels in enumerate(images):
        (path := folder / "images" / f"{number}.png").unlink()
        cv2.imwrite(str(path.with_suffix(".tif" if pixels.dtype.kind == "f" else ".png")), pixels)
    return read_split(folder)


def ramp(low, high, dtype=np.uint16):
    return (low + RAMP * (high - low)).astype(dtype)


def test_the_range_spans_the_images_and_their_smallest_objects(tmp_path):
    images = [ramp(30000 + 100 * number, 30500 + 100 * number) for number in range(4)]
    for pixels in images:
        pixels[10:12, 10:12], pixels[0, 0] = 31500, 65535
    pixel_range, note = choose_pixel_range(dataset_of(tmp_path, images), "bit_depth")
    assert pixel_range == pytest.approx((30000, 31500), abs=3)
    assert "31500 becomes black to white" in note
    assert "8-bit" not in note


def test_one_odd_image_does_not_flatten_the_others(tmp_path):
    dataset = dataset_of(tmp_path, [ramp(0, 65535), *[ramp(30000, 30400)] * 7])
    assert choose_pixel_range(dataset, "percentiles")[0] == pytest.approx((29800, 30600), abs=3)


def test_8_bits_are_not_even_decoded(tmp_path, monkeypatch):
    dataset = dataset_of(tmp_path, [ramp(0, 255, np.uint8)] * 3)
    monkeypatch.delattr(cv2, "imdecode")
    assert choose_pixel_range(dataset, "bit_depth") == ("percentiles", None)


def test_the_sample_is_bounded(tmp_path):
    assert "judging by 64 of them" in choose_pixel_range(dataset_of(tmp_path, [ramp(0, 999)] * 70), "percentiles").note


def test_mixed_sets_are_said(tmp_path):
    dataset = dataset_of(tmp_path / "depths", [ramp(0, 255, np.uint8), ramp(5000, 6000)])
    pixel_range, note = choose_pixel_range(dataset, "percentiles")
    assert pixel_range == pytest.approx((5000, 6000), abs=3)
    assert "also has 8-bit images" in note
    dataset = dataset_of(tmp_path / "units", [ramp(0, 1, np.float32), ramp(0, 4095)] * 3)
    pixel_range, note = choose_pixel_range(dataset, "percentiles")
    assert pixel_range == "percentiles"
    assert "would flatten 3 of the 6" in note


@pytest.mark.parametrize(
    ("inherited", "fits"), [((4500.0, 6500.0), True), ((0.0, 65535.0), False), ((5500.0, 7000.0), False)]
)
def test_the_starting_weights_range_is_kept_where_it_fits(tmp_path, inherited, fits):
    pixel_range, note = choose_pixel_range(dataset_of(tmp_path, [ramp(5000, 6000)]), inherited)
    assert pixel_range == pytest.approx(inherited if fits else (5000, 6000), abs=3)
    assert ("does not fit" in note) != fits
