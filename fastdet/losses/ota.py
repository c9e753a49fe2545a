from typing import Any

import torch
from torch import Tensor

from fastdet.contract.assignment import PerImage
from fastdet.losses.box import box_loss
from fastdet.losses.fcos import fcos_distances, quality_loss
from fastdet.losses.focal import focal_loss
from fastdet.losses.positives import mean_over_ranks, only
from fastdet.losses.pyramid import (
    DenseLoss,
    Size,
    around,
    checked_truth,
    grid_for,
    sum_over,
)
from fastdet.ops.ota import ota_assign


def ota_loss(
    pred_reg: Tensor,  # [B, A, 4], raw, as for the improved FCOS
    pred_cls: Tensor,  # [B, A, C], logits
    pred_iou: Tensor,  # [B, A] or [B, A, 1], logits
    size: Size,
    gt_boxes: PerImage,  # [B, G, 4] xyxy, or a list of [Gi, 4]
    gt_labels: PerImage,  # [B, G], or a list of [Gi]; a negative label pads
    *,
    average_over_ranks: bool = False,
    weigh_by_iou: bool = False,
    **ota_options: Any,
) -> DenseLoss:
    """Assign by `ota_assign`, and give the focal loss, GIoU, and the BCE of the predicted IoU.

    Each is a sum over the number of positives. `weigh_by_iou` makes GIoU's a mean weighted by IoU, as in the authors'
    first upload.
    """
    points = grid_for(pred_reg, size)
    truth = checked_truth(pred_reg, pred_cls, points, gt_boxes, gt_labels, pred_iou=pred_iou)
    matched = ota_assign(
        around(points, fcos_distances(pred_reg.detach(), points)), pred_cls, points, *truth, **ota_options
    )
    positive = matched.foreground
    box = box_loss(around(points, fcos_distances(only(positive, pred_reg), points)), matched.boxes, kind="giou")
    # At first most boxes are empty, and with no weight they would stay so.
    weight = matched.iou.clamp(min=0.01) if weigh_by_iou else torch.ones_like(matched.iou)
    count, total_weight = mean_over_ranks(positive.sum(), sum_over(positive, weight), wanted=average_over_ranks).clamp(
        min=1
    )
    return DenseLoss.of(
        matched.gt_index,
        cls=focal_loss(pred_cls, matched.labels).sum() / count,
        box=2 * sum_over(positive, weight * box) / total_weight,
        iou=0.5 * quality_loss(pred_iou, matched.iou, positive) / count,
    )
