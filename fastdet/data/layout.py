"""Finding one's way in a data set's folders."""

import os
import re
from collections.abc import Collection
from pathlib import Path

SPLIT_WORDS = {"train": "train|training", "val": "val|valid|validation", "test": "test|testing"}
UNSPLIT = "all"
RUNS = "runs"  # the commands' default folder
OUTPUT_MARK, RUN_MARK = ".fastdet-output", ".fastdet-run"  # a file in each folder that they fill


def is_output(folder: Path) -> bool:
    """What fastdet wrote is never to be read back as data."""
    return folder.name == RUNS or (folder / OUTPUT_MARK).exists() or (folder / RUN_MARK).exists()


def standard_split(name: str) -> str:
    return next((split for split, words in SPLIT_WORDS.items() if re.fullmatch(words, name, re.IGNORECASE)), name)


def is_named_for(split: str, path: Path) -> bool:
    words = SPLIT_WORDS.get(standard_split(split), re.escape(split))
    return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", str(path), re.IGNORECASE))


def split_of(path: Path) -> str:
    return next((split for split in SPLIT_WORDS if is_named_for(split, path)), UNSPLIT)


def files_below(folder: Path, suffixes: Collection[str], depth: int = 4) -> list[str]:
    """In order, without hidden files. As text, since making a Path takes longer than reading a label file."""
    found = []
    with os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.name.startswith((".", "__MACOSX")):
                continue
            if os.path.splitext(entry.name)[1].lower() in suffixes:
                found.append(entry.path)
            elif depth > 1 and entry.is_dir() and not is_output(Path(entry.path)):
                found += files_below(Path(entry.path), suffixes, depth - 1)
    return found


def stem_key(path: str) -> str:
    """What an image and its label file share, whatever their letter case."""
    return os.path.splitext(path)[0].casefold()


def read_lines(path: str | Path) -> list[str]:
    with open(path, encoding="utf-8-sig") as file:
        try:
            return file.read().split("\n")
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text; save it as that") from error
