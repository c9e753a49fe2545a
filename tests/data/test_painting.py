import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fastdet.data.painting import add_warped, shift_hsv
from tests.conftest import CPU_BACKENDS
from tests.inputs import SEEDS

SIZES = st.tuples(st.integers(1, 70), st.integers(1, 40) | st.integers(250, 530))  # a row is cut into runs of 256
SHARES = st.floats(-1, 1)
# Four weights are rounded to 1/256, and then the result. Some releases of OpenCV round positions to 1/32 pixel.
OPENCV_ROUNDS = not cv2.remap(np.float32([[0, 1]]), np.float32([[[0.01, 0]]]), None, cv2.INTER_LINEAR).any()
WARP_ERROR = 2.5 + 8 * OPENCV_ROUNDS


@pytest.fixture
def _on_each_cpu(backend):
    if backend.runs_cuda_sources:
        pytest.skip("only the CPU paints")


on_each_cpu = pytest.mark.usefixtures("_on_each_cpu")


def noise(seed, size):
    """Half of it is black or white, where weights that are wrong or too large show most."""
    return np.random.default_rng(seed).integers(-128, 384, (*size, 3)).clip(0, 255).astype(np.uint8)


def turned(angle, scale, shift, image, canvas):
    """About their centres, and then moved by `shift` of the canvas."""
    linear = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]) * scale
    return np.column_stack([linear, ((1 + np.array(shift)) * canvas.shape[1::-1] - linear @ image.shape[1::-1]) / 2])


def warped_by_opencv(image, matrix, size, fill):
    centres = np.dstack(np.meshgrid(*(np.arange(side) + 0.5 for side in size[::-1])))
    positions = (centres - matrix[:, 2]) @ np.linalg.inv(matrix[:, :2]).T - 0.5
    return cv2.remap(
        image.astype(np.float32), positions.astype(np.float32), None, cv2.INTER_LINEAR, borderValue=(fill,) * 3
    )


@on_each_cpu
@given(
    SEEDS, SIZES, SIZES, st.sampled_from([0, np.pi / 2]) | st.floats(-4, 4),
    st.tuples(st.floats(0.1, 5) | st.floats(-5, -0.1), st.floats(0.1, 5)), st.tuples(SHARES, SHARES),
    st.integers(0, 255), st.sampled_from([1, 0.5, 0.3]),
)  # fmt: skip
def test_a_warp_is_opencvs(seed, image_size, size, angle, scale, shift, fill, weight):
    image, canvas = noise(seed, image_size), noise(seed + 1, size)
    matrix = turned(angle, scale, shift, image, canvas)
    expected = (canvas + weight * (warped_by_opencv(image, matrix, size, fill) - fill)).clip(0, 255)
    add_warped(canvas, image, matrix, fill, weight)
    np.testing.assert_allclose(canvas, expected, rtol=0, atol=WARP_ERROR)


@on_each_cpu
@pytest.mark.parametrize(
    "view", [np.s_[:], np.s_[3:9, 5:30], np.s_[::-1], np.s_[:, ::2, ::-1], np.s_[4:5], np.s_[:, :1]]
)
def test_a_move_by_whole_pixels_copies_any_view_exactly(view):
    image, canvas = noise(0, (20, 300))[view], np.full((25, 310, 3), 114, np.uint8)
    expected = canvas.copy()
    expected[2 : 2 + image.shape[0], 7 : 7 + image.shape[1]] = image[:, ::-1]
    add_warped(canvas, image, np.array([[-1, 0, 7 + image.shape[1]], [0, 1, 2.0]]), 114)
    np.testing.assert_array_equal(canvas, expected)


@on_each_cpu
@given(
    st.tuples(st.integers(0, 9), st.integers(0, 20)),
    arrays(np.float64, (2, 3), elements=st.floats() | st.floats(-3, 3)),
)
def test_any_matrix_stays_inside_the_image_and_the_canvas(size, matrix):
    surroundings, rows = np.full((13, 24, 3), 255, np.uint8), np.zeros((12, 19, 3), np.uint8)
    image = surroundings[2:, 2:][: size[0], : size[1]]
    image[:] = 100
    for own in image, image.copy():  # a sanitizer sees where the copy ends
        add_warped(rows[1:-1], own, matrix, 0)
    assert rows.max() <= 200
    assert not rows[[0, -1]].any()


@on_each_cpu
@given(SEEDS, SIZES, st.integers(-400, 400), st.integers(-300, 300), st.integers(-300, 300))
def test_a_shift_of_hsv_is_opencvs(seed, size, hue, saturation, value):
    canvas = noise(seed, size)
    hsv = cv2.cvtColor(canvas.astype(np.float32), cv2.COLOR_BGR2HSV) + np.float32([2 * hue, saturation / 255, value])
    hsv[..., 0] %= 360
    expected = cv2.cvtColor(hsv.clip(0, np.float32([360, 1, 255])), cv2.COLOR_HSV2BGR)
    shift_hsv(canvas, hue, saturation, value)
    np.testing.assert_allclose(canvas, expected, atol=0.51)


def test_no_shift_leaves_every_colour_as_it_is():
    colours = np.arange(2**24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)[..., :3]
    shift_hsv(canvas := colours.copy(), 0, 0, 0)
    assert np.array_equal(canvas, colours)


@given(SEEDS, SIZES, st.floats(-4, 4), st.floats(0.1, 5))
def test_every_instruction_set_and_thread_count_paints_the_same_bytes(
    use_kernels, set_threads, seed, size, angle, scale
):
    image, painted = noise(seed, (60, 200)), set()
    for threads, kernels in enumerate([*CPU_BACKENDS.values()] * 2, 1):
        use_kernels("cpu", kernels)
        set_threads(threads)
        add_warped(canvas := noise(seed, size), image, turned(angle, scale, (0, 0), image, canvas), 114, 0.5)
        shift_hsv(canvas, 5 * angle, -20, 9)
        painted.add(canvas.tobytes())
    assert len(painted) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"canvas": np.zeros((4, 8, 3), np.uint8)[:, ::2]}, "canvas must be contiguous"),
        ({"canvas": np.zeros((4, 4, 3))}, "canvas is float64"),
        ({"image": np.zeros((4, 4), np.uint8)}, r"image is uint8 of shape \[4, 4\]"),
        ({"image": np.broadcast_to(np.uint8(0), (30_000, 30_000, 3))}, "too large to paint"),
        ({"weight": 1.5}, "weight is 1.5"),
    ],
)
def test_what_a_kernel_cannot_take_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        add_warped(**{"canvas": noise(0, (4, 4)), "image": noise(0, (4, 4)), "matrix": np.eye(3), "fill": 0} | change)
