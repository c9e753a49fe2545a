"""Images, folders, globs and videos, as one stream of frames."""

import functools
import glob
import itertools
import logging
import os
import unicodedata
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import cv2

from fastdet.data.images import Pixels, read_image
from fastdet.data.layout import OUTPUT_MARK, RUN_MARK
from fastdet.data.videos import decode_frames, open_video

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
    pixels: Pixels | None  # as `read_image` gives them; None if it is unreadable
    error: str | None = None
    number: int | None = None  # in a video, from 0
    fps: float = 0


def list_files(sources: Sources) -> list[File]:
    """A folder gives its images and videos, with those of its subfolders, but no hidden ones or earlier outputs."""
    listed, passed_over = [sources] if isinstance(sources, str | Path) else sources, list[Path]()
    paths = {
        os.path.abspath(path): path for source in listed for path in _expand(Path(source).expanduser(), passed_over)
    }
    if not paths:
        raise ValueError("no source is given")
    if passed_over:
        logging.getLogger("fastdet").warning("%s", _passed_over_text(passed_over))
    root = os.path.commonpath(list(map(os.path.dirname, paths)))
    return list(map(File, paths.values(), _output_names([Path(absolute).relative_to(root) for absolute in paths])))


def _output_names(paths: list[Path]) -> Iterator[str]:
    """Give names that differ on every file system. A suffix is kept only where it is needed."""
    stems = Counter(_name_key(path.with_suffix("")) for path in paths)
    folders = {_name_key(folder) for parent in {path.parent for path in paths} for folder in (parent, *parent.parents)}
    taken = set[str]()
    for path in paths:
        stem = path.with_suffix("")
        # A video's labels fill a folder of its name, and its extracted frames often lie in just such a folder.
        meets_folder = path.suffix.lower() in VIDEO_SUFFIXES and _name_key(stem) in folders
        wanted = str(path if stems[_name_key(stem)] > 1 or meets_folder else stem)
        names = itertools.chain([wanted], (f"{wanted}~{number}" for number in itertools.count(2)))
        taken.add(_name_key(name := next(name for name in names if _name_key(name) not in taken)))
        yield name


def _name_key(name: str | Path) -> str:
    return unicodedata.normalize("NFC", str(name)).casefold()


def _expand(source: Path, passed_over: list[Path]) -> list[Path]:
    if source.is_file():
        return [source]
    matches = [source] if source.is_dir() else map(Path, sorted(glob.glob(str(source), recursive=True)))
    seen: set[Path] = set()
    paths = (path for match in matches for path in (_walk(match, seen, passed_over) if match.is_dir() else [match]))
    if found := list(filter(_is_media, paths)):
        return found
    problem = f"{source} holds no images or videos" if source.is_dir() else f"no image or video matches {source}"
    raise FileNotFoundError(f"{problem}; {_passed_over_text(passed_over)}" if passed_over else problem)


def _walk(folder: Path, seen: set[Path], passed_over: list[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in seen:  # through a link
        return
    seen.add(real)
    for path in sorted(folder.iterdir()):
        is_hidden = path.name.startswith(".")
        if path.is_dir():
            if is_hidden or (path / OUTPUT_MARK).exists() or (path / RUN_MARK).exists():
                passed_over.append(path)
            else:
                yield from _walk(path, seen, passed_over)
        elif not is_hidden:
            yield path
        elif _is_media(path) and not path.name.startswith("._"):  # macOS's side files hold no picture
            passed_over.append(path)


def _is_media(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES or path.suffix.lower() in VIDEO_SUFFIXES


def _passed_over_text(paths: list[Path]) -> str:
    names = list(dict.fromkeys(map(str, paths)))
    listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    return f"passed over what is hidden or was written by fastdet: {listed}; to read one, give it as a source"


def frame_count(file: File) -> int:
    """For a progress bar: a video's header may be wrong."""
    return max(int(open_video(file.path).get(cv2.CAP_PROP_FRAME_COUNT)), 1) if file.is_video else 1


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
    video, number = open_video(file.path), None
    fps = video.get(cv2.CAP_PROP_FPS)
    try:
        for number, pixels in decode_frames(video, file.path):
            yield Frame(file, pixels, None, number, fps)
    except (OSError, ValueError) as error:
        yield Frame(file, None, str(error), None if number is None else number + 1)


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
