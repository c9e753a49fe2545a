import struct
import unicodedata

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from fastdet.data.depth import to_8_bits
from fastdet.data.images import letterbox, may_be_deep, read_image, upright_size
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
        (np.dstack([RGB, GREY]), ".tif", RGB[..., ::-1]),
        (GREY.astype(np.uint16) * 257, ".png", np.dstack([GREY] * 3)),
        (GREY.astype(np.uint16) * 257, ".tif", np.dstack([GREY] * 3)),
        ((GREY * (4095 / 255)).astype(np.uint16), ".png", np.dstack([GREY] * 3)),
        ((GREY / 255).astype(np.float32), ".tif", np.dstack([GREY] * 3)),
    ],
)
def test_grey_rgba_and_16_bits_become_bgr(tmp_path, stored, suffix, expected):
    Image.fromarray(stored).save(path := tmp_path / f"größe 图{suffix}", lossless=True, exact=True)
    np.testing.assert_array_equal(to_8_bits(read_image(path), "bit_depth"), expected)
    assert may_be_deep(path) == (stored.dtype != np.uint8)


@pytest.mark.parametrize("options", [{"compression": "tiff_lzw"}, {"big_tiff": True}])
def test_a_fourth_band_marked_as_alpha_leaves_the_colours_alone(tmp_path, options):
    Image.new("RGBA", (16, 16), (200, 150, 100, 60)).save(tmp_path / "a.tif", **options)
    assert read_image(tmp_path / "a.tif")[0, 0].tolist() == [100, 150, 200]


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_four_deep_bands_give_their_first_three(tmp_path, dtype):
    cv2.imwrite(str(tmp_path / "a.tif"), stored := np.dstack([RGB, GREY]).astype(dtype) * 9)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), stored[..., :3])


def test_deep_bands_in_separate_planes_are_refused_rather_than_garbled(tmp_path):
    data = cv2.imencode(".tif", RGB.astype(np.uint16))[1].tobytes()
    interleaved, separate = (struct.pack("<HHIH", 284, 3, 1, kind) for kind in (1, 2))
    (tmp_path / "a.tif").write_bytes(data.replace(interleaved, separate))
    with pytest.raises(ValueError, match=r"a\.tif cannot be decoded: .*save it interleaved"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_orientation_turns_the_image_upright(tmp_path, suffix, orientation):
    stored = Image.new("RGB", (64, 32))
    stored.paste("white", (0, 0, 16, 16))
    stored.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(stored)
    stored.save(path := tmp_path / f"a{suffix}", exif=stored.getexif())
    assert upright_size(path) == upright.size
    for found, expected in (read_image(path), upright), (read_image(path, upright=False), stored):
        np.testing.assert_array_equal(found > 127, np.asarray(expected) > 127)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".avif"])
@pytest.mark.parametrize("share", [0, 0.05, 0.7])
def test_a_cut_file_is_named(tmp_path, suffix, share):
    Image.fromarray(cv2.resize(RGB, (200, 200))).save(path := tmp_path / f"cut{suffix}")
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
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


def test_outputs_differ_on_a_file_system_that_ignores_case(tmp_path):
    names = "aB.jpg", "Ab.jpg", "ab.jpg~2.png", "\u00e9.jpg", "e\u0301.jpg", "clip.mp4", "clip/000000.jpg"
    (tmp_path / "clip").mkdir()
    for name in names:
        (tmp_path / name).touch()
    outputs = [file.name + "/000000" * file.is_video for file in list_files(tmp_path)]
    assert len({unicodedata.normalize("NFD", name).lower() for name in outputs}) == len(names)


def test_only_hidden_and_marked_folders_are_passed_over_and_that_is_said_once(tmp_path, caplog):
    for name in "runs/a.jpg", "out/b.jpg", "out/.fastdet-output", "run/c.jpg", "run/.fastdet-run", ".cache/d.jpg":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [file.path for file in list_files(tmp_path)] == [tmp_path / "runs/a.jpg"]
    (message,) = caplog.messages
    assert all(str(tmp_path / name) in message for name in ("out", "run", ".cache"))
    assert [file.name for file in list_files(tmp_path / "out")] == ["b"]
