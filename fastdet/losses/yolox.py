from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdet.contract.assignment import Assignment, PerImage
from fastdet.contract.common import BOX_FORMATS, check_anchors, check_box_rows, check_choice, check_tensors
from fastdet.losses import box
from fastdet.losses.focal import summed_bce
from fastdet.losses.positives import normalizer, only, rows_at
from fastdet.ops.simota import simota_assign
from fastdet.reference.iou import to_corners


class YoloxLoss(NamedTuple):
    """Float32 scalars, each weighted and divided by the number of positives."""

    total: Tensor
    box: Tensor
    obj: Tensor
    cls: Tensor
    l1: Tensor  # 0 without use_l1
    assignment: Assignment


def decode_yolox(
    pred_reg: Tensor,  # [B, A, 4]
    anchors: Tensor,  # [A, 3] or [A, 4], at the cells' centres
    *,
    box_format: str = "xyxy",
) -> Tensor:  # [B, A, 4] float32
    """Turn a YOLOX head's raw regression into boxes: centre = cell corner + xy · stride, size = exp(wh) · stride."""
    return _checked_decode(pred_reg, anchors, box_format).contiguous()


def yolox_loss(
    pred_reg: Tensor,  # [B, A, 4], raw
    pred_cls: Tensor,  # [B, A, C], logits
    pred_obj: Tensor,  # [B, A] or [B, A, 1], logits
    anchors: Tensor,  # [A, 3] or [A, 4], at the cells' centres, as anchor_grid gives them by default
    gt_boxes: PerImage,  # [B, G, 4], or a list of [Gi, 4]
    gt_labels: PerImage,  # [B, G], or a list of [Gi]; a negative label pads
    *,
    box_format: str = "xyxy",
    box_loss: str = "iou_squared",
    box_weight: float = 5.0,
    use_l1: bool = False,
    average_over_ranks: bool = False,
    **simota_options: Any,
) -> YoloxLoss:
    """Assign by SimOTA, and give YOLOX's box, objectness, class and L1 losses.

    `box_format` is that of `gt_boxes`, and `box_loss` a kind of `fastdet.losses.box_loss`. With
    `average_over_ranks`, as in MMDetection, the number of positives is the mean over all ranks, which must then
    all make this call. Other options, such as `candidates`, go to `simota_assign`.
    """
    check_choice("box_loss", box_loss, box.BOX_LOSSES)
    if pred_obj is None:
        raise ValueError("pred_obj is None, but YOLOX's loss needs the objectness logits")
    decoded = _checked_decode(pred_reg.detach(), anchors, box_format)
    assignment = simota_assign(
        decoded,
        pred_cls,
        pred_obj,
        anchors,
        gt_boxes,
        gt_labels,
        box_format=box_format,
        from_logits=True,
        **simota_options,
    )
    is_real, index = assignment.positive_index >= 0, assignment.positive_index.clamp(min=0)
    scale = 1 / normalizer(assignment.num_positives, average_over_ranks)

    def total(per_positive: Tensor) -> Tensor:
        return per_positive.where(is_real, 0).sum() * scale

    # Only the positives are decoded with a gradient. Padding borrows anchor 0, whose stride keeps it finite.
    reg, own_anchors = only(is_real, rows_at(pred_reg, index)), anchors.float()[index]
    targets = rows_at(assignment.boxes, index)
    boxes = box_weight * total(
        box.box_loss(_decode(reg, own_anchors, box_format), targets, kind=box_loss, box_format=box_format)
    )
    l1 = total((reg - _encode(targets, own_anchors, box_format)).abs().sum(-1)) if use_l1 else torch.zeros_like(boxes)

    # The BCE against a target t is softplus(x) - t * x, and t is the IoU at the label and 0 elsewhere.
    logits, labels = only(is_real, rows_at(pred_cls, index)), assignment.labels.gather(-1, index).clamp_(min=0)
    hits = logits.gather(-1, labels[..., None]).squeeze(-1) * assignment.iou.gather(-1, index)
    classes = total(summed_bce(logits, torch.full_like(labels, -1)) - hits)

    objectness = summed_bce(pred_obj.reshape(*assignment.labels.shape, 1), assignment.labels.clamp(max=0)).sum() * scale
    return YoloxLoss(boxes + objectness + classes + l1, boxes, objectness, classes, l1, assignment)


def _checked_decode(pred_reg: Tensor, anchors: Tensor, box_format: str) -> Tensor:
    check_choice("box_format", box_format, BOX_FORMATS)
    check_tensors(pred_reg=pred_reg, anchors=anchors)
    check_box_rows("pred_reg", pred_reg, "A")
    check_anchors(anchors, pred_reg=pred_reg)
    return _decode(pred_reg.float(), anchors.float(), box_format)


def _decode(reg: Tensor, anchors: Tensor, box_format: str) -> Tensor:
    """It works, and leaves its result, channel first: arithmetic over a last dimension of 2 is many times slower."""
    (shift, log_size), columns = reg.mT.contiguous().split(2, -2), anchors.mT.contiguous()
    stride = columns[..., 2:, :]
    center, size = shift * stride + (columns[..., :2, :] - stride / 2), log_size.exp() * stride
    if box_format == "cxcywh":
        return torch.cat([center, size], -2).mT
    half = size / 2
    return torch.cat([center - half, size if box_format == "xywh" else center + half], -2).mT


def _encode(boxes: Tensor, anchors: Tensor, box_format: str) -> Tensor:
    (low, high), stride = to_corners(boxes, box_format).split(2, -1), anchors[..., 2:]
    return torch.cat([((low + high) / 2 - anchors[..., :2]) / stride + 0.5, ((high - low) / stride + 1e-8).log()], -1)
