from typing import NamedTuple

from torch import Tensor

from fastdet.contract.common import check_counts, check_mask, check_shape, check_tensors, shape_text


class Matches(NamedTuple):
    """Each anchor's box. An input without B gives fields without it."""

    gt_index: Tensor  # [B, A] int64, -1 for background
    iou: Tensor  # [B, A] float32, 0 for background
    foreground: Tensor  # [B, A] bool


def check_topk(topk: int, name: str = "topk") -> None:
    if topk < 1:
        raise ValueError(f"{name} is {topk} but must be at least 1")


def check(cost: Tensor, iou: Tensor, preferred: Tensor | None, topk: int) -> None:
    check_topk(topk)
    check_tensors(cost=cost, iou=iou)
    if cost.dim() not in (2, 3):
        raise ValueError(f"cost has shape {shape_text(cost)} but must be [B, G, A] or [G, A]")
    check_shape("iou", iou, cost.shape, "one value for each of cost's")
    if preferred is not None:
        check_mask("preferred", preferred, cost.shape, cost, "one value for each of cost's")
    check_counts(anchors=cost.shape[-1], boxes=cost.shape[-2])
