"""YOLO's format: a text file for each image, with a row for each box or polygon, in shares of the image's size."""

import itertools
import os
import re
from collections import defaultdict
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from fastdet.data.dataset import RELATIVE, Dataset
from fastdet.data.label_files import dataset_of
from fastdet.data.layout import SPLIT_WORDS, files_below, read_lines, split_of, standard_split, stem_key
from fastdet.data.problems import Problem
from fastdet.data.sources import IMAGE_SUFFIXES
from fastdet.data.yolo_rows import read_rows

_DESCRIPTION = re.compile(r"(?i)(\.data|\.names|\.labels|/classes\.txt|/labels\.txt)$")
_LAST_IMAGES = re.compile(r"(.*(?:^|/))images/")


def find_description(folder: Path) -> Path | None:
    """Give the YAML file, or the list of class names, that makes the folder one of YOLO's."""
    described = [
        path
        for path in map(Path, files_below(folder, {".yaml", ".yml"}, 1))
        if re.search(rb"(?i)(?:^|[\r\n])[^\w\r\n#]*names\W*:", path.read_bytes())
    ]
    if len(described) > 1:
        raise ValueError(f"{folder} has several descriptions, {', '.join(path.name for path in described)}; give one")
    if described:
        return described[0]
    files = (
        Path(file)
        for file in files_below(folder, {".data", ".names", ".labels", ".txt"}, 3)
        if _DESCRIPTION.search(file)
    )
    return min(files, key=lambda path: (len(path.parts), path.suffix != ".data"), default=None)


def is_description(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") or bool(_DESCRIPTION.search(f"/{path.name}"))


def read_yolo(folder: Path, description: Path | None, problems: list[Problem]) -> dict[str, Dataset]:
    settings = _settings(description)
    if not settings.keys() & SPLIT_WORDS:
        settings |= _darknet_lists(folder)
    splits = _listed_images(folder, description or folder, settings, problems)
    if not splits:
        splits = defaultdict(list)
        for place, own_paths in itertools.groupby(files_below(folder, IMAGE_SUFFIXES), os.path.dirname):
            splits[split_of(Path(place).relative_to(folder))].extend(own_paths)

    names, finder = settings.get("names"), _LabelFinder()
    files = {split: list(map(finder.find, paths)) for split, paths in splits.items()}
    labels = {
        split: read_rows(own, len(names) if names else 100_000, "kpt_shape" in settings, problems)
        for split, own in files.items()
    }
    _report_orphans(folder, finder, problems)
    if names is None:
        problems.append(Problem(folder, None, "no file names its classes, so they go by their numbers", is_error=False))
        highest = max((own.rows[:, 0].max(initial=-1) for own in labels.values()), default=-1)
        names = list(map(str, range(int(highest) + 1)))
    return {
        split: dataset_of(description or folder, names, paths, files[split], [RELATIVE] * len(paths), labels[split])
        for split, paths in splits.items()
    }


def _darknet_lists(folder: Path) -> dict[str, str]:
    """train.txt and the like, unless they are the labels of an image of that name."""
    images = set(map(stem_key, files_below(folder, IMAGE_SUFFIXES, 1)))
    lists = (Path(file) for file in files_below(folder, {".txt"}, 1) if stem_key(file) not in images)
    return {split: path.name for path in lists if (split := standard_split(path.stem)) in SPLIT_WORDS}


def _settings(description: Path | None) -> dict[str, Any]:
    if description is None:
        return {}
    if description.suffix.lower() == ".data":  # Darknet's, with a line for each `key = path`
        paths = {
            standard_split(key.strip()): path.strip()
            for key, _, path in (line.partition("=") for line in read_lines(description))
        }
        return (
            paths
            | {"names": None}
            | _settings(_relocated(paths["names"], [], description.parent) if paths.get("names") else None)
        )
    if description.suffix.lower() not in (".yaml", ".yml"):
        return {"names": [line.strip() for line in read_lines(description) if line.strip()]}
    try:
        content = yaml.load(description.read_bytes(), yaml.BaseLoader)  # all text, so that a class may be "no"
    except yaml.YAMLError as error:
        raise ValueError(f"{description} is not valid YAML: {error}") from error
    settings = (
        {standard_split(key).lower(): value for key, value in content.items()} if isinstance(content, dict) else {}
    )
    names = settings.get("names")
    if isinstance(names, dict) and names.keys() == set(map(str, range(len(names)))):
        names = [names[str(label)] for label in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{description}: names must list the classes, or number them from 0")
    return settings | {"names": names}


def _listed_images(
    folder: Path, description: Path, settings: dict[str, Any], problems: list[Problem]
) -> dict[str, list[str]]:
    bases, splits = [folder / str(settings.get("path", "")), folder], dict[str, list[str]]()
    for split in SPLIT_WORDS:
        entries = settings.get(split) or []
        for entry in map(str, entries if isinstance(entries, list) else [entries]):
            if (place := _relocated(entry, bases, folder)) is None:
                is_needed = split != "test" and entry not in ("null", "~")
                problems.append(Problem(description, None, f"its {split} images, {entry}, are not there", is_needed))
            elif place.is_dir():
                splits.setdefault(split, []).extend(files_below(place, IMAGE_SUFFIXES))
            else:
                lines = filter(None, map(str.strip, read_lines(place)))
                paths = (_relocated(line, [place.parent, *bases], folder) or place.parent / line for line in lines)
                splits.setdefault(split, []).extend(map(str, paths))
    return splits


def _relocated(written: str, bases: list[Path], home: Path) -> Path | None:
    """An export may name another machine's folders, so try ever shorter ends of the path below `home`."""
    path = PureWindowsPath(written)  # it takes either separator
    parts = [part for part in path.parts[bool(path.anchor) :] if part != ".."]
    ends = (home.joinpath(*parts[start:]) for start in range(len(parts) - (len(parts) > 1 and not path.suffix)))
    beside = itertools.islice(ends, written.startswith(".."))  # Roboflow writes ../train/images for ./train/images
    return next(filter(Path.exists, itertools.chain(beside, (base / path.as_posix() for base in bases), ends)), None)


class _LabelFinder:
    """Looks under labels/ in place of images/, then beside the image."""

    def __init__(self) -> None:
        self.folders: dict[str, dict[str, str]] = {}
        self.used: set[str] = set()

    def find(self, image: str) -> str:
        """Give "" for an image without a file."""
        folder, name = os.path.split(image)
        if folder not in self.folders:
            match = _LAST_IMAGES.match(f"{folder}/".lower())
            places = [
                folder,
                *(folder[: match.end(1)] + word + folder[match.end() - 1 :] for word in ("Labels", "labels") if match),
            ]
            files = (file for place in places if os.path.isdir(place) for file in files_below(Path(place), {".txt"}, 1))
            self.folders[folder] = {stem_key(os.path.basename(file)): file for file in files}
        if found := self.folders[folder].get(stem_key(name), ""):
            self.used.add(found)
        return found


def _report_orphans(folder: Path, finder: _LabelFinder, problems: list[Problem]) -> None:
    seen = (
        {file for own in finder.folders.values() for file in own.values()}
        if finder.used
        else files_below(folder, {".txt"})
    )
    others = re.compile(rf"(?i)readme.*|license.*|({'|'.join([*SPLIT_WORDS.values(), 'classes', 'labels'])})\.txt")
    orphans = sorted(file for file in set(seen) - finder.used if not others.fullmatch(os.path.basename(file)))
    message = "no split lists its image, or that is missing" if finder.used else "its image is missing"
    problems += (Problem(Path(file), None, message, is_error=not finder.used) for file in orphans)
    for place in (
        place for place, own in finder.folders.items() if finder.used and finder.used.isdisjoint(own.values())
    ):
        problems.append(
            Problem(Path(place), None, "none of its images has a label file, so all count as empty", is_error=False)
        )
    if not finder.used and not orphans:
        problems.append(Problem(folder, None, "it has no label files, in labels/ or beside the images"))
