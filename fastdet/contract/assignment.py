"""What the assigners share: their ground truth, and their result."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastdet.contract.common import (
    BOX_FORMATS,
    check_anchors,
    check_box_rows,
    check_choice,
    check_counts,
    check_mask,
    check_predictions,
    check_shape,
    check_tensors,
    shape_text,
)

MAX_WEIGHT = 1e30  # costs stay finite in float32

PerImage = Tensor | Sequence[Tensor]


class Assignment(NamedTuple):
    """What each anchor is to learn. An input without B gives fields without it."""

    gt_index: Tensor  # [B, A] int64, -1 for background
    labels: Tensor  # [B, A] int64, -1 for background
    iou: Tensor  # [B, A] float32, 0 for background
    foreground: Tensor  # [B, A] bool
    boxes: Tensor  # [B, A, 4] float32, the matched box in the caller's format; 0 for background
    num_positives: Tensor  # [B] int64
    positive_index: Tensor  # [B, P] int64, the foreground anchors in order, then -1; P is the most that there can be


def pad_ground_truth(
    gt_boxes: PerImage, gt_labels: PerImage, gt_centers: PerImage | None = None, **like: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Turn per-image lists into padded tensors; tensors pass as they are. `like` names the boxes to be matched."""
    given = {"gt_labels": gt_labels} if gt_centers is None else {"gt_labels": gt_labels, "gt_centers": gt_centers}
    for name, value in given.items():
        if isinstance(value, Tensor) != isinstance(gt_boxes, Tensor):
            kinds = f"gt_boxes is a {type(gt_boxes).__name__} but {name} is a {type(value).__name__}"
            raise ValueError(f"{kinds}; pass padded tensors for both, or lists with a tensor for each image")
    if isinstance(gt_boxes, Tensor):
        if gt_boxes.dim() == 1 and gt_boxes.numel() == 0:  # torch.tensor([]), for one image without objects
            gt_boxes = gt_boxes.view(0, 4)
        return gt_boxes, gt_labels, gt_centers  # type: ignore[return-value]
    pred_boxes = like.get("pred_boxes")
    if pred_boxes is not None and (pred_boxes.dim() != 3 or len(gt_boxes) != len(pred_boxes)):
        shapes = f"gt_boxes lists {len(gt_boxes)} images but pred_boxes has shape {shape_text(pred_boxes)}"
        raise ValueError(f"{shapes}; a list holds one tensor for each image of [B, A, 4]")
    return (
        _pad("gt_boxes", gt_boxes, gt_boxes, (4,), like),
        _pad("gt_labels", gt_labels, gt_boxes, (), like),
        None if gt_centers is None else _pad("gt_centers", gt_centers, gt_boxes, (2,), like),
    )


def _pad(
    name: str, parts: PerImage, gt_boxes: Sequence[Tensor], row: tuple[int, ...], like: dict[str, Tensor]
) -> Tensor:
    (device,) = (tensor.device for tensor in like.values())
    if len(parts) != len(gt_boxes):
        raise ValueError(f"{name} lists {len(parts)} images but gt_boxes lists {len(gt_boxes)}")
    rows = []
    for image, (part, boxes) in enumerate(zip(parts, gt_boxes, strict=True)):
        if not isinstance(part, Tensor):
            raise ValueError(f"{name}[{image}] is a {type(part).__name__}; convert it with torch.as_tensor")
        if part.numel() == 0 and boxes.numel() == 0:
            part = torch.empty((0, *row), dtype=torch.float32, device=device)
        else:
            check_tensors(**like, **{f"{name}[{image}]": part})
            check_shape(f"{name}[{image}]", part, (*boxes.shape[:1], *row), "one row for each of the image's boxes")
        rows.append(part.detach().float())  # pad_sequence would cast every image to the first one's dtype
    if not rows:
        return torch.empty((0, 0, *row), dtype=torch.float32, device=device)
    return pad_sequence(rows, batch_first=True, padding_value=-1)


def check_weight(name: str, weight: float) -> None:
    if not 0 <= weight <= MAX_WEIGHT:
        raise ValueError(f"{name} is {weight} but must be from 0 to {MAX_WEIGHT}")


def _check_truth(gt_boxes: Tensor, gt_labels: Tensor, box_format: str) -> None:
    check_choice("box_format", box_format, BOX_FORMATS)
    check_box_rows("gt_boxes", gt_boxes, "G")
    check_shape("gt_labels", gt_labels, gt_boxes.shape[:-1], "one label for each of gt_boxes")


def _check_same_images(name: str, boxes: Tensor, gt_boxes: Tensor) -> None:
    if gt_boxes.dim() > 1 and gt_boxes.shape[:-2] != boxes.shape[:-2]:
        check_shape("gt_boxes", gt_boxes, (*boxes.shape[:-2], gt_boxes.shape[-2], 4), f"the same images as {name}")


def check_predicted(
    pred_boxes: Tensor,
    pred_cls: Tensor,
    pred_obj: Tensor | None,
    anchors: Tensor,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    gt_centers: Tensor | None,
    box_format: str,
) -> None:
    """Check the tensors of an assigner that goes by predictions."""
    check_tensors(
        pred_boxes=pred_boxes,
        pred_cls=pred_cls,
        pred_obj=pred_obj,
        anchors=anchors,
        gt_boxes=gt_boxes,
        gt_labels=gt_labels,
        gt_centers=gt_centers,
    )
    check_predictions(pred_boxes, pred_cls, pred_obj)
    check_anchors(anchors, pred_boxes=pred_boxes)
    _check_same_images("pred_boxes", pred_boxes, gt_boxes)
    _check_truth(gt_boxes, gt_labels, box_format)
    if gt_centers is not None:
        check_shape("gt_centers", gt_centers, (*gt_labels.shape, 2), "one point for each of gt_boxes")
    check_counts(anchors=anchors.shape[0], boxes=gt_boxes.shape[-2], classes=pred_cls.shape[-1])


def check_anchored(
    anchor_boxes: Tensor, gt_boxes: Tensor, gt_labels: Tensor, valid: Tensor | None, box_format: str
) -> None:
    """Check the tensors of an assigner that goes by anchor boxes."""
    check_tensors(anchor_boxes=anchor_boxes, gt_boxes=gt_boxes, gt_labels=gt_labels)
    check_box_rows("anchor_boxes", anchor_boxes, "A")
    if anchor_boxes.dim() == 3:
        _check_same_images("anchor_boxes", anchor_boxes, gt_boxes)
    _check_truth(gt_boxes, gt_labels, box_format)
    anchors = anchor_boxes.shape[-2]
    if valid is not None:
        check_mask("valid", valid, (*gt_boxes.shape[:-2], anchors), gt_boxes, "one flag for each image and anchor")
    check_counts(anchors=anchors, boxes=gt_boxes.shape[-2])


def empty_assignment(gt_boxes: Tensor, anchors: int, most_per_box: int) -> Assignment:
    *batch, boxes, _ = gt_boxes.shape
    picks = most_per_box * boxes
    # min would make torch.compile guard on which is less.
    slots = min(anchors, picks) if type(anchors) is type(picks) is int else cast(int, torch.sym_min(anchors, picks))
    gt_index = gt_boxes.new_empty(*batch, anchors, dtype=torch.int64)
    iou = torch.empty_like(gt_index, dtype=torch.float32)
    return Assignment(
        gt_index,
        torch.empty_like(gt_index),
        iou,
        torch.empty_like(gt_index, dtype=torch.bool),
        iou.new_empty(*batch, anchors, 4),
        gt_index.new_empty(size=batch),
        gt_index.new_empty(*batch, slots),
    )
