"""Finding one's way in a data set's folders."""

import codecs
import operator
import os
import re
from collections.abc import Collection
from pathlib import Path

SPLIT_WORDS = {"train": "train|training", "val": "val|valid|validation", "test": "test|testing"}
UNSPLIT = "all"
RUNS = "runs"  # the commands' default folder
OUTPUT_MARK, RUN_MARK = ".fastdet-output", ".fastdet-run"  # a file in each folder that they fill
STUFF_FOLDER = "stuffthingmaps"  # its PNG files are no images to learn from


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
    found, ends = [], tuple(suffixes)
    with os.scandir(folder) as entries:
        # A listing may be of 100,000 files, and most searches want none of them.
        wanted = [entry for entry in entries if entry.name.lower().endswith(ends) or (depth > 1 and entry.is_dir())]
    for entry in sorted(wanted, key=operator.attrgetter("name")):
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if entry.name.lower().endswith(ends):
            found.append(entry.path)
        elif entry.name != STUFF_FOLDER and not is_output(Path(entry.path)):
            found += files_below(Path(entry.path), suffixes, depth - 1)
    return found


def stem_key(path: str) -> str:
    """What an image and its label file share, whatever their letter case."""
    return os.path.splitext(path)[0].casefold()


def read_lines(path: str | Path) -> list[str]:
    """With any line ending. In binary, since setting up a text file takes longer than reading a label file."""
    with open(path, "rb", buffering=0) as file:
        data = file.read().removeprefix(codecs.BOM_UTF8)
    try:
        return data.decode().replace("\r\n", "\n").replace("\r", "\n").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as that") from error
