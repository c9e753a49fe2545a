"""The replacements for mmcv's NMS."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastdet.integrations.recognition import Stock
from fastdet.ops.nms import batched_nms, nms


def plain_nms(
    helpers: Stock,
    boxes: Any,
    scores: Any,
    iou_threshold: float,
    offset: int = 0,
    score_threshold: float = 0,
    max_num: int = -1,
    idxs: Tensor | None = None,
    **_: Any,
) -> Any:
    if offset or not (helpers.serves() and isinstance(boxes, Tensor) and isinstance(scores, Tensor)):
        return NotImplemented
    kept = nms(boxes, scores, iou_threshold) if idxs is None else batched_nms(boxes, scores, idxs, iou_threshold)
    if score_threshold > 0:  # what lies below it can suppress nothing above it
        kept = kept[scores[kept] > score_threshold]
    kept = kept[:max_num] if max_num > 0 else kept
    return torch.cat([boxes[kept], scores[kept, None]], 1), kept


def nms_by_class(
    helpers: Stock,
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor,
    nms_cfg: Mapping[str, Any] | None,
    class_agnostic: bool,
    **_: Any,
) -> Any:
    options = dict(nms_cfg or {})
    kind, is_agnostic = options.pop("type", "nms"), options.pop("class_agnostic", class_agnostic)
    if len(boxes) >= options.pop("split_thr", 10000) and is_agnostic:  # from there it goes by class regardless
        return NotImplemented
    if (
        kind != "nms"
        or "iou_threshold" not in options
        or options.keys() - {"iou_threshold", "offset", "score_threshold", "max_num"}
    ):
        return NotImplemented
    return plain_nms(helpers, boxes, scores, idxs=None if is_agnostic else idxs, **options)
