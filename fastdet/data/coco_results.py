"""COCO's results files."""

import itertools
import json
import logging
from pathlib import Path
from typing import Any

import hotcoco.mask
import numpy as np

from fastdet.data.coco_json import read_json
from fastdet.data.coco_records import Places, Record, table_of
from fastdet.data.dataset import Dataset, Results
from fastdet.data.masks import Rle, as_rle
from fastdet.data.problems import Problem, refuse_errors


def read_results(path: str | Path, dataset: Dataset) -> Results:
    path = Path(path).expanduser()
    content = read_json(path, Any)
    if not isinstance(content, list):
        raise ValueError(f"{path} is not a COCO results file, which is a list of detections")
    image_of = Places(dataset.image_ids, "image_id", f"images of {dataset.source}")
    labels = Places(dataset.class_ids, "category_id", "categories")
    has_masks = any(isinstance(item, dict) and item.get("segmentation") for item in content) and dataset.has_mask.any()
    masks: list[Rle | None] = []

    def row(item: Record) -> list[float]:
        image, label = image_of[item["image_id"]], labels.get(item["category_id"], -1)
        mask, box = item.get("segmentation") or None, item.get("bbox")
        if mask and (has_masks or not box):
            frame = dataset.sizes[image]
            mask = as_rle(mask, frame if frame.all() or not isinstance(mask, dict) else mask["size"][::-1])
        masks.append(mask)
        x, y, width, height = map(float, hotcoco.mask.to_bbox(mask) if mask and not box else item["bbox"])
        return [image, label, x, y, width, height, float(item["score"])]

    problems: list[Problem] = []
    rows, _ = table_of(path, "detection", content, row, 7, problems)
    refuse_errors(problems[:1])
    if len(unknown := np.flatnonzero(rows[:, 1] < 0)):
        example = content[unknown[0]]["category_id"]
        logging.getLogger("fastdet").warning(
            "%d detections in %s are not scored: %s has no such category, such as %r",
            len(unknown),
            path,
            dataset.source,
            example,
        )
    masks, rows = list(itertools.compress(masks, rows[:, 1] >= 0)), rows[rows[:, 1] >= 0]
    return Results(
        rows[:, 0].astype(np.int64), rows[:, 1].astype(np.int64), rows[:, 2:6], rows[:, 6], masks if has_masks else None
    )


def results_json(results: Results, dataset: Dataset) -> str:
    items = [
        {"image_id": dataset.image_ids[image], "category_id": dataset.class_ids[label], "bbox": box, "score": score}
        for image, label, box, score in zip(*(column.tolist() for column in results[:4]), strict=True)
    ]
    for item, mask in zip(items, results.masks or (), strict=False):
        item["segmentation"] = mask
    return json.dumps(items)
