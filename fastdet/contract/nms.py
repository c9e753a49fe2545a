import torch
from torch import Tensor

from fastdet.contract.common import check_choice, check_counts, check_fraction, check_shape, check_tensors, shape_text
from fastdet.contract.iou import IOU_KINDS

NMS_KINDS = {kind: IOU_KINDS[kind] for kind in ("iou", "diou")}


def check_scored_boxes(boxes: Tensor, scores: Tensor, iou_threshold: float) -> int:
    """Return their number."""
    check_fraction("iou_threshold", iou_threshold)
    check_tensors(boxes=boxes, scores=scores)
    shape = boxes.shape
    if len(shape) != 2 or shape[1] != 4:
        raise ValueError(f"boxes has shape {shape_text(boxes)} but must be [N, 4], as xyxy; postprocess takes a batch")
    check_shape("scores", scores, (shape[0],), "one score for each box")
    check_counts(boxes=shape[0])
    return shape[0]


def check(boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float, kind: str) -> int:
    """Return the number of boxes."""
    check_choice("kind", kind, NMS_KINDS)
    count = check_scored_boxes(boxes, scores, iou_threshold)
    if idxs is not None:
        check_tensors(boxes=boxes, idxs=idxs)
        check_shape("idxs", idxs, (count,), "one class for each box")
    return count


def check_has_classes(idxs: Tensor | None) -> None:
    if idxs is None:
        raise ValueError("idxs is None; give each box's class, or call nms")


def as_integers(idxs: Tensor) -> Tensor:
    """Float classes, as sliced from a detection tensor, are compared by value through their bits."""
    if not idxs.is_floating_point():
        return idxs
    idxs = idxs + 0.0  # -0 becomes +0
    return idxs.view(torch.int64) if idxs.dtype is torch.float64 else idxs.float().view(torch.int32)
