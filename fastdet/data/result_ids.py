"""Which images and classes the ids of a results file mean: other programs number them in their own ways."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import hotcoco.mask
import numpy as np
from numpy.typing import NDArray

from fastdet.data.dataset import Dataset, Id
from fastdet.data.formats.coco_records import Places

# COCO's 80 classes have ids up to 90.
COCO_IDS = [id_ for id_ in range(1, 91) if id_ not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
AS_WRITTEN = "the labels' own ids"


class ImageReading(NamedTuple):
    key: str  # of a detection
    images: Places
    description: str


def image_readings(content: list[Any], dataset: Dataset) -> list[ImageReading]:
    """Give the different readings that place every detection, the likeliest first; or else the one that places most."""
    among = f"images of {dataset.source}"
    by_id = ImageReading("image_id", Places(dataset.image_ids, "image_id", among), AS_WRITTEN)
    try:
        pairs = {(item.get("image_id"), item.get("file_name")) for item in content}
    except (AttributeError, TypeError):
        return [by_id]  # whose reader names the faulty detection
    written = {"image_id": [id_ for id_, _ in pairs], "file_name": [name for _, name in pairs]}
    by_file = _images_by_file(dataset.file_names)

    def by_name(key: str) -> ImageReading:
        images = Places([], key, f"{among}, or several have that name")
        for value in written[key]:
            spelling = _file_name(value) if isinstance(value, str) and value not in by_file else value
            if spelling in by_file:
                images[value] = by_file[spelling]
        return ImageReading(key, images, f"the file that their {key} names")

    def placed(reading: ImageReading) -> tuple[int | None, ...]:
        return tuple(map(reading.images.get, written[reading.key]))

    readings = [by_name("file_name"), by_id, by_name("image_id")]
    complete = {placed(reading): reading for reading in readings if None not in placed(reading)}
    if placed(by_id) in complete:
        complete[placed(by_id)] = by_id  # then there is nothing to say
    return list(complete.values()) or [min(by_id, *readings, key=lambda reading: placed(reading).count(None))]


def _images_by_file(file_names: Sequence[str]) -> dict[Id, int]:
    """By path, name, stem and the stem's number, where only one image has it."""
    spellings: list[tuple[Id, int]] = []
    for image, path in enumerate(file_names):
        name = _file_name(path)
        stem = name.rpartition(".")[0] or name
        own: set[Id] = {path, name, stem}
        if stem.isdecimal():
            own |= {int(stem), str(int(stem))}
        spellings += [(spelling, image) for spelling in own]
    counts = Counter(spelling for spelling, _ in spellings)
    return {spelling: image for spelling, image in spellings if counts[spelling] == 1}


def _file_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


class Matches(NamedTuple):
    """Each object that is found, with the highest-scoring detection of any class at an IoU of 0.5 or more."""

    labels: NDArray[np.int64]  # [F], of the objects
    detections: NDArray[np.int64]  # [F]


def match(
    dataset: Dataset, images: NDArray[np.int64], boxes: NDArray[np.float64], scores: NDArray[np.float64]
) -> Matches:
    objects, count = dataset.objects, len(dataset.image_ids)
    best = np.full(len(objects.label), -1)
    truths = _by_image(np.flatnonzero(~objects.is_crowd), objects.image, count)
    for own, found in zip(truths, _by_image(np.arange(len(images)), images, count), strict=True):
        if len(own) and len(found):
            overlaps = np.asarray(hotcoco.mask.iou(boxes[found], objects.boxes[own], [0] * len(own))) >= 0.5
            highest = np.where(overlaps, scores[found, None], -np.inf).argmax(0)
            best[own] = np.where(overlaps.any(0), found[highest], -1)
    return Matches(objects.label[best >= 0], best[best >= 0])


def _by_image(indices: NDArray[np.int64], images: NDArray[np.int64], count: int) -> list[NDArray[np.int64]]:
    ends = np.bincount(images[indices], minlength=count).cumsum()
    return np.split(indices[np.argsort(images[indices], kind="stable")], ends)[:count]


def choose_labels(
    path: Path, dataset: Dataset, ids: Sequence[Id], categories: NDArray[np.int64], matches: Matches
) -> NDArray[np.int64]:
    """Give the label of each category id in the file, or -1. `categories` has each detection's place among them."""
    numberings = _numberings(dataset, ids)
    as_written, found_as = numberings.pop(AS_WRITTEN), categories[matches.detections]
    log = logging.getLogger("fastdet")

    def agreeing(labels: NDArray[np.int64]) -> int:
        return int(np.sum(labels[found_as] == matches.labels))

    def is_better(labels: NDArray[np.int64]) -> bool:
        """Judged only where they differ: 1 to 80 and COCO's ids share their commonest classes."""
        differs = labels[found_as] != as_written[found_as]
        gained, lost = (np.sum(differs & (own[found_as] == matches.labels)) for own in (labels, as_written))
        # One object alone may be the detector's mistake.
        least = 1 if np.sum(labels < 0) < np.sum(as_written < 0) else 2
        return bool(gained >= least and gained > differs.sum() / 2 and gained > 4 * lost)

    merits = {name: (agreeing(own), np.sum(own >= 0)) for name, own in numberings.items() if is_better(own)}
    if not merits:
        if agreeing(as_written) < len(found_as) / 5:
            log.warning(
                "%s finds %d objects, but only %d with the right class; are its categories numbered as in %s?",
                *(path, len(found_as), agreeing(as_written), dataset.source),
            )
        return as_written
    best, *rivals = (name for name, merit in merits.items() if merit == max(merits.values()))
    chosen, present = numberings[best], dataset.objects.label
    for rival in rivals:
        differs = numberings[rival] != chosen
        if np.isin([chosen[differs], numberings[rival][differs]], present).any():  # it would change the score
            raise ValueError(
                f"the categories in {path} are not those of {dataset.source}, and fit both {best} and {rival}; "
                f"give each category_id as one of {_listed(dataset.class_ids)}"
            )
    log.warning(
        "the categories in %s are taken as %s: so %d of the %d objects that it finds have the right class, not %d",
        *(path, best, agreeing(chosen), len(found_as), agreeing(as_written)),
    )
    return chosen


def _numberings(dataset: Dataset, ids: Sequence[Id]) -> dict[str, NDArray[np.int64]]:
    """Give the label of each id under each usual numbering of the classes, but none that begins above an id."""
    count, own_numbers = len(dataset.class_ids), _numbers(dataset.class_ids)
    others: dict[str, Sequence[int]] = {"counted from 1": range(1, count + 1), "counted from 0": range(count)}
    if len(own_numbers) == count:
        others["the labels' ids plus 1"] = [number + 1 for number in own_numbers]
        others["the labels' ids less 1"] = [number - 1 for number in own_numbers]
    if count == len(COCO_IDS):
        others["COCO's ids from 1 to 90"] = COCO_IDS
    lowest = min(_numbers(ids), default=-1)
    possible: dict[str, Sequence[Id]] = {AS_WRITTEN: dataset.class_ids}
    possible |= {name: numbers for name, numbers in others.items() if min(numbers, default=0) <= lowest}
    places = {name: Places(numbers, "category_id", "categories") for name, numbers in possible.items()}
    return {name: np.array([labels.get(id_, -1) for id_ in ids], np.int64) for name, labels in places.items()}


def _numbers(ids: Iterable[Any]) -> list[int]:
    return [int(text) for id_ in ids if (text := str(id_).removesuffix(".0")).isdecimal()]


def _listed(ids: Sequence[Id]) -> str:
    return ", ".join(map(str, ids[:10])) + (", ..." if len(ids) > 10 else "")
