"""What COCO and CVAT share: one file labels many images, and names them."""

import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import numpy as np

from fastdet.data.account import Account
from fastdet.data.dataset import Dataset
from fastdet.data.formats.claim import SAMPLE, Claim, Evidence, Reading, by_folder
from fastdet.data.formats.lists import splits_by_lists
from fastdet.data.formats.places import splits_by_folders
from fastdet.data.pairing import folder_of
from fastdet.data.splits import UNSPLIT


def set_wide_files(evidence: Evidence, suffix: str) -> list[str]:
    """Give the files that may label many images. Among many, one with an image's name is that image's own."""
    groups = by_folder(evidence.inventory.distinct(evidence.inventory.label_files(suffix))).values()
    return [file for own in groups for file in own if len(own) <= SAMPLE or not evidence.index.has_namesake(file)]


def claim_of(evidence: Evidence, splits: dict[str, Dataset], files: list[str], account: Account) -> Claim:
    account.settled.update(str(dataset.source) for dataset in splits.values())
    images = {path for dataset in splits.values() for path in dataset.paths if path}
    return Claim(len(images), files, lambda: Reading(_divided(evidence, splits, account), account))


def _divided(evidence: Evidence, splits: dict[str, Dataset], account: Account) -> dict[str, Dataset]:
    """Where one file labels everything, lists or the images' folders may show the splits."""
    if evidence.inventory.given or splits.keys() != {UNSPLIT}:
        return splits
    whole = splits[UNSPLIT]
    places = {path: place for place, path in enumerate(whole.paths) if path}
    if len(places) < len(whole.paths):
        return splits
    parts = splits_by_lists(evidence, dict(zip(places, places, strict=True)), whole.class_names, account)
    if parts is None:
        parts = splits_by_folders(evidence.inventory, dict.fromkeys(places, ""), whole.class_names, account)
        if len(parts) < 2:
            return splits
    return {name: whole.subset(np.unique([places[path] for path in paths])) for name, paths in parts.items()}


def find_images(
    evidence: Evidence, file: str, names: list[str], account: Account, subset: str = ""
) -> list[str | None]:
    """Look where the tools put them, and then anywhere. Their folder may be named for their subset, or for the file."""
    split = subset or Path(file).stem.removeprefix("instances_")
    written, folders = [name.replace("\\", "/") for name in names], _usual_folders(Path(file), split)
    found = [next(filter(evidence.inventory.is_file, _places(name, folders)), None) for name in written]
    near = os.path.join(os.path.dirname(file), split)
    searched = {place: evidence.index.named(written[place], near) for place, path in enumerate(found) if path is None}
    # An export may name another machine's folders. The name alone then finds an image, unless others share it.
    wanted = {(path, written[place]) for place, paths in searched.items() for path in paths[:1]}
    wanted.update((path, name) for path, name in zip(found, written, strict=True) if path and searched)
    sharers = Counter(path for path, _ in wanted)
    for place, paths in searched.items():
        if len(paths) > 1:
            account.error(file, None, "its image {} could be {} or {}", names[place], *paths[:2])
        if paths and sharers[paths[0]] == 1:
            found[place] = paths[0]
    for place in _stand_ins(evidence, found, written, searched):
        found[place] = None
    for path, count in Counter(found).items():
        if path and count > 1:
            account.warn(file, None, "it lists {} {} times, and each counts as an image of its own", path, count)
    return found


def _stand_ins(evidence: Evidence, found: list[str | None], written: list[str], searched: Collection[int]) -> list[int]:
    """Where an image is missing, its name alone may lead to its mask, or to another split's image of that number."""
    if not searched:
        return []
    # The folder from which each name is written.
    bases = {
        place: folder_of(path).removesuffix(f"/{os.path.dirname(written[place])}")
        for place, path in enumerate(found)
        if path
    }
    return [
        place
        for home, _ in Counter(bases.values()).most_common(1)
        for place in searched
        if bases.get(place, home) != home and evidence.index.share_names(bases[place], home)
    ]


def _usual_folders(file: Path, split: str) -> list[str]:
    """Those named for the split come first: other splits may reuse its file names."""
    bases = [file.parent.parent, file.parent] if file.parent.name.lower() == "annotations" else [file.parent]
    folders = (base / folder for folder in (split, f"images/{split}", "", "images") for base in bases)
    return list(dict.fromkeys(str(folder) for folder in folders if os.path.isdir(folder)))


def _places(name: str, folders: list[str]) -> list[str]:
    places = [name] if name.startswith("/") else [f"{folder}/{name}" for folder in folders]
    return [os.path.normpath(place) for place in places] if "./" in name or "//" in name else places
