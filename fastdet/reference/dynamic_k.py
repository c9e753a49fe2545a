import torch
from torch import Tensor

from fastdet.contract import dynamic_k as contract
from fastdet.contract.common import working_dtype
from fastdet.contract.dynamic_k import Matches


@torch.no_grad()
def dynamic_k_match(
    cost: Tensor,  # [B, G, A]
    iou: Tensor,  # [B, G, A]
    *,
    preferred: Tensor | None = None,  # [B, G, A] bool
    topk: int = 10,
) -> Matches:
    """See `fastdet.dynamic_k_match`."""
    contract.check(cost, iou, preferred, topk)
    cost, iou = cost.to(working_dtype(cost)), iou.float()
    allowed = cost < torch.inf
    k = dynamic_k(iou.nan_to_num(0).clamp(0, 1).where(allowed, 0), topk)
    return match(cost.where(allowed, torch.inf), iou, allowed if preferred is None else allowed & preferred, k)


def dynamic_k(iou: Tensor, topk: int) -> Tensor:  # [..., G, A] -> [..., G]
    total = iou.new_zeros(iou.shape[:-1])
    for column in iou.topk(min(topk, iou.shape[-1])).values.unbind(-1):
        total = total + column  # one at a time: the order of the rounding can change the floor
    return total.long().clamp(min=1)


def cheapest(cost: Tensor, k: Tensor | int, preferred: Tensor | None = None) -> Tensor:  # [..., G, A] -> bool
    """Mark each box's k best anchors. An infinite cost is never taken."""
    order = cost.argsort(dim=-1, stable=True)
    if preferred is not None:
        order = order.gather(-1, (~preferred).gather(-1, order).byte().argsort(dim=-1, stable=True))
    among_first_k = (torch.arange(cost.shape[-1], device=cost.device) < k).expand_as(order)
    return torch.zeros_like(among_first_k).scatter(-1, order, among_first_k) & (cost < torch.inf)


def match(cost: Tensor, iou: Tensor, preferred: Tensor, k: Tensor) -> Matches:
    """Let each box take its k best anchors, and settle contests."""
    *batch, boxes, anchors = cost.shape
    if boxes == 0:
        gt_index = torch.full((*batch, anchors), -1, device=cost.device)
        return Matches(gt_index, iou.new_zeros(gt_index.shape), gt_index >= 0)

    taken = cheapest(cost, k[..., None], preferred)
    takers = taken.sum(-2)
    in_best_tier = preferred | ~preferred.any(-2, keepdim=True)
    box = torch.where(takers > 1, cost.where(in_best_tier, torch.inf).argmin(-2), taken.byte().argmax(-2))
    foreground = takers > 0
    matched_iou = iou.gather(-2, box.unsqueeze(-2)).squeeze(-2)
    fields = box.where(foreground, -1), matched_iou.where(foreground, 0), foreground
    return Matches(*(field.contiguous() for field in fields))
