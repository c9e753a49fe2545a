"""YOLO's format: a text file for each image, with a row for each object, in shares of the image's size."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PureWindowsPath

import numpy as np

from fastdet.data.account import Account, counted
from fastdet.data.dataset import RELATIVE, Dataset, Objects, ids_of
from fastdet.data.formats.claim import Claim, Evidence, Reading, by_folder, sample_of
from fastdet.data.formats.lists import split_lists, splits_by_lists
from fastdet.data.formats.places import splits_by_folders
from fastdet.data.formats.relocation import Relocator
from fastdet.data.formats.yolo_description import Description, find_description, is_description
from fastdet.data.formats.yolo_rows import Rows, looks_like_rows, read_rows
from fastdet.data.inventory import Inventory, in_order
from fastdet.data.layout import head_of, read_lines
from fastdet.data.pairing import Pairs, folder_of, is_derived, stem_key
from fastdet.data.sources import IMAGE_SUFFIXES
from fastdet.data.splits import SPLIT_WORDS, plain_split, split_word, standard_split

_LAST_IMAGES = re.compile(r"(?i)(.*/)(?:jpeg)?images(/.*|)")
_BACKGROUNDS = re.compile(r"(?i)backgrounds?|bg|negatives?|neg|empty")
_SPLIT_LISTS = tuple(f"/{word}.txt" for words in SPLIT_WORDS.values() for word in words.split("|"))

Splits = dict[str, list[str]]  # their images


def survey(evidence: Evidence) -> Claim | None:
    inventory, account = evidence.inventory, Account()
    if inventory.given and not is_description(inventory.given):
        return None
    description = find_description(inventory, account)
    if not (description.file or account.problems or inventory.labels[".txt"]):
        return None
    listed = _described_splits(inventory, description, account)
    if not listed or any(images[0].startswith(f"{inventory.root}/") for images in listed.values() if images):
        inventory.add(inventory.root)
    lists = [file for file in _unsettled_texts(inventory, account) if _lists_images(evidence, file)]
    listed = listed or _splits_of_lists(inventory, description, lists, account)

    texts = by_folder(file for file in _unsettled_texts(inventory, account) if file not in lists)
    shares = {folder: _share_of_rows(own) for folder, own in texts.items()}
    pairs = evidence.index.pair(
        {file: "" for own in texts.values() for file in own},
        account,
        preferred={image for images in listed.values() for image in images},
        doubted={folder for folder, share in shares.items() if not share},
    )
    pairs = pairs._replace(orphans=list(filter(looks_like_rows, pairs.orphans)))
    explained = sum(len(own) * shares[folder] for folder, own in by_folder(pairs.label_files.values()).items())
    if not (explained or pairs.orphans or description.file or account.problems):
        return None
    files = [*pairs.label_files.values(), *pairs.orphans]
    return Claim(round(explained), files, lambda: _read(evidence, description, listed, pairs, account))


def _unsettled_texts(inventory: Inventory, account: Account) -> list[str]:
    return in_order(file for file in inventory.labels[".txt"] if file not in account.settled)


def _share_of_rows(files: list[str]) -> float:
    """Of one folder's text files, the share that hold rows. Empty ones may be backgrounds'."""
    verdicts = [verdict for verdict in map(looks_like_rows, sample_of(files)) if verdict is not None]
    return sum(verdicts) / len(verdicts) if verdicts else 1


def _read(evidence: Evidence, description: Description, listed: Splits, pairs: Pairs, account: Account) -> Reading:
    inventory, label_files = evidence.inventory, pairs.label_files
    source = description.file or inventory.root
    for file in pairs.orphans:
        (account.warn if label_files else account.error)(file, None, "its image is missing")
    account.leave_out("label files", "without an image", pairs.orphans)
    if not (label_files or pairs.orphans or account.problems):
        account.error(source, None, "it has no label files, in labels/ or beside the images")

    account.settled.update(label_files.values())
    splits = listed or _undescribed_splits(evidence, label_files, description.names.values(), account)
    images = list(dict.fromkeys(image for own in splits.values() for image in own))
    account.leave_out(
        "images", "in no split's list", sorted(label_files.keys() - images if listed else ()), is_problem=True
    )
    for folder, own in by_folder(images).items():
        if label_files and label_files.keys().isdisjoint(own) and not _BACKGROUNDS.fullmatch(os.path.basename(folder)):
            account.warn(folder, None, "none of its images has a label file, so all count as empty")

    files = [label_files.get(image, "") for image in images]
    rows, meaning = read_rows(files, description, evidence.rows, account)
    names = description.names or _numbers_as_names(rows, source, account)
    if description.first_gap is not None and (rows.classes >= description.first_gap).any():
        message = (
            "it has a blank line, which some tools count as a class and others skip; remove it, or name that class"
        )
        account.error(source, description.first_gap + 1, message)
    places, on_disk = {image: place for place, image in enumerate(images)}, set(filter(inventory.is_file, images))
    datasets = {
        split: _dataset(
            Path(source), names, own, on_disk, files, rows.of_files(np.array([places[x] for x in own], np.int64))
        )
        for split, own in splits.items()
    }
    if backgrounds := files.count(""):
        meaning += f"; {counted(backgrounds, 'images')} without a label file taken as empty"
    return Reading(datasets, account, meaning)


def _undescribed_splits(
    evidence: Evidence, label_files: dict[str, str], class_names: Collection[str], account: Account
) -> Splits:
    """By lists of bare names, such as VOC's, or else by folders."""
    images = _with_backgrounds(evidence.inventory, label_files)
    listed = splits_by_lists(evidence, dict(zip(images, images, strict=True)), class_names, account)
    return listed or splits_by_folders(
        evidence.inventory, {image: label_files.get(image, "") for image in images}, class_names, account
    )


def _numbers_as_names(rows: Rows, source: str, account: Account) -> dict[int, str]:
    account.warn(source, None, "no file names the classes, so they go by their numbers")
    return {number: str(number) for number in range(int(rows.classes.max(initial=-1)) + 1)}


def _dataset(
    source: Path, names: dict[int, str], images: list[str], on_disk: set[str], files: list[str], rows: Rows
) -> Dataset:
    origins, lines = rows.files, rows.lines
    return Dataset(
        source=source,
        class_ids=list(names),
        class_names=list(names.values()),
        image_ids=ids_of(images),
        file_names=images,
        paths=[image if image in on_disk else None for image in images],
        sizes=np.tile(RELATIVE, (len(images), 1)),
        objects=Objects.of_boxes(rows.images, np.searchsorted(list(names), rows.classes), rows.boxes),
        stored_masks=rows.masks,
        origin=lambda index: (Path(files[origins[index]]), int(lines[index]), "the box"),
    )


def _with_backgrounds(inventory: Inventory, label_files: dict[str, str]) -> list[str]:
    """An image without a label file is a background if it lies among labelled ones, or in a folder of backgrounds."""
    folders = set(map(folder_of, label_files))
    trees = {match[0].removesuffix(match[2]) for match in map(_LAST_IMAGES.fullmatch, folders) if match}
    unlabelled = inventory.images.keys() - folders
    stems = set(map(stem_key, label_files)) if unlabelled else set()
    for folder in unlabelled:
        name, match = os.path.basename(folder), _LAST_IMAGES.fullmatch(folder)
        is_in_tree = match is not None and match[0].removesuffix(match[2]) in trees
        are_copies = not split_word(name) and stems.issuperset(map(stem_key, inventory.images[folder]))
        if (is_in_tree and not (is_derived(name) or are_copies)) or _BACKGROUNDS.fullmatch(name):
            folders.add(folder)
    return in_order(image for folder in folders for image in inventory.images[folder])


def _described_splits(inventory: Inventory, description: Description, account: Account) -> Splits:
    """Any key that names images is a split."""
    if not description.file:
        return {}
    home, path = os.path.dirname(description.file), PureWindowsPath(description.path).as_posix()
    # Ultralytics takes a relative path from its folder datasets/, which lies beside or above the description.
    above = [os.path.dirname(home), f"{home}/datasets", f"{os.path.dirname(home)}/datasets"] if description.path else []
    bases = [os.path.join(home, path), home, *(os.path.join(base, path) for base in above)]
    relocator, splits = Relocator(home, bases), Splits()
    for split in sorted(description.splits, key=lambda split: split not in SPLIT_WORDS):
        images = []
        for entry in description.splits[split]:
            place = relocator.find(entry)
            if place and (split in SPLIT_WORDS or os.path.isdir(place) or place.lower().endswith(".txt")):
                images += _images_at(inventory, place, home, bases, account)
            elif split in SPLIT_WORDS:
                report = account.warn if split == "test" else account.error
                report(description.file, None, "its {} images, {}, are not there", split, entry)
        known = () if split in SPLIT_WORDS else {image for own in splits.values() for image in own}
        if split in SPLIT_WORDS or any(image not in known and os.path.isfile(image) for image in images):
            splits[split] = images
    return splits if any(splits.values()) else {}


def _lists_images(evidence: Evidence, file: str) -> bool:
    """A photo of a train has a label file called train.txt, so the content decides."""
    if not file.lower().endswith(_SPLIT_LISTS) and evidence.index.has_namesake(file):
        return False
    first = head_of(file).strip().splitlines()[:2]
    return any(
        os.path.splitext(line.strip(b'" '))[1].lower().decode(errors="replace") in IMAGE_SUFFIXES for line in first
    )


def _splits_of_lists(inventory: Inventory, description: Description, lists: list[str], account: Account) -> Splits:
    """Lists such as train2017.txt that only repeat what the folders' names say are not needed."""
    splits, named = Splits(), dict[str, str]()
    for own in by_folder(lists).values():
        named |= split_lists(own, description.names.values())
    folders_say = {plain_split(name) for folder in inventory.images for name in inventory.relative(folder).split("/")}
    is_exact = any(standard_split(Path(file).stem) in SPLIT_WORDS for file in named)
    if not is_exact and {"train", "val"} <= folders_say:
        account.leave_out("lists", "the folders' names give the splits", named)
        return {}
    for file, split in named.items():
        splits.setdefault(split, []).extend(_images_at(inventory, file, inventory.root, [], account))
    return splits


def _images_at(inventory: Inventory, place: str, home: str, bases: list[str], account: Account) -> list[str]:
    """Give the images of a folder, or of a list, or the one that it is; and walk where their labels may lie."""
    if os.path.isdir(place):
        images = inventory.images_below(place)
        _add_label_folders(inventory, [place, *by_folder(images)])
        return images
    if os.path.splitext(place)[1].lower() in IMAGE_SUFFIXES:
        found = [place]
    else:
        account.settled.add(place)
        try:
            lines = [
                line for line in (line.strip().strip('"') for line in read_lines(place)) if line and line[0] != "#"
            ]
        except (OSError, ValueError) as error:
            account.unreadable(place, error)
            return []
        if lines and not os.path.splitext(lines[0])[1]:  # a title
            del lines[0]
        relocator = Relocator(home, [os.path.dirname(place), *bases, f"{home}/images"])
        found = [relocator.find(line) or os.path.join(os.path.dirname(place), line) for line in lines]
    listed_as = {folder: inventory.add(folder) for folder in by_folder(found) if os.path.isdir(folder)}
    _add_label_folders(inventory, listed_as)
    return [listed_as.get(folder := folder_of(image), folder) + image[len(folder) :] for image in found]


def _add_label_folders(inventory: Inventory, folders: Iterable[str]) -> None:
    relocator = Relocator(inventory.root)
    for match in filter(None, map(_LAST_IMAGES.fullmatch, folders)):
        if labels := relocator.in_any_case(f"{match[1]}labels{match[2]}"):
            inventory.add(labels)
