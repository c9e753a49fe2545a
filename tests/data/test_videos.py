import struct

import cv2
import numpy as np
import pytest

from fastdet.data.sources import frame_readers, list_files

FRAMES = 30


def write_video(path, codec="mp4v"):
    video = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*codec), 10, (64, 32))
    for pixels in np.random.default_rng(0).integers(100, size=(FRAMES, 32, 64, 3), dtype=np.uint8):
        pixels[:16, :16] = 255
        video.write(pixels)
    video.release()
    return bytearray(path.read_bytes())


def read(path):
    frames = [reader() for reader in frame_readers(list_files(path))]
    return [frame for frame in frames if not frame.error], [frame.error for frame in frames if frame.error]


def declared_frames(path):
    return cv2.VideoCapture(str(path)).get(cv2.CAP_PROP_FRAME_COUNT)


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".avi", ".mkv", ".ts"])
def test_a_whole_video_has_no_error(tmp_path, suffix):
    write_video(path := tmp_path / f"a{suffix}")
    frames, errors = read(path)
    assert ([frame.number for frame in frames], errors) == (list(range(FRAMES)), [])


def test_a_trimmed_video_has_no_error(tmp_path):
    """A cut without re-encoding keeps the frames, and hides them by an edit list."""
    data = write_video(path := tmp_path / "a.mp4")
    struct.pack_into(">I", data, data.rindex(b"elst") + 12, 1000)  # milliseconds
    path.write_bytes(data)
    frames, errors = read(path)
    assert (declared_frames(path), len(frames), errors) == (FRAMES, 10, [])


def test_a_video_with_fewer_frames_than_its_duration_implies_has_no_error(tmp_path):
    """As at a variable rate, or with longer sound."""
    data = write_video(path := tmp_path / "a.mkv")
    struct.pack_into(">d", data, data.index(b"\x44\x89\x88") + 3, 9000)  # milliseconds
    path.write_bytes(data)
    frames, errors = read(path)
    assert (declared_frames(path), len(frames), errors) == (3 * FRAMES, FRAMES, [])


@pytest.mark.parametrize(("suffix", "message"), [(".avi", "breaks off"), (".mkv", "breaks off"), (".mp4", "damaged")])
def test_a_truncated_video_is_reported(tmp_path, suffix, message):
    data = write_video(path := tmp_path / f"a{suffix}")
    path.write_bytes(data[: len(data) * 2 // 3])
    frames, (error,) = read(path)
    assert message in error
    assert bool(frames) == (message == "breaks off")


def test_the_frames_after_a_damaged_one_are_read(tmp_path):
    data = write_video(path := tmp_path / "a.avi", "MJPG")
    start = data.index(b"\xff\xd8\xff", len(data) // 2)
    end = data.index(b"\xff\xd9", start)
    data[start:end] = bytes(end - start)
    path.write_bytes(data)
    frames, (error,) = read(path)
    assert (len(frames), frames[-1].number) == (FRAMES - 1, FRAMES - 1)
    assert "1 of its 30 frames cannot be decoded" in error


def test_a_phone_video_is_upright_whatever_the_default(tmp_path, monkeypatch):
    data, capture = write_video(path := tmp_path / "a.mp4"), cv2.VideoCapture
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, 0, 1 << 16, 0, -1 << 16, 0)  # a quarter turn, clockwise
    path.write_bytes(data)

    def as_in_opencv_4_11(*arguments):
        (video := capture(*arguments)).set(cv2.CAP_PROP_ORIENTATION_AUTO, 0)
        return video

    monkeypatch.setattr(cv2, "VideoCapture", as_in_opencv_4_11)
    pixels = read(path)[0][0].pixels
    assert pixels.shape == (64, 32, 3)
    assert pixels[:14, -14:].min() > 200
