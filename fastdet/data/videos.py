"""Decoding videos. A header's frame count proves nothing: a trim, a variable rate or longer sound all falsify it."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import cv2

from fastdet.data.images import Pixels

MAX_FAILED_READS = 1000  # in a row. OpenCV fails alike at a damaged frame and at the end, where it fails at once.
_MATROSKA, _MP4_BOXES = b"\x1a\x45\xdf\xa3", (b"ftyp", b"moov", b"moof", b"mdat", b"free", b"skip", b"wide", b"uuid")


def open_video(path: Path) -> cv2.VideoCapture:
    video = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
    video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # OpenCV 4.11 has it off
    return video


def decode_frames(video: cv2.VideoCapture, path: Path) -> Iterator[tuple[int, Pixels]]:
    """Give each frame that decodes, upright, with its number. If any was lost, raise ValueError after the last."""
    decoded, last = 0, -1
    for number in itertools.count():
        is_read, pixels = video.read()
        if is_read:
            decoded, last = decoded + 1, number
            yield number, pixels
        elif number - last > MAX_FAILED_READS:
            break
    if not decoded:
        raise ValueError(f"{path} is damaged, or not a video that OpenCV reads")
    if _is_cut_short(path):
        raise ValueError(f"{path} breaks off after {decoded} frames: the file is shorter than it declares")
    if decoded <= last:
        raise ValueError(f"{path} is damaged: {last + 1 - decoded} of its {last + 1} frames cannot be decoded")


def is_complete(path: Path, frames: int) -> bool:
    """For an MP4 file that OpenCV has just written. Its index comes last, and does count the frames."""
    return not _is_cut_short(path) and open_video(path).get(cv2.CAP_PROP_FRAME_COUNT) == frames


def _is_cut_short(path: Path) -> bool:
    """MP4, AVI and Matroska are runs of chunks that each state their length. Streams, such as MPEG's, state none."""
    with path.open("rb") as file:
        size, end = os.fstat(file.fileno()).st_size, 0
        while end < size and (length := _chunk_length(file, end)):
            end += length
    return end > size


def _chunk_length(file: BinaryIO, start: int) -> int:
    """With its header; 0 if it is of no known kind, or was left open by a live recording."""
    file.seek(start)
    header = file.read(16).ljust(16, b"\0")
    if header[4:8] in _MP4_BOXES:
        length = int.from_bytes(header[:4], "big")
        return int.from_bytes(header[8:], "big") if length == 1 else length
    if header.startswith(b"RIFF"):
        length = int.from_bytes(header[4:8], "little")
        return 0 if length == 2**32 - 1 else 8 + length
    if header.startswith((_MATROSKA, b"\x18\x53\x80\x67")):  # its header, and the segment that holds all else
        width = 9 - header[4].bit_length()  # the leading zeros count the length's further bytes
        unknown = 2 ** (7 * width) - 1
        length = int.from_bytes(header[4 : 4 + width], "big") & unknown
        return 0 if length == unknown else 4 + width + length
    return 0
