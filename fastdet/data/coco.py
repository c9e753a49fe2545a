"""COCO's annotation files."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastdet.data.coco_json import read_json
from fastdet.data.coco_records import Places, Record, table_of
from fastdet.data.dataset import Dataset, Objects
from fastdet.data.layout import UNSPLIT, files_below, is_named_for, split_of
from fastdet.data.problems import Problem, refuse_errors


def read_coco(data: str | Path, split: str | None = None) -> Dataset:
    """Read an annotation file, or a split of a folder: by default its validation split, or its only file."""
    data, problems = Path(data).expanduser(), list[Problem]()
    dataset = _dataset(*(_choose_file(data, split) if data.is_dir() else (data, read_json(data))), problems)
    for index in np.flatnonzero(dataset.objects.boxes[:, 2:].min(1) < 0):
        file, line, name = dataset.origin(int(index))
        problems.append(Problem(file, line, f"{name} has a negative side, so nothing can match it", is_error=False))
    refuse_errors(problems)
    return dataset


def read_all(data: Path, problems: list[Problem], only: Sequence[str] = ()) -> dict[str, Dataset]:
    """Give each annotation file under its split's name. If there is a training split, `only` spares reading others."""
    if data.is_file():
        return {UNSPLIT: _dataset(data, read_json(data), problems)}
    files = _json_files(data)
    if only and "train" in files.values():
        files = {path: split for path, split in files.items() if split in only}
    splits = {}
    for split in dict.fromkeys(files.values()):
        found = _annotation_files([path for path in files if files[path] == split])
        if len(found) > 1 and only:
            raise ValueError(f"{data} has several annotation files for one split, {_listed(data, found)}; give one")
        for path, content in found.items():
            name = (
                split
                if len(found) == 1 and (split != UNSPLIT or len(files) == 1)
                else path.stem.removeprefix("instances_")
            )
            splits[name if name not in splits else str(path.relative_to(data))] = _dataset(path, content, problems)
    if not splits:
        raise ValueError(f"{data} has no COCO annotation file, only {_listed(data, files)}")
    return splits


def _dataset(path: Path, content: Any, problems: list[Problem]) -> Dataset:
    if not _is_annotation_file(content):
        raise ValueError(f"{path} is not a COCO annotation file: it needs lists of images, annotations and categories")
    images, categories = (_in_order(path, content[key], key) for key in ("images", "categories"))
    if _has_dummy_first(categories, content["annotations"]):
        categories = categories[1:]
    image_ids, class_ids = [image["id"] for image in images], [category["id"] for category in categories]
    image_of, label_of = Places(image_ids, "image_id", "images"), Places(class_ids, "category_id", "categories")

    def row(item: Record) -> list[float]:
        x, y, width, height = map(float, item["bbox"])
        image, label, area = image_of[item["image_id"]], label_of[item["category_id"]], item.get("area")
        area = width * height if area is None else float(area)
        return [image, label, x, y, width, height, area, int(item.get("iscrowd") or 0)]

    rows, items = table_of(path, "annotation", content["annotations"], row, 8, problems)
    sizes, sized = table_of(
        path,
        "image",
        images,
        lambda image: [float(image.get("width") or 0), float(image.get("height") or 0)],
        2,
        problems,
    )
    if len(sized) < len(images):
        refuse_errors(problems)
    objects = Objects(
        rows[:, 0].astype(np.int64), rows[:, 1].astype(np.int64), rows[:, 2:6], rows[:, 6], rows[:, 7] != 0
    )
    names = [str(category.get("name") or category["id"]).strip() for category in categories]
    file_names = [str(image.get("file_name", "")) for image in images]
    masks, ids = [item.get("segmentation") for item in items], [item.get("id") for item in items]

    def origin(index: int) -> tuple[Path, None, str]:
        return path, None, f"the annotation with id {ids[index]!r}, of {file_names[objects.image[index]]},"

    return Dataset(path, class_ids, names, image_ids, file_names, sizes, _image_folders(path), objects, masks, origin)


def _has_dummy_first(categories: list[Record], annotations: list[Any]) -> bool:
    """Roboflow lists the project's name as a category, which all the others belong to."""
    return (
        len(categories) > 1
        and categories[0].get("supercategory") == "none"
        and all(category.get("supercategory") == categories[0].get("name") for category in categories[1:])
        and not any(isinstance(item, dict) and item.get("category_id") == categories[0]["id"] for item in annotations)
    )


def _is_annotation_file(content: Any) -> bool:
    return isinstance(content, dict) and all(
        isinstance(content.get(key), list) for key in ("images", "annotations", "categories")
    )


def _json_files(folder: Path) -> dict[Path, str]:
    """With the split that each is named for."""
    return {path: split_of(path.relative_to(folder)) for path in map(Path, files_below(folder, {".json"}, 2))}


def _annotation_files(paths: list[Path]) -> dict[Path, Any]:
    # COCO's own folder also has captions and keypoints for each split.
    paths = [path for path in paths if path.name.lower().startswith("instances")] or paths
    return {path: content for path in paths if _is_annotation_file(content := read_json(path))}


def _choose_file(folder: Path, split: str | None) -> tuple[Path, Any]:
    files = _json_files(folder)
    named = [path for path in files if is_named_for(split or "val", path.relative_to(folder))]
    for candidates in named, [path for path in files if files[path] == UNSPLIT and not split]:
        if len(found := _annotation_files(candidates)) == 1:
            return found.popitem()
        if found:
            raise ValueError(f"{folder} has several annotation files, {_listed(folder, found)}; give one, or its split")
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
        id_ = record.get("id") if isinstance(record, dict) else None
        if not (isinstance(id_, int | str) or (isinstance(id_, float) and id_.is_integer())):
            raise ValueError(f"{path}: entry {position + 1} of its {kind} has no id")
    for id_, count in Counter(str(record["id"]) for record in records).most_common(1):
        if count > 1:
            raise ValueError(f"{path}: {count} {kind} have the id {id_}")
    if all(not isinstance(record["id"], str) or record["id"].isdecimal() for record in records):
        return sorted(records, key=lambda record: int(record["id"]))
    return records
