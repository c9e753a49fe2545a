"""COCO's annotation files."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import hotcoco.mask
import numpy as np

from fastdet.data.account import Account
from fastdet.data.dataset import Dataset, Objects
from fastdet.data.formats import drawn
from fastdet.data.formats.claim import Claim, Evidence, by_folder
from fastdet.data.formats.coco_json import has_key, is_object, read_json
from fastdet.data.formats.coco_records import Places, Record, table_of
from fastdet.data.formats.places import names_of_files
from fastdet.data.formats.whole_files import claim_of, find_images, set_wide_files
from fastdet.data.masks import as_rle, unpacked
from fastdet.data.splits import split_word


def survey(evidence: Evidence) -> Claim | None:
    account, datasets = Account(), dict[str, Dataset]()
    files = _without_other_tasks(set_wide_files(evidence, ".json"), account)
    files = list(filter(is_object, files))
    for file in files:
        try:
            if _is_annotation_file(content := read_json(Path(file))):
                datasets[file] = _dataset(evidence, Path(file), content, account)
        except (OSError, ValueError) as error:
            if has_key(file, "images", "annotations", "categories", "licenses", "info"):  # otherwise not ours
                account.unreadable(file, error)
    if not datasets and not account.problems:
        return None
    class_names = {name for dataset in datasets.values() for name in dataset.class_names}
    names = names_of_files(evidence.inventory, list(datasets), class_names)
    splits = {names[file]: dataset for file, dataset in datasets.items()}
    return claim_of(evidence, splits, [file for file in files if file in datasets or file in account.settled], account)


def _without_other_tasks(files: list[str], account: Account) -> list[str]:
    """COCO's own folder also has captions and keypoints for each split. They are large, and so are not parsed."""
    others: list[str] = []
    for own in by_folder(files).values():
        instances = [file for file in own if os.path.basename(file).lower().startswith("instances")]
        taken = {split_word(Path(file).stem) for file in instances}
        others += (file for file in own if file not in instances and split_word(Path(file).stem) in taken)
    account.leave_out("label files", "beside their split's instances file", others)
    return [file for file in files if file not in account.settled]


def _dataset(evidence: Evidence, path: Path, content: Any, account: Account) -> Dataset:
    images, categories = (_in_order(path, content[key], key) for key in ("images", "categories"))
    if _has_dummy_first(categories, content["annotations"]):
        categories = categories[1:]
    sizes, sized = table_of(path, "image", images, _declared_size, 2, account)
    image_ids, class_ids = [image["id"] for image in sized], [category["id"] for category in categories]
    image_of, label_of = Places(image_ids, "image_id", "images"), Places(class_ids, "category_id", "categories")
    seen: Counter[str] = Counter()

    def row(item: Record) -> list[float]:
        image, label = image_of[item["image_id"]], label_of[item["category_id"]]
        box, area, is_crowd = item.get("bbox"), item.get("area"), int(item.get("iscrowd") or 0)
        if not box:
            box, area = _box_of_mask(item, sizes[image]), area or None
        x, y, width, height = map(float, box)
        if attributes := item.get("attributes"):  # CVAT's
            x, y, width, height, is_crowd = _as_cvat_means(attributes, (x, y, width, height), is_crowd, seen)
        if "keypoints" in item:
            seen["keypoints"] += bool(unpacked(item["keypoints"]))
        return [image, label, x, y, width, height, width * height if area is None else float(area), is_crowd]

    rows, items = table_of(path, "annotation", content["annotations"], row, 8, account)
    objects = Objects(
        rows[:, 0].astype(np.int64), rows[:, 1].astype(np.int64), rows[:, 2:6], rows[:, 6], rows[:, 7] != 0
    )
    _report_departures(path, seen, account)
    file_names, ids = [str(image.get("file_name", "")) for image in sized], [item.get("id") for item in items]

    def origin(index: int) -> tuple[Path, None, str]:
        return path, None, f"the annotation with id {ids[index]!r}, of {file_names[objects.image[index]]},"

    return Dataset(
        source=path,
        class_ids=class_ids,
        class_names=list(map(_class_name, categories)),
        image_ids=image_ids,
        file_names=file_names,
        paths=find_images(evidence, str(path), file_names, account),
        sizes=sizes,
        objects=objects,
        stored_masks=[item.get("segmentation") for item in items],
        origin=origin,
    )


def _declared_size(image: Record) -> list[float]:
    return [float(image.get("width") or 0), float(image.get("height") or 0)]


def _class_name(category: Record) -> str:
    return str(category["id"] if category.get("name") in (None, "") else category["name"]).strip()


def _box_of_mask(item: Record, size: Any) -> Any:
    if not (mask := unpacked(item.get("segmentation"))):
        raise ValueError("it has neither a bbox nor a segmentation")
    if isinstance(mask, dict):
        return hotcoco.mask.to_bbox(as_rle(mask, size if size.all() else mask["size"][::-1]))
    return drawn.box_around(np.hstack(mask).astype(np.float64).reshape(-1, 2))


def _as_cvat_means(
    attributes: Any, box: tuple[float, float, float, float], is_crowd: int, seen: Counter[str]
) -> tuple[float, float, float, float, int]:
    """CVAT gives a turned box as it was before the turn, and marks every mask from its brush as a crowd."""
    if not isinstance(attributes, dict):
        return *box, is_crowd
    if degrees := float(attributes.get("rotation") or 0):
        box = drawn.box_around(drawn.turned(drawn.corners_of(*box), degrees))
        seen["angles"] += 1
    if is_crowd and "occluded" in attributes:
        is_crowd = 0
        seen["brush masks"] += 1
    return *box, is_crowd


def _report_departures(path: Path, seen: Counter[str], account: Account) -> None:
    account.leave_out_part("angles", "a turned box is read as the upright one around it", path, seen["angles"])
    account.leave_out_part("keypoint sets", "no model here learns them", path, seen["keypoints"])
    if count := seen["brush masks"]:
        account.warn(path, None, "{} masks have iscrowd 1, as CVAT writes any brush mask; they count as objects", count)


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
