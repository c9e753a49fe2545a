"""Images, folders, globs and videos, as one stream of frames."""

import functools
import glob
import itertools
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import cv2

from fastdet.data.images import Pixels, read_image
from fastdet.data.layout import is_output

# HEIC is listed so that a phone's photos are named as unreadable, not passed over.
IMAGE_SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".tif",
    ".tiff",
    ".webp",
    ".gif",
    ".avif",
    ".jp2",
    ".heic",
    ".pgm",
    ".ppm",
}
VIDEO_SUFFIXES = {
    ".mp4",
    ".m4v",
    ".mov",
    ".avi",
    ".mkv",
    ".webm",
    ".wmv",
    ".mpg",
    ".mpeg",
    ".mts",
    ".m2ts",
    ".ts",
    ".flv",
    ".3gp",
}

Sources = str | Path | Sequence[str | Path]
T = TypeVar("T")


class File(NamedTuple):
    path: Path
    name: str  # for its outputs: relative, and unique among the files

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES


class Frame(NamedTuple):
    file: File
    pixels: Pixels | None  # None if it is unreadable
    error: str | None = None
    number: int | None = None  # in a video, from 0
    fps: float = 0


def list_files(sources: Sources) -> list[File]:
    """A folder gives its images and videos, with those of its subfolders, but no hidden ones or earlier outputs."""
    listed = [sources] if isinstance(sources, str | Path) else sources
    paths = list(
        {os.path.abspath(path): path for source in listed for path in _expand(Path(source).expanduser())}.items()
    )
    if not paths:
        raise ValueError("no source is given")
    root = os.path.commonpath([os.path.dirname(absolute) for absolute, _ in paths])
    relative = [Path(absolute).relative_to(root) for absolute, _ in paths]
    stems = Counter(str(name.with_suffix("")).casefold() for name in relative)
    files, used = [], Counter[str]()
    for (_, path), full in zip(paths, relative, strict=True):
        name = str(full if stems[str(full.with_suffix("")).casefold()] > 1 else full.with_suffix(""))
        used[name.casefold()] += 1
        files.append(File(path, name if used[name.casefold()] == 1 else f"{name}~{used[name.casefold()]}"))
    return files


def _expand(source: Path) -> list[Path]:
    if source.is_file():
        return [source]
    matches = [source] if source.is_dir() else map(Path, sorted(glob.glob(str(source), recursive=True)))
    seen: set[Path] = set()
    paths = (path for match in matches for path in (_walk(match, seen) if match.is_dir() else [match]))
    if found := [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES]:
        return found
    raise FileNotFoundError(
        f"{source} holds no images or videos" if source.is_dir() else f"no image or video matches {source}"
    )


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in seen:  # through a link
        return
    seen.add(real)
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
        if not path.is_dir():
            yield path
        elif not is_output(path):
            yield from _walk(path, seen)


def frame_count(file: File) -> int:
    """For a progress bar: a video's header may be wrong."""
    return (
        max(int(cv2.VideoCapture(str(file.path.absolute()), cv2.CAP_FFMPEG).get(cv2.CAP_PROP_FRAME_COUNT)), 1)
        if file.is_video
        else 1
    )


def frame_readers(files: Iterable[File]) -> Iterator[Callable[[], Frame]]:
    """Images are left for `prefetched` to decode side by side; a video can only be decoded in order."""
    for file in files:
        if file.is_video:
            yield from (frame._replace for frame in _video_frames(file))  # each returns a copy of itself
        else:
            yield functools.partial(_image_frame, file)


def _image_frame(file: File) -> Frame:
    try:
        return Frame(file, read_image(file.path))
    except (OSError, ValueError) as error:
        return Frame(file, None, str(error))


def _video_frames(file: File) -> Iterator[Frame]:
    video = cv2.VideoCapture(str(file.path.absolute()), cv2.CAP_FFMPEG)
    fps, declared = video.get(cv2.CAP_PROP_FPS), video.get(cv2.CAP_PROP_FRAME_COUNT)
    for number in itertools.count():
        is_read, pixels = video.read()
        if not is_read:
            break
        yield Frame(file, pixels, None, number, fps)
    if number == 0:
        yield Frame(file, None, f"{file.path} is damaged, or not a video that OpenCV reads")
    elif number < 0.9 * declared - 2:  # the header's count may be an estimate
        yield Frame(file, None, f"{file.path} breaks off after {number} of its {declared:.0f} frames", number)


def prefetched(readers: Iterable[Callable[[], T]], threads: int, ahead: int) -> Iterator[T]:
    """Give the readers' results in order, holding at most `ahead` more."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[T]] = deque()
        for reader in readers:
            pending.append(pool.submit(reader))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
