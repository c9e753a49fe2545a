from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastdet.contract import candidates as candidates_contract
from fastdet.contract.common import (
    check_anchors,
    check_choice,
    check_counts,
    check_predictions,
    check_shape,
    check_tensors,
    shape_text,
)
from fastdet.contract.dynamic_k import check_topk

CANDIDATE_RULES = {"box_or_center": 0, "center": 1}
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
    positive_index: Tensor  # [B, min(A, topk * G)] int64, the foreground anchors in order, then -1


class Problem(NamedTuple):
    """simota_assign's arguments, with the ground truth padded and the defaults filled in."""

    pred_boxes: Tensor
    pred_cls: Tensor
    pred_obj: Tensor | None
    anchors: Tensor
    gt_boxes: Tensor
    gt_labels: Tensor
    gt_centers: Tensor | None
    box_format: str
    from_logits: bool
    candidates: str
    center_radius: float
    topk: int
    iou_weight: float
    cls_weight: float


def radius_or_default(center_radius: float | None, candidates: str) -> float:
    if center_radius is not None:
        return center_radius
    return 1.5 if candidates == "center" else 2.5


def pad_ground_truth(
    pred_boxes: Tensor, gt_boxes: PerImage, gt_labels: PerImage, gt_centers: PerImage | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Turn per-image lists into padded tensors; tensors pass as they are."""
    given = {"gt_labels": gt_labels} if gt_centers is None else {"gt_labels": gt_labels, "gt_centers": gt_centers}
    for name, value in given.items():
        if isinstance(value, Tensor) != isinstance(gt_boxes, Tensor):
            kinds = f"gt_boxes is a {type(gt_boxes).__name__} but {name} is a {type(value).__name__}"
            raise ValueError(f"{kinds}; pass padded tensors for both, or lists with a tensor for each image")
    if isinstance(gt_boxes, Tensor):
        if gt_boxes.dim() == 1 and gt_boxes.numel() == 0:  # torch.tensor([]), for one image without objects
            gt_boxes = gt_boxes.view(0, 4)
        return gt_boxes, gt_labels, gt_centers  # type: ignore[return-value]
    return (
        _pad("gt_boxes", gt_boxes, gt_boxes, (4,), pred_boxes),
        _pad("gt_labels", gt_labels, gt_boxes, (), pred_boxes),
        None if gt_centers is None else _pad("gt_centers", gt_centers, gt_boxes, (2,), pred_boxes),
    )


def _pad(name: str, parts: PerImage, gt_boxes: Sequence[Tensor], row: tuple[int, ...], pred_boxes: Tensor) -> Tensor:
    if pred_boxes.dim() != 3 or len(parts) != len(pred_boxes):
        shapes = f"{name} lists {len(parts)} images but pred_boxes has shape {shape_text(pred_boxes)}"
        raise ValueError(f"{shapes}; a list holds one tensor for each image of [B, A, 4]")
    rows = []
    for image, (part, boxes) in enumerate(zip(parts, gt_boxes, strict=True)):
        if not isinstance(part, Tensor):
            raise ValueError(f"{name}[{image}] is a {type(part).__name__}; convert it with torch.as_tensor")
        if part.numel() == 0 and boxes.numel() == 0:
            part = torch.empty((0, *row), dtype=torch.float32, device=pred_boxes.device)
        else:
            check_tensors(pred_boxes=pred_boxes, **{f"{name}[{image}]": part})
            check_shape(f"{name}[{image}]", part, (*boxes.shape[:1], *row), "one row for each of the image's boxes")
        rows.append(part.detach().float())  # pad_sequence would cast every image to the first one's dtype
    if not rows:
        return torch.empty((0, 0, *row), dtype=torch.float32, device=pred_boxes.device)
    return pad_sequence(rows, batch_first=True, padding_value=-1)


def check(problem: Problem) -> None:
    pred_boxes, pred_cls, pred_obj, anchors, gt_boxes, gt_labels, gt_centers = problem[:7]
    check_choice("candidates", problem.candidates, CANDIDATE_RULES)
    check_topk(problem.topk)
    for name, weight in ("iou_weight", problem.iou_weight), ("cls_weight", problem.cls_weight):
        if not 0 <= weight <= MAX_WEIGHT:
            raise ValueError(f"{name} is {weight} but must be from 0 to {MAX_WEIGHT}")
    check_tensors(
        pred_boxes=pred_boxes,
        pred_cls=pred_cls,
        pred_obj=pred_obj,
        anchors=anchors,
        gt_boxes=gt_boxes,
        gt_labels=gt_labels,
        gt_centers=gt_centers,
    )
    candidates_contract.check(anchors, gt_boxes, problem.center_radius, problem.box_format)
    check_predictions(pred_boxes, pred_cls, pred_obj)
    check_anchors(anchors, pred_boxes=pred_boxes)

    *batch, _, _ = pred_boxes.shape
    *gt_batch, boxes, _ = gt_boxes.shape
    if gt_batch != batch:
        check_shape("gt_boxes", gt_boxes, (*batch, boxes, 4), "the same images as pred_boxes")
    check_shape("gt_labels", gt_labels, (*batch, boxes), "one label for each of gt_boxes")
    if gt_centers is not None:
        check_shape("gt_centers", gt_centers, (*batch, boxes, 2), "one point for each of gt_boxes")
    check_counts(classes=pred_cls.shape[-1])


def positive_slots(problem: Problem) -> int:
    """No image can have more positives than this."""
    anchors, picks = problem.anchors.shape[0], problem.topk * problem.gt_boxes.shape[-2]
    if type(anchors) is type(picks) is int:
        return min(anchors, picks)
    return cast(int, torch.sym_min(anchors, picks))  # min would make torch.compile guard on which is less


def empty_assignment(problem: Problem) -> Assignment:
    *batch, count, _ = problem.pred_boxes.shape
    gt_index = problem.pred_boxes.new_empty(*batch, count, dtype=torch.int64)
    iou = torch.empty_like(gt_index, dtype=torch.float32)
    return Assignment(
        gt_index,
        torch.empty_like(gt_index),
        iou,
        torch.empty_like(gt_index, dtype=torch.bool),
        iou.new_empty(*batch, count, 4),
        gt_index.new_empty(size=batch),
        gt_index.new_empty(*batch, positive_slots(problem)),
    )
