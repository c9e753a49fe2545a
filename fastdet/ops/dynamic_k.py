import torch
from torch import Tensor

from fastdet import reference
from fastdet.backends import launcher
from fastdet.contract import dynamic_k as contract
from fastdet.contract.dynamic_k import Matches
from fastdet.ops.library import register


def dynamic_k_match(
    cost: Tensor,  # [B, G, A] or [G, A]
    iou: Tensor,  # like cost
    *,
    preferred: Tensor | None = None,  # like cost, bool
    topk: int = 10,
) -> Matches:
    """Match anchors to boxes as SimOTA does, by a cost of your own.

    A box takes k = max(1, floor(sum of its `topk` highest IoUs)) anchors: preferred ones first, then the
    cheapest. An anchor that several boxes take goes to its best box in the same order, even one that did not
    take it. Ties go to the lower index. A cost of +inf or NaN forbids a pair, whose IoU then does not count.
    """
    return Matches(*_op(cost, iou, preferred, topk))


def _allocate(cost: Tensor, iou: Tensor, preferred: Tensor | None, topk: int) -> tuple[Tensor, ...]:
    contract.check(cost, iou, preferred, topk)
    shape = (*cost.shape[:-2], cost.shape[-1])
    return tuple(cost.new_empty(shape, dtype=dtype) for dtype in (torch.int64, torch.float32, torch.bool))


def _run(cost: Tensor, iou: Tensor, preferred: Tensor | None, topk: int) -> tuple[Tensor, ...]:
    if not (launch := launcher(cost.device, "dynamic_k_match")):
        return reference.dynamic_k_match(cost, iou, preferred=preferred, topk=topk)
    matches = _allocate(cost, iou, preferred, topk)
    launch(cost, iou, preferred, min(topk, cost.shape[-1]), *matches)
    return matches


_op = register(
    "dynamic_k_match(Tensor cost, Tensor iou, Tensor? preferred, int topk) -> (Tensor, Tensor, Tensor)",
    run=_run,
    fake=_allocate,
)
