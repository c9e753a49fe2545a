"""What describes a YOLO data set: a YAML file, Darknet's .data, or a list of class names."""

import dataclasses
import itertools
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from fastdet.data.account import Account
from fastdet.data.formats.relocation import Relocator
from fastdet.data.inventory import Inventory
from fastdet.data.layout import head_of, read_lines
from fastdet.data.splits import SPLIT_WORDS, standard_split
from fastdet.data.yaml_text import read_yaml

MOST_CLASSES = 100_000

_CLASS_LIST = re.compile(r"(?i)(\.names|\.labels|/classes\.txt|/labels\.txt)$")
_SETTINGS = {"path", "names", "nc", "kpt_shape", "kpt_names", "flip_idx", "download", "task", "classes", "backup"}


@dataclasses.dataclass
class Description:
    file: str | None = None
    names: dict[int, str] = dataclasses.field(default_factory=dict)  # by the number in the rows
    first_gap: int | None = None  # the number of the first class after a blank line
    path: str = ""  # what the splits' entries are relative to
    splits: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # folders, images, or lists of images
    keypoint_numbers: int | None = None  # in a row


def is_description(file: str) -> bool:
    return file.lower().endswith((".yaml", ".yml", ".data")) or bool(_CLASS_LIST.search(file))


def find_description(inventory: Inventory, account: Account) -> Description:
    """The highest up counts; and there, a YAML file before a .data, and that before a class list."""
    if inventory.given:
        return _read(inventory.given, account) or Description()
    yamls = [*inventory.label_files(".yaml"), *inventory.label_files(".yml")]
    described = _with_key(yamls, b"names|nc") or [own for own in _with_key(yamls, b"train") if _read(own, Account())]
    lists = [
        file
        for suffix in (".names", ".labels", ".txt")
        for file in inventory.labels[suffix]
        if _CLASS_LIST.search(file)
    ]
    ranks = defaultdict[tuple[int, int], list[Description]](list)
    kinds = enumerate([described, inventory.label_files(".data"), sorted(lists)])
    for rank, file in sorted(
        ((own.count("/"), kind), own) for kind, files in kinds for own in inventory.distinct(files)
    ):
        # A fault in one that does not count is no reason to stop.
        if found := _read(file, Account() if ranks and min(ranks) < rank else account):
            ranks[rank].append(found)
    if not ranks:
        return Description()
    chosen = _agreed(ranks.pop(min(ranks)), account)
    for other in itertools.chain.from_iterable(ranks.values()):
        if not (chosen.names or other.splits):
            chosen.names, chosen.first_gap = other.names, other.first_gap
            account.settled.add(str(other.file))
        if not _number_alike(chosen, other):
            account.warn(str(other.file), None, "it numbers the classes otherwise than {}, which counts", chosen.file)
        if other.file not in account.settled or other.splits:
            account.leave_out("descriptions", "another one counts", [str(other.file)], is_problem=bool(other.splits))
    return chosen


def _with_key(files: list[str], key: bytes) -> list[str]:
    """By their text, so that other programs' YAML need not be valid here."""
    return [file for file in files if re.search(rb"(?im)(?:^|\r)\W*(%b)\W*:" % key, head_of(file))]


def _agreed(equals: list[Description], account: Account) -> Description:
    """labelImg leaves a class list in every folder, as long as it was at that time."""
    chosen = max(equals, key=lambda own: len(own.names))
    for other in equals:
        if other.splits != chosen.splits:
            account.error(str(other.file), None, "it describes the data, and so does {}; give one as DATA", chosen.file)
        elif not _number_alike(chosen, other):
            message = "it numbers the classes otherwise than {}; give one as DATA"
            account.error(str(other.file), None, message, chosen.file)
    return chosen


def _number_alike(first: Description, second: Description) -> bool:
    return all(first.names[number] == second.names[number] for number in first.names.keys() & second.names)


def _read(file: str, account: Account) -> Description | None:
    try:
        if file.lower().endswith((".yaml", ".yml")):
            found = _from_yaml(file)
        else:
            found = _from_darknet(file, account) if file.lower().endswith(".data") else _from_class_list(file)
    except (OSError, ValueError) as error:
        account.unreadable(file, error)
        return None
    if found:
        account.settled.add(file)
    return found


def _from_class_list(file: str) -> Description | None:
    lines = [line.strip() for line in read_lines(file)]
    names = [line for line in lines if line]
    first_gap = lines.index("") if "" in lines[: len(names)] else None
    return Description(file, dict(enumerate(names)), first_gap)


def _from_darknet(file: str, account: Account) -> Description | None:
    """It has a line for each `key = path`."""
    if b"=" not in head_of(file)[:200]:  # other programs use that suffix too
        return None
    pairs = (line.partition("=") for line in read_lines(file))
    settings = {standard_split(key.strip()): path.strip() for key, _, path in pairs}
    description = Description(file, splits={split: [settings[split]] for split in SPLIT_WORDS if settings.get(split)})
    if settings.get("names"):
        if not (names_file := Relocator(os.path.dirname(file)).find(settings["names"])):
            raise ValueError(f"its names, {settings['names']}, are not there")
        listed = _read(names_file, account) or Description()
        description.names, description.first_gap = listed.names, listed.first_gap
    return description if description.names or description.splits else None


def _from_yaml(file: str) -> Description | None:
    content = read_yaml(Path(file))
    settings = {standard_split(key): value for key, value in content.items()} if isinstance(content, dict) else {}
    settings |= {str(key).lower(): value for key, value in settings.items() if str(key).lower() in _SETTINGS}
    has_classes = "names" in settings or ("nc" in settings and settings.keys() & SPLIT_WORDS)
    train = settings.get("train")
    if not (has_classes or (train and isinstance(train, str) and Relocator(os.path.dirname(file)).find(train))):
        return None  # such as a model's
    entries = {key: value if isinstance(value, list) else [value] for key, value in settings.items() if value}
    splits = {
        key: value
        for key, value in entries.items()
        if key and key.lower() not in _SETTINGS and all(isinstance(entry, str) for entry in value)
    }
    return Description(
        file, _names(settings), None, str(settings.get("path") or ""), splits, _keypoint_numbers(settings)
    )


def _names(settings: dict[str, Any]) -> dict[int, str]:
    names, count = settings.get("names"), str(settings.get("nc"))
    if not names and "nc" not in settings:
        return {}
    if not names and count.isdecimal() and int(count) <= MOST_CLASSES:
        names = list(map(str, range(int(count))))
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        str(key).isdecimal() and int(key) < MOST_CLASSES and isinstance(name, str | None) for key, name in names.items()
    ):
        raise ValueError(f"its names must list the classes, or number them, from 0 to under {MOST_CLASSES:,}")
    return {int(key): "null" if names[key] is None else names[key] for key in sorted(names, key=int)}


def _keypoint_numbers(settings: dict[str, Any]) -> int | None:
    if (shape := settings.get("kpt_shape")) is None:
        return None
    if not (isinstance(shape, list) and len(shape) == 2 and all(str(side).isdecimal() for side in shape)):
        raise ValueError("its kpt_shape must be [keypoints, 2] or [keypoints, 3]")
    return int(shape[0]) * int(shape[1])
