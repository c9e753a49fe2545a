"""COCO's results files."""

import itertools
import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import hotcoco.mask
import numpy as np

from fastdet.data.account import Account
from fastdet.data.dataset import Dataset, Id, Results
from fastdet.data.formats.coco_json import read_json
from fastdet.data.formats.coco_records import Record, table_of
from fastdet.data.masks import Rle, as_rle
from fastdet.data.result_ids import AS_WRITTEN, ImageReading, Matches, choose_labels, image_readings, match


class _Detections(NamedTuple):
    """Under one reading of the images."""

    description: str
    results: Results  # whose labels are places among `category_ids`
    category_ids: list[Id]
    matches: Matches


def read_results(path: str | Path, dataset: Dataset) -> Results:
    path, log = Path(path).expanduser(), logging.getLogger("fastdet")
    content = read_json(path, Any)
    if not isinstance(content, list):
        raise ValueError(f"{path} is not a COCO results file, which is a list of detections")
    description, found, category_ids, matches = _best_reading(path, content, dataset)
    if description != AS_WRITTEN:
        log.warning("the detections in %s are placed by %s, not by the ids of %s", path, description, dataset.source)
    if content and len(dataset.objects.label) and not len(matches.labels):
        log.warning("no detection in %s lies on an object; a bbox is [x, y, width, height] in pixels", path)
    labels = choose_labels(path, dataset, category_ids, found.label, matches)[found.label]
    if len(unknown := np.flatnonzero(labels < 0)):
        log.warning(
            "%d detections in %s are not scored: %s has no such category, such as %r",
            *(len(unknown), path, dataset.source, content[unknown[0]]["category_id"]),
        )
    known = labels >= 0
    masks = None if found.masks is None else list(itertools.compress(found.masks, known))
    return Results(found.image[known], labels[known], found.boxes[known], found.scores[known], masks)


def _best_reading(path: Path, content: list[Any], dataset: Dataset) -> _Detections:
    """A number may be one image's id and another's name. The likelier reading stands unless it finds far less."""
    best: _Detections | None = None
    errors = []
    for reading in image_readings(content, dataset):
        try:
            detections = _read(path, content, dataset, reading)
        except ValueError as error:  # perhaps only for a mask of another image's size
            errors.append(error)
            continue
        if best is None or len(detections.matches.labels) > 2 * len(best.matches.labels):
            best = detections
    if best is None:
        raise errors[0]
    return best


def _read(path: Path, content: list[Any], dataset: Dataset, reading: ImageReading) -> _Detections:
    has_masks = any(isinstance(item, dict) and item.get("segmentation") for item in content) and dataset.has_mask.any()
    masks: list[Rle | None] = []
    categories: dict[Id, int] = {}

    def row(item: Record) -> list[float]:
        image, category = reading.images[item[reading.key]], categories.setdefault(item["category_id"], len(categories))
        mask, box = item.get("segmentation") or None, item.get("bbox")
        if mask and (has_masks or not box):
            frame = dataset.sizes[image]
            mask = as_rle(mask, frame if frame.all() or not isinstance(mask, dict) else mask["size"][::-1])
        masks.append(mask)
        x, y, width, height = map(float, hotcoco.mask.to_bbox(mask) if mask and not box else item["bbox"])
        return [image, category, x, y, width, height, float(item["score"])]

    account = Account()
    try:
        rows, _ = table_of(path, "detection", content, row, 7, account)
    except RecursionError as error:  # what could just be parsed may be too deep to quote
        raise ValueError(f"{path} is not a COCO results file: it is nested too deep") from error
    account.refuse_errors()
    images, labels = rows[:, :2].T.astype(np.int64)
    results = Results(images, labels, rows[:, 2:6], rows[:, 6], masks if has_masks else None)
    matches = match(dataset, images, results.boxes, results.scores)
    return _Detections(reading.description, results, list(categories), matches)


def results_json(results: Results, dataset: Dataset) -> str:
    items = [
        {"image_id": dataset.image_ids[image], "category_id": dataset.class_ids[label], "bbox": box, "score": score}
        for image, label, box, score in zip(*(column.tolist() for column in results[:4]), strict=True)
    ]
    for item, mask in zip(items, results.masks or (), strict=False):
        item["segmentation"] = mask
    return json.dumps(items)
