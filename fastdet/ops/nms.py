import torch
from torch import Tensor

from fastdet.backends import launcher
from fastdet.contract import nms as contract
from fastdet.contract.nms import NMS_KINDS
from fastdet.ops.library import first_rows, register
from fastdet.reference.nms import greedy, score_order


def nms(
    boxes: Tensor,  # [N, 4], xyxy
    scores: Tensor,  # [N]
    iou_threshold: float,
    *,
    kind: str = "iou",
) -> Tensor:  # [K] int64
    """Give the indices of the boxes that greedy NMS keeps, best first.

    A box is suppressed by a kept one whose `kind` ("iou" or "diou") with it is strictly above the threshold.
    Ties go to the lower index, and NaN scores rank last. Empty, inverted and non-finite boxes are kept and
    suppress nothing.
    """
    kept: Tensor = _op(boxes, scores, None, iou_threshold, kind)
    return kept


def batched_nms(
    boxes: Tensor,  # [N, 4], xyxy
    scores: Tensor,  # [N]
    idxs: Tensor,  # [N], each box's class: any values
    iou_threshold: float,
    *,
    kind: str = "iou",
) -> Tensor:  # [K] int64
    """Like `nms`, but only boxes of one class suppress each other. The result is best first across classes."""
    contract.check_has_classes(idxs)
    kept: Tensor = _op(boxes, scores, idxs, iou_threshold, kind)
    return kept


def _run(boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float, kind: str) -> Tensor:
    total = contract.check(boxes, scores, idxs, iou_threshold, kind)
    if idxs is not None:
        idxs = contract.as_integers(idxs)
    if not (launch := launcher(boxes.device, "nms")):
        return greedy(boxes, scores, idxs, iou_threshold, kind)
    kept = boxes.new_empty(total, dtype=torch.int64)
    count = kept.new_empty(1)
    launch(boxes, scores, idxs, lambda: score_order(scores), iou_threshold, NMS_KINDS[kind], kept, count)
    return first_rows(kept, int(count))


def _fake(boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float, kind: str) -> Tensor:
    contract.check(boxes, scores, idxs, iou_threshold, kind)
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


_op = register(
    "nms(Tensor boxes, Tensor scores, Tensor? idxs, float iou_threshold, str kind) -> Tensor",
    run=_run,
    fake=_fake,
    reads_on_host=True,
)
