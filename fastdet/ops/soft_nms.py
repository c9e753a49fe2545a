from typing import Any

import torch
from torch import Tensor

from fastdet import reference
from fastdet.backends import launcher
from fastdet.contract import soft_nms as contract
from fastdet.contract.common import working_dtype
from fastdet.ops.library import first_rows, register


def soft_nms(
    boxes: Tensor,  # [N, 4], xyxy
    scores: Tensor,  # [N]
    *,
    method: str = "gaussian",
    sigma: float = 0.5,
    iou_threshold: float = 0.3,
    min_score: float = 1e-3,
) -> tuple[Tensor, Tensor]:  # [K] int64, [K]
    """Keep the best box, lower the scores of those that it overlaps, and repeat.

    "gaussian" multiplies a score by exp(-IoU² / sigma); "linear" by 1 - IoU, where that is strictly above
    `iou_threshold`. A box is dropped once its score is below `min_score`, or NaN. Gives the kept indices and
    their new scores, best first; ties go to the lower index.
    """
    kept, new_scores = _op(boxes, scores, method, sigma, iou_threshold, min_score)
    return kept, new_scores


def _run(
    boxes: Tensor, scores: Tensor, method: str, sigma: float, iou_threshold: float, min_score: float
) -> tuple[Tensor, Tensor]:
    if not (launch := launcher(boxes.device, "soft_nms")):
        return reference.soft_nms(
            boxes, scores, method=method, sigma=sigma, iou_threshold=iou_threshold, min_score=min_score
        )
    total = contract.check(boxes, scores, method, sigma, iou_threshold, min_score)
    kept, new_scores = boxes.new_empty(total, dtype=torch.int64), boxes.new_empty(total, dtype=working_dtype(scores))
    count = kept.new_empty(1)
    options = method == "gaussian", sigma, iou_threshold, contract.rounded_like(scores, min_score)
    launch(boxes, scores, *options, kept, new_scores, count)
    size = int(count)
    return first_rows(kept, size), first_rows(new_scores, size)


def _fake(boxes: Tensor, scores: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    contract.check(boxes, scores, *options)
    size = torch.library.get_ctx().new_dynamic_size()
    return boxes.new_empty(size, dtype=torch.int64), boxes.new_empty(size, dtype=working_dtype(scores))


_op = register(
    "soft_nms(Tensor boxes, Tensor scores, str method, float sigma, float iou_threshold, float min_score) "
    "-> (Tensor, Tensor)",
    run=_run,
    fake=_fake,
    reads_on_host=True,
)
