"""Anchor boxes, and R-CNN's offsets from them: the centre's shift in sides, and the log of each side's ratio."""

import math

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from fastdet.losses.positives import only
from fastdet.losses.pyramid import Size
from fastdet.reference.anchors import anchor_grid

MOST_LOG_RATIO = math.log(1000 / 16)


def cell_anchors(
    size: Size, strides: tuple[int, ...], scales: tuple[float, ...], device: torch.device | str | None
) -> Tensor:  # [A, 4] xyxy
    """In each cell, three aspect ratios, each at these sizes in strides."""

    def constants(*values: float) -> Tensor:  # a copy from the host would wait for the device
        return torch.stack([torch.full((), value, dtype=torch.float32, device=device) for value in values])

    tall, sides = constants(0.5, 1, 2).sqrt()[:, None], constants(*scales)
    half = torch.stack([1 / tall * sides, tall * sides], -1).view(-1, 2) / 2
    cells = anchor_grid(size, strides, offset=0, device=device)
    return (cells[:, :2].repeat(1, 2 * len(half)) + cells[:, 2:] * torch.cat([-half, half], 1).flatten()).view(-1, 4)


def clipped(boxes: Tensor, size: Size, *, drop_empty: bool = False) -> Tensor:
    """Cut the boxes to an image. `drop_empty` gives NaN to one that is left without area, which `postprocess` drops."""
    x1, y1, x2, y2 = (side.clamp(0, size[1 - index % 2]) for index, side in enumerate(boxes.unbind(-1)))
    return torch.stack([x1.where((x1 < x2) & (y1 < y2), torch.nan) if drop_empty else x1, y1, x2, y2], -1)


def encode_deltas(
    boxes: Tensor, anchor_boxes: Tensor, shift_unit: float = 1, ratio_unit: float = 1
) -> Tensor:  # [..., A, 4] xyxy, [A, 4] -> [..., A, 4]
    (center, sides), (anchor_center, anchor_sides) = _center_and_sides(boxes), _center_and_sides(anchor_boxes)
    shift = (center - anchor_center) / (anchor_sides * shift_unit)
    return torch.cat([shift, (sides / anchor_sides).log_().div_(ratio_unit)], -2).mT


def delta_loss(
    deltas: Tensor, anchor_boxes: Tensor, boxes: Tensor, positive: Tensor, beta: float, *units: float
) -> Tensor:  # [..., A], 0 off the positives
    """Smooth L1, which is plain L1 at a `beta` of 0."""
    targets = only(positive, encode_deltas(boxes, anchor_boxes, *units))
    return smooth_l1_loss(only(positive, deltas), targets, reduction="none", beta=float(beta)).sum(-1)


def decode_deltas(deltas: Tensor, anchor_boxes: Tensor, shift_unit: float = 1, ratio_unit: float = 1) -> Tensor:
    (shift, log_ratio), (center, sides) = deltas.float().mT.contiguous().split(2, -2), _center_and_sides(anchor_boxes)
    center = center + shift * (shift_unit * sides)
    half = (log_ratio * ratio_unit).clamp(-MOST_LOG_RATIO, MOST_LOG_RATIO).exp() * (sides / 2)
    return torch.cat([center - half, center + half], -2).mT


def _center_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """As [..., 2, A]: arithmetic over a last dimension of 2 is many times slower."""
    low, high = boxes.mT.contiguous().split(2, -2)
    return (low + high) / 2, high - low
