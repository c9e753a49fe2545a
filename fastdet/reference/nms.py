import torch
from torch import Tensor

from fastdet.contract import nms as contract
from fastdet.reference.iou import box_iou


def nms(
    boxes: Tensor,  # [N, 4]
    scores: Tensor,  # [N]
    iou_threshold: float,
    *,
    kind: str = "iou",
) -> Tensor:  # [K] int64
    """See `fastdet.nms`."""
    contract.check(boxes, scores, None, iou_threshold, kind)
    return greedy(boxes, scores, None, iou_threshold, kind)


def batched_nms(
    boxes: Tensor,  # [N, 4]
    scores: Tensor,  # [N]
    idxs: Tensor,  # [N]
    iou_threshold: float,
    *,
    kind: str = "iou",
) -> Tensor:  # [K] int64
    """See `fastdet.batched_nms`."""
    contract.check_has_classes(idxs)
    contract.check(boxes, scores, idxs, iou_threshold, kind)
    return greedy(boxes, scores, contract.as_integers(idxs), iou_threshold, kind)


def score_order(scores: Tensor) -> Tensor:
    """Highest first, ties to the lower index, NaN last."""
    key = 0.0 - (scores.detach() if scores.is_floating_point() else scores.double())  # never -0
    return key.masked_fill_(key.isnan(), torch.nan).argsort(stable=True)  # a radix sort would mind a NaN's sign


@torch.no_grad()
def greedy(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float, kind: str, limit: int | None = None
) -> Tensor:
    remaining, kept = score_order(scores), list[int]()
    while len(remaining) and len(kept) != limit:
        best, remaining = remaining[:1], remaining[1:]
        kept.append(int(best))
        suppressed = box_iou(boxes[best], boxes[remaining], kind=kind)[0] > iou_threshold
        if idxs is not None:
            suppressed &= idxs[remaining] == idxs[best]
        remaining = remaining[~suppressed]
    return torch.tensor(kept, dtype=torch.int64, device=boxes.device)
