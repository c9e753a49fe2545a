import cv2
import numpy as np
import pytest
from PIL import Image

from fastdet.data.images import letterbox, read_image
from fastdet.data.sources import list_files

RGB = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
GREY = RGB[..., 0]


@pytest.mark.parametrize(
    ("stored", "suffix", "expected"),
    [
        (GREY, ".png", np.dstack([GREY] * 3)),
        (np.dstack([GREY, GREY]), ".png", np.dstack([GREY] * 3)),
        (np.dstack([RGB, GREY]), ".webp", RGB[..., ::-1]),
        (np.dstack([RGB, GREY]), ".png", RGB[..., ::-1]),
        (GREY.astype(np.uint16) * 257, ".png", np.dstack([GREY] * 3)),
        (GREY.astype(np.uint16) * 257, ".tif", np.dstack([GREY] * 3)),
        ((GREY * (4095 / 255)).astype(np.uint16), ".png", np.dstack([GREY] * 3)),
        ((GREY / 255).astype(np.float32), ".tif", np.dstack([GREY] * 3)),
    ],
)
def test_grey_rgba_and_16_bits_become_bgr(tmp_path, stored, suffix, expected):
    Image.fromarray(stored).save(path := tmp_path / f"größe 图{suffix}", lossless=True, exact=True)
    np.testing.assert_array_equal(read_image(path), expected)


def test_exif_turns_the_image_upright(tmp_path):
    stored, exif = np.zeros((32, 64, 3), np.uint8), Image.Exif()
    stored[:16, :16], exif[0x0112] = 255, 6
    Image.fromarray(stored).save(tmp_path / "a.jpg", exif=exif)
    np.testing.assert_allclose(read_image(tmp_path / "a.jpg"), np.rot90(stored, -1), atol=8)


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("share", [0, 0.05, 0.7])
def test_a_cut_file_is_named(tmp_path, suffix, share):
    data = cv2.imencode(suffix, cv2.resize(RGB, (200, 200)))[1].tobytes()
    (path := tmp_path / f"cut{suffix}").write_bytes(data[: int(len(data) * share)])
    with pytest.raises(ValueError, match=f"cut{suffix} is (empty|truncated)"):
        read_image(path)


@pytest.mark.parametrize(("shape", "filled"), [((10, 20), (16, 32)), ((640, 1), (64, 1))])
def test_letterbox_keeps_the_shape_in_the_top_left(shape, filled):
    canvas = np.ones((64, 32, 3), np.uint8)
    letterbox(np.zeros((*shape, 3), np.uint8), canvas, 114)
    expected = np.full_like(canvas, 114)
    expected[: filled[0], : filled[1]] = 0
    np.testing.assert_array_equal(canvas, expected)


def test_files_are_found_once_and_their_outputs_never_collide(tmp_path):
    folder = tmp_path / "set [1]"
    for name in "a.jpg", "a.PNG", "b.v2.jpeg", "sub/a.jpg", "notes.txt", "._a.jpg", ".cache/c.jpg":
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    assert [file.name for file in list_files([folder, folder / "a.jpg"])] == ["a.PNG", "a.jpg", "b.v2", "sub/a"]
    assert [file.name for file in list_files(f"{tmp_path}/*/**/a.jpg")] == ["a", "sub/a"]
    with pytest.raises(FileNotFoundError, match="no image or video matches"):
        list_files(tmp_path / "*.jpg")
