"""A data set in any format, recognised as it comes from the labelling tool."""

import logging
from pathlib import Path

import numpy as np

from fastdet.data import coco
from fastdet.data.dataset import Dataset
from fastdet.data.layout import UNSPLIT, files_below, split_of, standard_split
from fastdet.data.memory import collector_paused
from fastdet.data.problems import Problem, refuse_errors
from fastdet.data.voc import read_voc
from fastdet.data.yolo import find_description, is_description, read_yolo

MOST_HELD_OUT = 5000


@collector_paused()
def read_all(data: str | Path, problems: list[Problem], *, to_train: bool = False) -> dict[str, Dataset]:
    """Give every split, with its usable boxes and crowd regions, and add what is wrong to `problems`.

    `to_train` leaves out a test split, unless there is no other.
    """
    data = Path(data).expanduser()
    splits = _read_other_than_coco(data, problems)
    if splits is None:
        splits = coco.read_all(data, problems, only=("train", "val") if to_train else ())
    if to_train and len(splits) > 1:
        splits.pop("test", None)
    return {name: dataset.cleaned(problems) for name, dataset in splits.items()}


def read_split(data: str | Path, split: str | None = None) -> Dataset:
    """Give one split in pixels: by default the validation split, or the only one. COCO's boxes stay as they are."""
    return _read_split(Path(data).expanduser(), split)[0]


def read_for_scoring(data: str | Path, split: str | None) -> Dataset:
    """The same, but where there is no validation split, "val" is the one that training holds out."""
    data, log = Path(data).expanduser(), logging.getLogger("fastdet")
    try:
        dataset, name = _read_split(data, split)
    except (ValueError, FileNotFoundError):
        if standard_split(split or "val") != "val" or (data.is_file() and split_of(Path(data.name)) == "val"):
            raise
        splits = read_all(data, [])
        if "val" in splits or not (splits.keys() == {"train"} or (split and splits.keys() & {"train", UNSPLIT})):
            raise
        dataset = read_for_training(data)[1]
        log.warning(
            "the data has no validation split, so the %d images that training holds out are scored",
            len(dataset.image_ids),
        )
        return dataset
    if name == UNSPLIT and not split:
        log.warning(
            "the data has no validation split, so all of it is scored; --split val scores what training holds out"
        )
    return dataset


@collector_paused()
def _read_split(data: Path, split: str | None) -> tuple[Dataset, str]:
    """Also give its name."""
    problems: list[Problem] = []
    if (splits := _read_other_than_coco(data, problems)) is None:
        if split and data.is_file():
            raise ValueError(f"{data} is one split already; give its folder to choose another")
        found = coco.read_coco(data, split)
        return found, split_of(found.source.relative_to(data if data.is_dir() else data.parent))
    name = standard_split(split) if split else "val" if "val" in splits else UNSPLIT
    dataset = splits[name].cleaned(problems) if name in splits else None
    refuse_errors(problems)
    if dataset is None:
        raise ValueError(f"{data} has no split {split or 'val'!r}; give --split, one of {', '.join(splits)}")
    return dataset.in_pixels(), name


def read_for_training(data: str | Path) -> tuple[Dataset, Dataset, bool]:
    """Give the training and validation splits, and whether the second was cut from the first."""
    data, problems = Path(data).expanduser(), list[Problem]()
    splits = read_all(data, problems, to_train=True)
    refuse_errors(problems)
    others = [name for name in splits if name != "val"] or list(splits)
    if "train" not in splits and len(others) != 1:
        raise ValueError(f"{data} has no training split, only {', '.join(splits) or 'no images'}")
    train = splits.pop("train" if "train" in splits else others[0])
    if not (~train.objects.is_crowd).any():
        raise ValueError(f"the training split of {data} has no objects")
    log = logging.getLogger("fastdet")
    for name in splits.keys() - {"val"}:
        log.warning(
            "%d images of %s are in neither the training nor the validation split, and go unused",
            len(splits[name].image_ids),
            data,
        )
    if "val" in splits and splits["val"].image_ids:
        if splits["val"].objects.is_crowd.all():
            raise ValueError(f"the validation split of {data} has no objects")
        return train, splits["val"].in_pixels(), False
    # The seed is fixed, so that runs with other seeds are scored on the same images.
    order = np.random.default_rng(0).permutation(count := len(train.image_ids))
    held_out = min(max(count // 5, 1), MOST_HELD_OUT)
    return train.subset(order[held_out:] if count > 1 else order), train.subset(order[:held_out]).in_pixels(), True


def _read_other_than_coco(data: Path, problems: list[Problem]) -> dict[str, Dataset] | None:
    if not data.exists():
        raise FileNotFoundError(f"there is no file or folder {data}")
    if data.is_file():
        if data.suffix.lower() == ".xml":
            return read_voc(
                data.parent.parent if data.parent.name.lower() == "annotations" else data.parent, [str(data)], problems
            )
        if is_description(data):
            return read_yolo(data.parent, data, problems)
        if data.suffix.lower() == ".txt":
            raise ValueError(f"{data} describes no data set; give its folder")
        return None
    json_files = [Path(file).name.lower() for file in files_below(data, {".json"}, 2)]
    if any(name.startswith("instances") or name.endswith(".coco.json") for name in json_files):
        return None
    description = find_description(data)
    if (description is None or description.suffix.lower() == ".txt") and (files := files_below(data, {".xml"})):
        return read_voc(data, files, problems)
    if description or (data / "labels").is_dir() or (not json_files and files_below(data, {".txt"})):
        return read_yolo(data, description, problems)
    if not json_files:
        raise ValueError(f"{data} has no labels: neither COCO's JSON, YOLO's text nor Pascal VOC's XML")
    return None
