"""Text files that list a split's images: VOC's ImageSets, and train.txt and the like."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from fastdet.data.account import Account
from fastdet.data.formats.claim import Evidence, by_folder
from fastdet.data.inventory import in_order
from fastdet.data.layout import read_lines
from fastdet.data.pairing import folder_of, stem_key
from fastdet.data.splits import SPLIT_WORDS, UNSPLIT, plain_split, splits_of, standard_split

_IMAGE_SETS = re.compile("(?i)/imagesets/")
_WHOLE_SET = {"trainval", "all", "default"}  # lists that only repeat the others


class _List(NamedTuple):
    split: str
    file: str
    fills_in: bool = False  # it gives only what no other list has


def split_lists(files: list[str], class_names: Collection[str]) -> dict[str, str]:
    """Give the split of each of one folder's lists that is one.

    VOC also has lists for each class, such as cat_train.txt, and VoTT has only those.
    """
    stems = {file: Path(file).stem for file in files if Path(file).stem.lower() not in _WHOLE_SET}
    exact = set(map(standard_split, stems.values())) & SPLIT_WORDS.keys()
    named, splits = splits_of(((stem,) for stem in stems.values()), ()), {}
    for file, stem in stems.items():
        start, _, end = stem.rpartition("_")
        if standard_split(stem) in exact:
            splits[file] = standard_split(stem)
        elif start and (end == "trainval" or (end in SPLIT_WORDS and exact)):
            continue
        elif start in class_names and end in SPLIT_WORDS:
            splits[file] = end
        elif named[stem,] != UNSPLIT and stem not in class_names:
            splits[file] = stem if named[stem,] in exact else named[stem,]  # train_old.txt is no part of train.txt
    return splits


def splits_by_lists(
    evidence: Evidence, images: Mapping[str, str], class_names: Collection[str], account: Account
) -> dict[str, list[str]] | None:
    """Share out the files, each given with its image. None if no list names a split."""
    if not (lists := sorted(_lists(evidence, class_names, account), key=lambda own: own.fills_in)):
        return None
    by_stem: dict[str, list[str]] = {}
    for file, image in images.items():
        for stem in {stem_key(file), stem_key(image)}:
            by_stem.setdefault(stem, []).append(file)

    splits, listed = dict[str, list[str]](), set[str]()
    for own in lists:
        entries, is_needed = list(_entries(own.file, by_stem, account)), own.split in ("train", "val")
        if not any(files for _, _, files in entries) and not (is_needed and _is_in_image_sets(own.file)):
            continue  # some other text, by that name
        account.settled.add(own.file)
        known = set(listed if own.fills_in else splits.get(own.split, ()))
        for number, entry, files in entries:
            if not files:
                report = account.error if is_needed else account.warn
                report(own.file, number, "{:.80} has no usable label file or no image", entry)
            elif (file := _nearest(files, own.file, entry)) not in known:
                splits.setdefault(own.split, []).append(file)
                listed.add(file)
    if not listed:
        return None
    others = (file for file in evidence.inventory.labels[".txt"] if file not in account.settled)
    account.leave_out("lists", "of a class, another task or several splits", sorted(filter(_IMAGE_SETS.search, others)))
    unlisted = [file for file in images if file not in listed]
    account.leave_out("images", "in no split's list", (images[file] for file in unlisted), is_problem=True)
    return splits


def _lists(evidence: Evidence, class_names: Collection[str], account: Account) -> Iterator[_List]:
    """VOCdevkit has a set for each year. In each, trainval serves where train is missing."""
    inventory = evidence.inventory
    texts = inventory.distinct(in_order(file for file in inventory.labels[".txt"] if file not in account.settled))
    files = list(filter(_is_in_image_sets, texts))
    files = files or [file for file in texts if not _IMAGE_SETS.search(file) and not evidence.index.has_namesake(file)]
    for own in by_folder(files).values():
        splits = split_lists(own, class_names)
        yield from (_List(split, file) for file, split in splits.items())
        if "train" not in splits.values():
            yield from (_List("train", file, fills_in=True) for file in own if stem_key(file) == "trainval")


def _is_in_image_sets(file: str) -> bool:
    return folder_of(file).lower().endswith(("/main", "/imagesets"))


def _entries(file: str, by_stem: Mapping[str, list[str]], account: Account) -> Iterator[tuple[int, str, list[str]]]:
    """Give each line's number, its entry, and the label files of that name. A flag or a path may follow the entry."""
    try:
        lines = read_lines(file)
    except (OSError, ValueError) as error:
        account.unreadable(file, error, is_error=_is_in_image_sets(file))
        return
    for number, line in enumerate(lines, 1):
        if line := line.strip().replace("\\", "/"):
            for entry in line, line.rsplit(maxsplit=1)[0]:
                entry = entry.strip('"')
                if files := by_stem.get(stem_key(f"{entry}.")) or by_stem.get(stem_key(entry), []):
                    break
            yield number, entry, files


def _nearest(files: list[str], list_file: str, entry: str) -> str:
    """Of label files with one name, give that whose path begins most as the list's, and then ends most as the entry."""
    if len(files) == 1:
        return files[0]
    folders = os.path.dirname(entry).casefold().split("/")
    split = plain_split(Path(list_file).stem)

    def closeness(file: str) -> tuple[int, int, bool, bool]:
        names = os.path.dirname(file).casefold().split("/")
        in_split = split is not None and split in map(plain_split, names[-2:])
        is_exact = Path(file).stem in (os.path.basename(entry), Path(entry).stem)
        return len(os.path.commonpath([file, list_file])), len({*names} & {*folders}), in_split, is_exact

    return max(files, key=closeness)
