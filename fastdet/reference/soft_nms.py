import torch
from torch import Tensor

from fastdet.contract import soft_nms as contract
from fastdet.contract.common import widest_dtype, working_dtype
from fastdet.reference.iou import box_iou


@torch.no_grad()
def soft_nms(
    boxes: Tensor,  # [N, 4]
    scores: Tensor,  # [N]
    *,
    method: str = "gaussian",
    sigma: float = 0.5,
    iou_threshold: float = 0.3,
    min_score: float = 1e-3,
) -> tuple[Tensor, Tensor]:  # [K] int64, [K]
    """See `fastdet.soft_nms`."""
    contract.check(boxes, scores, method, sigma, iou_threshold, min_score)
    dtype, result_dtype = widest_dtype(boxes.device), working_dtype(scores)
    min_score = contract.rounded_like(scores, min_score)
    boxes, scores = boxes.to(dtype), scores.to(dtype, copy=True)
    remaining, kept = (scores >= min_score).nonzero().flatten(), []
    while len(remaining):
        best = remaining[scores[remaining].to(result_dtype).argmax()]
        kept.append(int(best))
        remaining = remaining[remaining != best]
        iou = box_iou(boxes[best, None], boxes[remaining])[0].nan_to_num(0)
        scores[remaining] *= (-iou * iou / sigma).exp() if method == "gaussian" else 1 - iou * (iou > iou_threshold)
        remaining = remaining[scores[remaining] >= min_score]
    index = torch.tensor(kept, dtype=torch.int64, device=boxes.device)
    return index, scores[index].to(result_dtype)
