"""Splits that show in where the files lie."""

import os
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from fastdet.data.account import Account
from fastdet.data.inventory import Inventory
from fastdet.data.pairing import folder_of
from fastdet.data.splits import UNSPLIT, Place, is_class, plain_split, split_word, splits_of


def splits_by_folders(
    inventory: Inventory, label_files: Mapping[str, str], class_names: Collection[str], account: Account
) -> dict[str, list[str]]:
    """Share out the images, each given with its label file or "". The images' folders decide, or else the labels'."""
    for paths in label_files.keys(), [file or image for image, file in label_files.items()]:
        folders = list(map(folder_of, paths))
        places = {folder: _place(inventory, folder) for folder in set(folders)}
        split_of = splits_of(places.values(), class_names)
        if set(split_of.values()) != {UNSPLIT}:
            break
    splits: dict[str, list[str]] = {}
    for image, folder in zip(label_files, folders, strict=True):
        splits.setdefault(split_of[places[folder]], []).append(image)
    for name, images in splits.items() if inventory.has_linked_folders else ():
        splits[name] = inventory.distinct(images)
        account.leave_out("images", "read already, by a link", sorted(set(images) - set(splits[name])))
    return splits


def names_of_files(inventory: Inventory, files: list[str], class_names: Collection[str]) -> dict[str, str]:
    """Name the split of each file that holds one. Several for one split are told apart as "val: PATH"."""
    places = {file: _place(inventory, os.path.splitext(file)[0]) for file in files}
    if inventory.given:
        places = {file: Path(file).with_suffix("").parts[-2:] for file in files}
    split_of, names = splits_of(places.values(), class_names), {}
    stems = Counter(place[-1] for place in places.values())
    for file, place in places.items():
        stem = place[-1].removeprefix("instances_")
        if (name := split_of[place]) in (UNSPLIT, place[-1]):
            own = stem if stems[place[-1]] == 1 else _distinguishing(place, list(places.values()))
            word = split_word(stem) if plain_split(stem) or not is_class(stem, class_names) else None
            name = word or (own if len(files) > 1 else UNSPLIT)
        names[file] = name
    sharers = Counter(names.values())
    return {file: name if sharers[name] == 1 else f"{name}: {inventory.relative(file)}" for file, name in names.items()}


def _distinguishing(place: Place, places: list[Place]) -> str:
    return "/".join(name for name in place if not all(name in other for other in places)) or place[-1]


def _place(inventory: Inventory, path: str) -> Place:
    return tuple(name for name in inventory.relative(path or "/").split("/") if name not in (".", ".."))
