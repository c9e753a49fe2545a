from typing import Any, NamedTuple

from torch import Tensor

from fastdet.contract.assignment import Assignment, PerImage
from fastdet.contract.common import check_choice
from fastdet.contract.yolox_loss import BOX_LOSSES, HeadOutputs, YoloxTargets
from fastdet.losses.positives import normalizer
from fastdet.ops.simota import simota_assign
from fastdet.ops.yolox_loss import decode_yolox, yolox_losses


class YoloxLoss(NamedTuple):
    """Float32 scalars, each weighted and divided by the number of positives."""

    total: Tensor
    box: Tensor
    obj: Tensor
    cls: Tensor
    l1: Tensor  # 0 without use_l1
    assignment: Assignment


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
    check_choice("box_loss", box_loss, BOX_LOSSES)
    if pred_obj is None:
        raise ValueError("pred_obj is None, but YOLOX's loss needs the objectness logits")
    decoded = decode_yolox(pred_reg.detach(), anchors, box_format=box_format)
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
    targets = YoloxTargets.of(assignment, anchors, box_format, box_loss, box_weight, bool(use_l1))
    counts = normalizer(assignment.num_positives, True) if average_over_ranks else assignment.num_positives
    total, box, obj, cls, l1, _ = yolox_losses(HeadOutputs(pred_reg, pred_cls, pred_obj), targets, counts)
    return YoloxLoss(total, box, obj, cls, l1, assignment)
