from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from fastdet.backends import launcher
from fastdet.contract import postprocess as contract
from fastdet.contract.common import BOX_FORMATS, check_flag, one_per_anchor
from fastdet.contract.postprocess import Detections, Request
from fastdet.ops.library import register
from fastdet.ops.nms import batched_nms
from fastdet.reference.iou import to_corners
from fastdet.reference.postprocess import solve


def postprocess(
    pred_boxes: Tensor,  # [B, A, 4], decoded
    pred_cls: Tensor,  # [B, A, C]
    pred_obj: Tensor | None = None,  # [B, A] or [B, A, 1]
    *,
    from_logits: bool,
    score_threshold: float = 0.01,
    iou_threshold: float = 0.65,
    max_detections: int | None = 300,
    class_agnostic: bool = False,
    multi_label: bool = False,
    classes: Sequence[int] | Tensor | int | None = None,
    box_format: str = "xyxy",
) -> Detections:
    """Turn a batch of head outputs into detections: score, threshold, NMS within each class, and cap.

    score = cls · obj, kept from `score_threshold` up. An anchor offers its best class, or with `multi_label`
    each one; `classes` then keeps only those named. `box_format` is that of `pred_boxes`: results are xyxy.
    `from_logits` has no default, since a wrong guess would be silent. `max_detections=None` pads to the
    fullest image, and on a GPU waits for it. One image may leave out B everywhere.
    """
    check_flag("from_logits", from_logits)
    options = score_threshold, iou_threshold, max_detections, class_agnostic, multi_label, contract.class_list(classes)
    op = _uncapped_op if max_detections is None else _op
    return Detections(*op(pred_boxes, pred_cls, pred_obj, from_logits, *options, box_format))


def _run(*arguments: Any) -> Detections:
    request = Request(*arguments)
    pred_boxes, pred_cls, pred_obj = request[:3]
    detect, write = launcher(pred_boxes.device, "detect"), launcher(pred_boxes.device, "write_detections")
    if not (detect and write):
        return solve(request)
    contract.check(request)
    *batch, anchors, classes = pred_cls.shape
    slots, box_format = request.max_detections, BOX_FORMATS[request.box_format]
    most = anchors * (classes if request.multi_label else min(classes, 1))
    counts = pred_boxes.new_empty(size=batch, dtype=torch.int64)
    kept = counts.new_empty(*batch, most if slots is None else min(slots, most))
    detect(
        pred_boxes,
        pred_cls,
        one_per_anchor(pred_obj, pred_boxes),
        box_format,
        request.from_logits,
        request.score_threshold,
        request.iou_threshold,
        request.class_agnostic,
        request.multi_label,
        None if request.classes is None else _as_bits(request.classes),
        slots is None,
        kept.shape[-1],
        kept,
        counts,
    )
    if slots is None:
        sizes = counts.view(-1).tolist()
        for image in (image for image, size in enumerate(sizes) if size < 0):
            index = (image,) if batch else ()
            counts[index] = sizes[image] = _finish(request, pred_boxes[index], kept[index][: -sizes[image]])
        slots = max(sizes, default=0)
    result = contract.empty_detections(counts, slots)
    write(pred_boxes, kept, counts, classes, box_format, slots, *result[:4])
    return result


def _finish(request: Request, boxes: Tensor, candidates: Tensor) -> int:
    """Suppress an image that is too much for one CUDA block. The kept move to the front of `candidates`."""
    ranks = candidates.sort().values
    position, classes = ranks & 0x7FFFFFFF, request.pred_cls.shape[-1]  # see Detect in csrc/core/backend.h
    corners = to_corners(boxes.detach()[position // classes].float(), request.box_format)
    labels = position % (1 if request.class_agnostic else classes)
    kept = batched_nms(corners, torch.zeros_like(corners[:, 0]), labels, request.iou_threshold)  # ties go in order
    candidates[: len(kept)] = ranks[kept]
    return len(kept)


def _as_bits(classes: Sequence[int]) -> bytes:
    return sum(1 << label for label in set(classes)).to_bytes(max(classes, default=0) // 8 + 1, "little")


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    contract.check(request := Request(*arguments))
    slots = request.max_detections
    if slots is None:
        slots = cast(int, torch.library.get_ctx().new_dynamic_size())
    counts = request.pred_boxes.new_empty(request.pred_boxes.shape[:-2], dtype=torch.int64)
    return tuple(contract.empty_detections(counts, slots))


_SIGNATURE = (
    "(Tensor pred_boxes, Tensor pred_cls, Tensor? pred_obj, bool from_logits, float score_threshold, "
    "float iou_threshold, int? max_detections, bool class_agnostic, bool multi_label, int[]? classes, "
    "str box_format) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
# Two ops, so that torch.compile keeps only the one that waits out of its CUDA graphs.
_op = register(f"postprocess{_SIGNATURE}", run=_run, fake=_fake)
_uncapped_op = register(f"postprocess_uncapped{_SIGNATURE}", run=_run, fake=_fake, reads_on_host=True)
