"""Every image and every possible label file of a data set, from one walk.

Paths are absolute, and text: making a Path takes longer than reading a label file.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from fastdet.data.layout import STUFF_FOLDER, is_output
from fastdet.data.sources import IMAGE_SUFFIXES

LABEL_SUFFIXES = {".json", ".xml", ".txt", ".yaml", ".yml", ".names", ".labels", ".data", ".csv"}
MOST_ENTRIES = 20_000_000
MOST_WAYS_IN = 8  # to one folder, by links, whose number of paths can double with each level

_UNREAD_IMAGE_SUFFIXES = {
    ".heif",
    ".dcm",
    ".dng",
    ".cr2",
    ".nef",
    ".arw",
    ".exr",
    ".jxl",
    ".mpo",
    ".pfm",
    ".tga",
    ".svg",
}
_ULTRALYTICS_RUNS = re.compile(r"/runs/(detect|segment|pose|obb)$")


class Inventory:
    def __init__(self, data: Path) -> None:
        """A folder is walked at once. Beside a file, only what its format asks for is."""
        place = os.path.abspath(data)
        self.given = None if data.is_dir() else place
        self.root = os.path.dirname(place) if self.given else place
        if self.given and os.path.basename(self.root).lower() == "annotations":
            self.root = os.path.dirname(self.root)
        self.images: dict[str, list[str]] = {}  # by folder
        self.labels: dict[str, list[str]] = defaultdict(list)  # by suffix, in lower case
        self.other_suffixes: Counter[str] = Counter()
        self.passed_over: dict[tuple[str, str], list[str]] = defaultdict(list)  # by what they are, and why
        self.unreadable: dict[str, OSError] = {}
        self._real_folders: dict[str, str] = {}
        self._ways_in: dict[str, list[str]] = defaultdict(list)
        self._links: set[str] = set()
        self._all_images: set[str] = set()
        self._entries = 0
        if not self.given:
            self.add(self.root)

    def add(self, folder: str) -> str:
        """Walk a folder, unless that is done. Give the path by which it is listed."""
        if folder in self._real_folders:
            return folder
        if ways := self._ways_in.get(real := os.path.realpath(folder)):
            return ways[0]
        pending: list[tuple[str, tuple[str, ...]]] = [(folder, (real,))]
        while pending:
            pending += self._list(*pending.pop())
        return folder

    def label_files(self, suffix: str) -> list[str]:
        """In order. If DATA is a file, it alone is one."""
        if self.given:
            return [self.given] if self.given.lower().endswith(suffix) else []
        return in_order(self.labels[suffix])

    def images_below(self, folder: str) -> list[str]:
        """In order."""
        start = os.path.join(self.add(folder), "")
        return in_order(path for own, paths in self.images.items() if f"{own}/".startswith(start) for path in paths)

    def all_images(self) -> list[str]:
        return in_order(path for paths in self.images.values() for path in paths)

    def is_file(self, path: str) -> bool:
        """The walk has the answer for nearly every image, and asking the system again would take longer than it did."""
        folder, _, name = path.rpartition("/")
        is_listed_kind = name[name.rfind(".") :].lower() in IMAGE_SUFFIXES and not name.startswith(".")
        if folder not in self._real_folders or path in self._links or not is_listed_kind:
            return os.path.isfile(path)
        return path in self._all_images

    def real(self, path: str) -> str:
        """Give the file that a path leads to."""
        folder, _, name = path.rpartition("/")
        if path in self._links or folder not in self._real_folders:
            return os.path.realpath(path)
        return f"{self._real_folders[folder]}/{name}"

    def distinct(self, paths: Iterable[str]) -> list[str]:
        """Of paths that differ only by links between folders, keep the first."""
        first: dict[tuple[str, str], str] = {}
        for path in paths:
            folder, _, name = path.rpartition("/")
            first.setdefault((self._real_folders.get(folder, folder), name), path)
        return list(first.values())

    @property
    def has_linked_folders(self) -> bool:
        return len(self._ways_in) < len(self._real_folders)

    def relative(self, path: str) -> str:
        return os.path.relpath(path, self.root)

    def _list(self, folder: str, lineage: tuple[str, ...]) -> list[tuple[str, tuple[str, ...]]]:
        """Note a folder's files, and give its subfolders. `lineage` has the real paths from the top down to it."""
        if folder in self._real_folders:
            return []
        self._real_folders[folder] = lineage[-1]
        self._ways_in[lineage[-1]].append(folder)
        try:
            with os.scandir(folder) as listing:
                entries = list(listing)
        except OSError as error:
            self.unreadable[folder] = error
            return []
        self._entries += len(entries)
        if self._entries > MOST_ENTRIES:
            raise ValueError(f"{self.root} has more than {MOST_ENTRIES:,} files; give the data set's own folder")

        subfolders = []
        for entry in entries:
            if not (os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()):
                self._note_file(folder, entry)
                continue
            real = os.path.realpath(entry.path) if entry.is_symlink() else os.path.join(lineage[-1], entry.name)
            if reason := self._why_not_enter(entry, real, lineage):
                self.passed_over["folders", reason].append(entry.path)
            else:
                subfolders.append((entry.path, (*lineage, real)))
        return sorted(subfolders, reverse=True)

    def _note_file(self, folder: str, entry: os.DirEntry[str]) -> None:
        name = entry.name
        suffix = name[name.rfind(".") :].lower()
        if suffix not in IMAGE_SUFFIXES and suffix not in LABEL_SUFFIXES:
            if suffix in _UNREAD_IMAGE_SUFFIXES:
                self.passed_over["images", "of a kind that fastdet cannot read"].append(entry.path)
            else:
                self.other_suffixes[os.path.splitext(name)[1].lower()] += 1
            return
        if entry.is_symlink():
            self._links.add(entry.path)
        if name.startswith("."):
            self.passed_over["files", "hidden"].append(entry.path)
        elif not (entry.is_file() or (entry.is_symlink() and not os.path.exists(entry.path))):
            self.passed_over["files", "pipes or devices"].append(entry.path)  # reading one might never end
        elif suffix in IMAGE_SUFFIXES:
            self.images.setdefault(folder, []).append(entry.path)
            self._all_images.add(entry.path)
        else:
            self.labels[suffix].append(entry.path)

    def _why_not_enter(self, entry: os.DirEntry[str], real: str, lineage: tuple[str, ...]) -> str | None:
        if entry.name.startswith((".", "__MACOSX")):
            return "hidden"
        if entry.name == STUFF_FOLDER:
            return "stuff maps, which only htc reads"
        if entry.is_symlink() and any(f"{above}/".startswith(os.path.join(real, "")) for above in lineage):
            return "links back to a folder above"
        if len(self._ways_in.get(real, ())) >= MOST_WAYS_IN:
            return f"reached by {MOST_WAYS_IN} other links already"
        if is_output(Path(entry.path)):
            return "written by fastdet"
        return "written by Ultralytics" if _ULTRALYTICS_RUNS.search(entry.path) else None


def in_order(paths: Iterable[str]) -> list[str]:
    """By name, folder by folder. It numbers a run's images, so it must never change."""
    return sorted(paths, key=lambda path: path.replace("/", "\0"))
