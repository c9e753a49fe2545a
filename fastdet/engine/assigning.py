"""The `assign` command."""

import json
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from fastdet.data.account import Account
from fastdet.data.batches import Sources
from fastdet.data.dataset import Dataset
from fastdet.data.images import Pixels, letterbox
from fastdet.data.reading import read_for_training, read_split
from fastdet.engine.drawing import colour_of, draw
from fastdet.engine.limits import input_size
from fastdet.engine.outputs import OutputFolder, output_folder
from fastdet.engine.progress import tracked
from fastdet.engine.runners import choose_device
from fastdet.engine.weights import Weights, detector_of
from fastdet.models import Description, Detector, Targets, for_inference
from fastdet.models.blocks import check_activations
from fastdet.models.catalogue import adapt, build
from fastdet.models.detector import Explanation
from fastdet.models.yolox import set_candidates


class AssignedObject(NamedTuple):
    image: str
    name: str  # of its class
    box: list[float]  # xyxy, in the network's pixels
    size: float  # the root of its area there
    candidates: int
    k: int
    positives: int


def assign(
    data: str | Path,
    weights: Weights,
    *,
    split: str | None = None,
    format: str | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    pictures: int = 16,
    model: str | None = None,
    activation: str | None = None,
    normalised: bool | None = None,
    candidates: str = "center",
    device: str | None = None,
    size: int | tuple[int, int] | None = None,
) -> list[AssignedObject]:
    """Show which anchors each object is given to learn from.

    Args:
        data: A folder or file of labels, in any format that fastdet reads.
        format: coco, yolo, voc, labelme or cvat, where DATA has several; or yolo-box, yolo-polygon or yolo-pose.
        weights: A .safetensors or .pth file, or coco for the official release.
        split: Which split to use; by default the training split.
        out: The folder for the pictures and objects.json; the command makes a new one in runs/.
        overwrite: Replace what an earlier run left in the folder.
        pictures: How many images to draw, from the first; as many again with an object that got nothing.
        candidates: For a YOLOX, the rule that train is given: center or box_or_center.
    """
    dataset = read_split(data, split, format).cleaned(Account()) if split else read_for_training(data, format)[0]
    source, description = detector_of(weights, model, None, activation=activation, normalised=normalised)
    # As a run of fine-tuning would begin.
    adapt(source, detector := build(description.model, class_names=dataset.class_names, **description.options))
    check_activations(detector, source)
    set_candidates(detector, candidates)
    place, sides = choose_device(device), input_size(size, description.preprocessing.size)
    detector = for_inference(detector, place)
    names, inputs = ["pictures", "objects.json"], map(Path, dataset.image_paths())
    with output_folder(out, names, overwrite=overwrite, inputs=inputs) as folder:
        if folder:
            folder.check_free(_picture_name(dataset, index) for index in range(len(dataset.file_names)))
            folder.begin()
            folder.subfolder("pictures")
        objects = _assign_all(dataset, detector, description, sides, place, folder, pictures)
        if folder:
            with folder.writing("objects.json") as draft:
                draft.write_text(json.dumps([own._asdict() for own in objects]))
    return objects


def _assign_all(
    dataset: Dataset,
    detector: Detector,
    description: Description,
    sides: tuple[int, int],
    place: torch.device,
    folder: OutputFolder | None,
    pictures: int,
) -> list[AssignedObject]:
    sources = Sources(dataset, sides, cache=False, pixel_range=description.preprocessing.pixel_range)
    canvas, objects, spare_pictures = np.empty((*sides, 3), np.uint8), [], pictures
    for index in tracked(range(sources.count), sources.count, "Assigning"):
        pixels, rows, _ = sources[index]
        boxes = torch.from_numpy(rows[:, :4] * letterbox(pixels, canvas, description.preprocessing.fill)).float()
        labels = torch.from_numpy(rows[:, 4]).long()
        images = torch.from_numpy(canvas).permute(2, 0, 1)[None].to(place)
        found = Explanation._make(
            field.cpu() for field in detector.explain(images, Targets(boxes[None].to(place), labels[None].to(place)))
        )
        positives = torch.bincount(found.gt_index[found.gt_index >= 0], minlength=len(boxes)).tolist()
        columns = (
            boxes.double().round(decimals=1),
            (boxes[:, 2:] - boxes[:, :2]).double().prod(1).sqrt().round(decimals=1),
            torch.tensor(
                [row.count_nonzero() for row in found.candidates]
            ),  # a sum would first widen them all to int64
            found.k,
        )
        own = [
            AssignedObject(dataset.file_names[index], dataset.class_names[label], *row)
            for label, *row in zip(labels.tolist(), *(column.tolist() for column in columns), positives, strict=True)
        ]
        objects += own
        if folder and (index < pictures or (0 in positives and (spare_pictures := spare_pictures - 1) >= 0)):
            with folder.writing(_picture_name(dataset, index)) as draft:
                draft.write_bytes(cv2.imencode(".jpg", _picture(canvas, boxes, own, found))[1].tobytes())
    return objects


def _picture_name(dataset: Dataset, index: int) -> str:
    return f"pictures/{index:05d}_{PureWindowsPath(dataset.file_names[index]).stem}.jpg"


def _picture(canvas: Pixels, boxes: Tensor, objects: list[AssignedObject], found: Explanation) -> Pixels:
    """Each object has a colour: rings for its candidates, discs for its positives, larger on coarser levels."""
    picture = cv2.convertScaleAbs(cv2.resize(canvas, None, fx=2, fy=2), alpha=0.6)
    picture = draw(picture, 2 * boxes, range(len(objects)), [f"k={own.k} got {own.positives}" for own in objects])
    for index, candidates in enumerate(found.candidates):
        for marked, thickness in (candidates, 1), (found.gt_index == index, cv2.FILLED):
            for x, y, stride in found.anchors[marked].tolist():
                cv2.circle(
                    picture, (round(2 * x), round(2 * y)), round(stride**0.5), colour_of(index), thickness, cv2.LINE_AA
                )
    return picture
