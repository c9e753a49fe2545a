"""Boxes as R-CNN's offsets from anchor boxes: the centre's shift in sides, and the log of each side's ratio."""

import math

import torch
from torch import Tensor

MOST_LOG_RATIO = math.log(1000 / 16)


def encode_deltas(boxes: Tensor, anchor_boxes: Tensor) -> Tensor:  # [..., A, 4] xyxy, [A, 4] -> [..., A, 4]
    (center, sides), (anchor_center, anchor_sides) = _center_and_sides(boxes), _center_and_sides(anchor_boxes)
    return torch.cat([(center - anchor_center) / anchor_sides, (sides / anchor_sides).log()], -2).mT


def decode_deltas(deltas: Tensor, anchor_boxes: Tensor, shift_unit: float = 1, ratio_unit: float = 1) -> Tensor:
    (shift, log_ratio), (center, sides) = deltas.float().mT.contiguous().split(2, -2), _center_and_sides(anchor_boxes)
    center = center + shift * (shift_unit * sides)
    half = (log_ratio * ratio_unit).clamp(-MOST_LOG_RATIO, MOST_LOG_RATIO).exp() * (sides / 2)
    return torch.cat([center - half, center + half], -2).mT


def _center_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """As [..., 2, A]: arithmetic over a last dimension of 2 is many times slower."""
    low, high = boxes.mT.contiguous().split(2, -2)
    return (low + high) / 2, high - low
