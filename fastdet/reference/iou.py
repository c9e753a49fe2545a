import math

import torch
from torch import Tensor

from fastdet.contract import iou as contract
from fastdet.contract.common import working_dtype


def box_iou(
    boxes1: Tensor,  # [..., N, 4]
    boxes2: Tensor,  # [..., M, 4]
    *,
    kind: str = "iou",
    aligned: bool = False,
    box_format: str = "xyxy",
) -> Tensor:  # [..., N, M]; aligned: [..., N]
    """See `fastdet.box_iou`."""
    contract.check(boxes1, boxes2, kind, aligned, box_format)
    dtype = working_dtype(boxes1, boxes2)
    a, b = to_corners(boxes1.to(dtype), box_format), to_corners(boxes2.to(dtype), box_format)
    if not aligned:
        a, b = a.unsqueeze(-2), b.unsqueeze(-3)
    finite_a, finite_b = a.isfinite().all(-1), b.isfinite().all(-1)
    # Non-finite boxes are replaced before any arithmetic, so that they cannot reach a gradient.
    score = _score(a.where(finite_a[..., None], 0), b.where(finite_b[..., None], 0), kind)
    return score.where(finite_a & finite_b, math.nan)


def to_corners(boxes: Tensor, box_format: str) -> Tensor:
    point, size = boxes[..., :2], boxes[..., 2:]
    if box_format == "cxcywh":
        return torch.cat([point - size / 2, point + size / 2], dim=-1)
    if box_format == "xywh":
        return torch.cat([point, point + size], dim=-1)
    return boxes


def _score(a: Tensor, b: Tensor, kind: str) -> Tensor:
    low_a, high_a, low_b, high_b = a[..., :2], a[..., 2:], b[..., :2], b[..., 2:]
    # relu, since the gradient of clamp at its bound differs between versions of torch.
    size_a, size_b = (high_a - low_a).relu(), (high_b - low_b).relu()
    inter = _area((torch.minimum(high_a, high_b) - torch.maximum(low_a, low_b)).relu())
    if kind == "iof":
        return _ratio(inter, _area(size_a))
    union = _area(size_a) + _area(size_b) - inter
    iou = _ratio(inter, union)
    if kind == "iou":
        return iou
    hull = (torch.maximum(high_a, high_b) - torch.minimum(low_a, low_b)).relu()
    if kind == "giou":
        return iou - _ratio(_area(hull) - union, _area(hull))
    distance = ((low_a + high_a) - (low_b + high_b)) / 2
    diou = iou - _ratio(distance.square().sum(-1), hull.square().sum(-1))
    if kind == "diou":
        return diou
    aspect = 4 / math.pi**2 * (_angle(size_a) - _angle(size_b)).square()
    return diou - _ratio(aspect, 1 - iou + aspect).detach() * aspect


def _area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]


def _ratio(a: Tensor, b: Tensor) -> Tensor:
    """A zero denominator gives 0, and no gradient."""
    return (a / b.where(b != 0, 1)).where(b != 0, 0)


def _angle(size: Tensor) -> Tensor:
    is_point = (size == 0).all(-1)
    return torch.atan2(size[..., 0].where(~is_point, 0), size[..., 1].where(~is_point, 1))
