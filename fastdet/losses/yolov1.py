from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from fastdet.contract.assignment import PerImage, check_predicted, pad_ground_truth
from fastdet.losses.box import box_loss
from fastdet.losses.positives import normalizer
from fastdet.reference.anchors import anchor_grid
from fastdet.reference.candidates import targets


class YoloV1Loss(NamedTuple):
    """Float32 scalars, each weighted and divided by the number of positives."""

    total: Tensor
    box: Tensor
    obj: Tensor
    cls: Tensor
    gt_index: Tensor  # [B, A] int64, -1 for background


def decode_yolov1(pred_reg: Tensor, anchors: Tensor) -> Tensor:  # [B, A, 4], [A, 3] -> [B, A, 4] xyxy
    """Centre = (sigmoid(xy) + cell) · stride, size = exp(wh) · stride. `anchors` are the cells' centres."""
    reg, stride = pred_reg.float(), anchors[:, 2:]
    center, half = anchors[:, :2] + (reg[..., :2].sigmoid() - 0.5) * stride, reg[..., 2:].exp() * stride / 2
    return torch.cat([center - half, center + half], -1)


def yolov1_loss(
    pred_reg: Tensor,  # [B, A, 4], raw; one grid, row by row
    pred_cls: Tensor,  # [B, A, C], logits
    pred_obj: Tensor,  # [B, A] or [B, A, 1], logits
    size: tuple[int, int],  # the images' height and width
    gt_boxes: PerImage,  # [B, G, 4] xyxy, or a list of [Gi, 4]
    gt_labels: PerImage,  # [B, G], or a list of [Gi]; a negative label pads
    *,
    stride: int = 32,
    box_weight: float = 5.0,
    squared_weight: float = 0.0,
) -> YoloV1Loss:
    """Give the GIoU, objectness and class losses. A box's positive is the cell that holds its centre.

    Of boxes that share a cell, the first has it. One whose centre is outside the image takes no part.
    `squared_weight` adds to the box loss the squared error of the centre, in cells, and of the log of each side.
    """
    anchors = anchor_grid(size, (stride,), device=pred_reg.device)
    boxes, labels, _ = pad_ground_truth(gt_boxes, gt_labels, pred_boxes=pred_reg)
    check_predicted(pred_reg, pred_cls, pred_obj, anchors, boxes, labels, None, "xyxy")
    (rows, columns), count = (-(-side // stride) for side in size), boxes.shape[-2]

    column, row = (targets(boxes, None, "xyxy")[1] / stride).floor().unbind(-1)  # NaN for an empty box
    takes_part = (labels >= 0) & (column >= 0) & (column < columns) & (row >= 0) & (row < rows)
    cell = (row * columns + column).where(takes_part, len(anchors)).long()  # the others go to a spare cell
    owners = cell.new_full((*cell.shape[:-1], len(anchors) + 1), count)
    owners = owners.scatter_reduce(-1, cell, torch.arange(count, device=cell.device).expand_as(cell), "amin")[..., :-1]
    positive = owners < count
    scale = 1 / normalizer(positive, average_over_ranks=False)

    # The background is replaced before any arithmetic, so that an infinite box there cannot reach a gradient.
    decoded = decode_yolov1(pred_reg.where(positive[..., None], 0), anchors)
    matched = pad(boxes.float(), (0, 0, 0, 1)).gather(-2, owners[..., None].expand_as(decoded))
    per_cell = box_weight * box_loss(decoded, matched, kind="giou")
    if squared_weight:
        per_cell = per_cell + squared_weight * _squared_error(pred_reg, matched, anchors, positive)
    box = per_cell.where(positive, 0).sum() * scale

    logits = pred_cls.where(positive[..., None], 0).float()
    at_label = logits.gather(-1, pad(labels.long(), (0, 1)).gather(-1, owners)[..., None]).squeeze(-1)
    cls = (softplus(logits).sum(-1) - at_label).where(positive, 0).sum() * scale
    objectness = pred_obj.reshape(positive.shape).float()
    obj = softplus(torch.where(positive, -objectness, objectness)).sum() * scale
    return YoloV1Loss(box + obj + cls, box, obj, cls, owners.where(positive, -1))


def _squared_error(pred_reg: Tensor, boxes: Tensor, anchors: Tensor, positive: Tensor) -> Tensor:
    reg, (low, high), stride = pred_reg.where(positive[..., None], 0).float(), boxes.chunk(2, -1), anchors[:, 2:]
    shift = reg[..., :2].sigmoid() - 0.5 - ((low + high) / 2 - anchors[:, :2]) / stride
    return (shift.square() + (reg[..., 2:] - ((high - low) / stride).log()).square()).sum(-1)
