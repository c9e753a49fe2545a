"""COCO's annotation and results files."""

import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdet.data.dataset import Dataset, Id, Objects, Results

_SPLITS = {"val": "val|valid|validation", "train": "train|training", "test": "test|testing"}

Record = dict[str, Any]


def read_coco(data: str | Path, split: str | None = None) -> Dataset:
    """Read an annotation file, or a split of a folder: by default its validation split, or its only file."""
    data = Path(data).expanduser()
    path, content = _choose_file(data, split) if data.is_dir() else (data, _read_json(data))
    if not _is_annotation_file(content):
        raise ValueError(f"{path} is not a COCO annotation file: it needs lists of images, annotations and categories")
    images, categories = (_in_order(path, content[key], key) for key in ("images", "categories"))
    image_ids, class_ids = [image["id"] for image in images], [category["id"] for category in categories]
    image_of, label_of = _lookup(image_ids, "image_id", "images"), _lookup(class_ids, "category_id", "categories")

    def row(item: Record) -> tuple[Any, ...]:
        x, y, width, height = map(float, item["bbox"])
        area = width * height if item.get("area") is None else item["area"]
        return image_of(item), label_of(item), x, y, width, height, float(area), int(item.get("iscrowd") or 0)

    rows = _table(path, "annotation", content["annotations"], row, 8)
    sizes = _table(
        path, "image", images, lambda image: (float(image.get("width") or 0), float(image.get("height") or 0)), 2
    )
    objects = Objects(
        rows[:, 0].astype(np.int64), rows[:, 1].astype(np.int64), rows[:, 2:6], rows[:, 6], rows[:, 7] != 0
    )
    names = [str(category.get("name", category["id"])) for category in categories]
    file_names = [str(image.get("file_name", "")) for image in images]
    return Dataset(path, class_ids, names, image_ids, file_names, sizes, _image_folders(path), objects)


def read_results(path: str | Path, dataset: Dataset) -> Results:
    path = Path(path).expanduser()
    content = _read_json(path)
    if not isinstance(content, list):
        raise ValueError(f"{path} is not a COCO results file, which is a list of detections")
    image_of = _lookup(dataset.image_ids, "image_id", f"images of {dataset.source}")
    labels = _index(dataset.class_ids)

    def row(item: Record) -> tuple[Any, ...]:
        x, y, width, height = map(float, item["bbox"])
        return image_of(item), labels.get(item["category_id"], -1), x, y, width, height, float(item["score"])

    rows = _table(path, "detection", content, row, 7)
    if len(unknown := np.flatnonzero(rows[:, 1] < 0)):
        example = content[unknown[0]]["category_id"]
        logging.getLogger("fastdet").warning(
            "%d detections in %s are not scored: %s has no such category, such as %r",
            len(unknown),
            path,
            dataset.source,
            example,
        )
        rows = np.delete(rows, unknown, axis=0)
    return Results(rows[:, 0].astype(np.int64), rows[:, 1].astype(np.int64), rows[:, 2:6], rows[:, 6])


def results_json(results: Results, dataset: Dataset) -> str:
    return json.dumps(
        [
            {"image_id": dataset.image_ids[image], "category_id": dataset.class_ids[label], "bbox": box, "score": score}
            for image, label, box, score in zip(*(column.tolist() for column in results), strict=True)
        ]
    )


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error


def _is_annotation_file(content: Any) -> bool:
    return isinstance(content, dict) and all(
        isinstance(content.get(key), list) for key in ("images", "annotations", "categories")
    )


def _choose_file(folder: Path, split: str | None) -> tuple[Path, Any]:
    files = sorted(
        path
        for path in (*folder.glob("*"), *folder.glob("*/*"))
        if path.suffix.lower() == ".json" and path.name[0] != "."
    )

    def named_for(name: str) -> list[Path]:
        words = next((words for words in _SPLITS.values() if re.fullmatch(words, name, re.IGNORECASE)), re.escape(name))
        pattern = re.compile(rf"(?<![a-z])({words})(?![a-z])", re.IGNORECASE)
        return [path for path in files if pattern.search(str(path.relative_to(folder)))]

    unsplit = sorted(set(files).difference(*map(named_for, _SPLITS)))
    for candidates in (named_for(split),) if split else (named_for("val"), unsplit):
        # COCO's own folder also has captions and keypoints for each split.
        candidates = [path for path in candidates if path.name.lower().startswith("instances")] or candidates
        found = [(path, content) for path in candidates if _is_annotation_file(content := _read_json(path))]
        if len(found) == 1:
            return found[0]
        if found:
            names = _listed(folder, (path for path, _ in found))
            raise ValueError(f"{folder} has several annotation files, {names}; give one, or its split")
    present = f"It has {_listed(folder, files)}; give one, or its split" if files else "It has no JSON file"
    raise FileNotFoundError(f"{folder} has no COCO annotation file for the split {split or 'val'!r}. {present}")


def _listed(folder: Path, paths: Iterable[Path]) -> str:
    names = [str(path.relative_to(folder)) for path in paths]
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _image_folders(path: Path) -> list[Path]:
    """Those named for the split come first: other splits may reuse its file names."""
    parent, split = path.absolute().parent, path.stem.removeprefix("instances_")
    bases = [parent.parent, parent] if parent.name.lower() == "annotations" else [parent]
    return [base / folder for folder in (split, f"images/{split}", "", "images") for base in bases]


def _in_order(path: Path, records: list[Any], kind: str) -> list[Record]:
    """By id, as pycocotools has them: that numbers the classes, and breaks ties between scores."""
    for position, record in enumerate(records):
        if not isinstance(record, dict) or not isinstance(record.get("id"), int | float | str):
            raise ValueError(f"{path}: entry {position + 1} of its {kind} has no id")
    for id_, count in Counter(str(record["id"]) for record in records).most_common(1):
        if count > 1:
            raise ValueError(f"{path}: {count} {kind} have the id {id_}")
    if all(not isinstance(record["id"], str) or record["id"].isdecimal() for record in records):
        return sorted(records, key=lambda record: int(record["id"]))
    return records


def _index(ids: Sequence[Id]) -> dict[Id, int]:
    """7 and "7" are one id."""
    index: dict[Id, int] = {
        int(id_): place for place, id_ in enumerate(ids) if isinstance(id_, str) and id_.isdecimal()
    }
    return index | {key: place for place, id_ in enumerate(ids) for key in (id_, str(id_))}


def _lookup(ids: Sequence[Id], key: str, among: str) -> Callable[[Record], int]:
    index = _index(ids)

    def find(item: Record) -> int:
        if (place := index.get(item[key])) is None:
            raise ValueError(f"its {key} {item[key]!r} is not among the {among}")
        return place

    return find


def _table(
    path: Path, kind: str, items: list[Any], row: Callable[[Record], tuple[Any, ...]], width: int
) -> NDArray[np.float64]:
    def refusal(position: int, problem: str) -> ValueError:
        item = items[position]
        name = f"with id {item['id']!r}" if isinstance(item, dict) and "id" in item else f"number {position + 1}"
        return ValueError(f"{path}: the {kind} {name} is unusable: {problem}")

    rows: list[tuple[Any, ...]] = []
    try:
        rows.extend(map(row, items))
    except KeyError as error:
        raise refusal(len(rows), f"it has no {error}") from error
    except (TypeError, ValueError, OverflowError) as error:
        raise refusal(len(rows), f"{error}, in {json.dumps(items[len(rows)]):.200}") from error
    table = np.array(rows, np.float64).reshape(-1, width)
    if len(bad := np.flatnonzero(~np.isfinite(table).all(1))):
        raise refusal(int(bad[0]), "it has a number that is not finite")
    return table
