from collections.abc import Sequence

import torch
from torch import Tensor

from fastdet.contract import postprocess as contract
from fastdet.contract.common import check_flag, widest_dtype
from fastdet.contract.postprocess import Detections, ImageDetections, Request
from fastdet.reference.iou import to_corners
from fastdet.reference.nms import greedy


def postprocess(
    pred_boxes: Tensor,  # [B, A, 4]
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
    """See `fastdet.postprocess`."""
    check_flag("from_logits", from_logits)
    options = score_threshold, iou_threshold, max_detections, class_agnostic, multi_label, contract.class_list(classes)
    return solve(Request(pred_boxes, pred_cls, pred_obj, from_logits, *options, box_format))


@torch.no_grad()
def solve(request: Request) -> Detections:
    contract.check(request)
    batch = request.pred_boxes.shape[:-2]
    indices = [(image,) for image in range(batch[0])] if batch else [()]
    images = [_detect(request, index) for index in indices]
    counts = [len(image.scores) for image in images]
    slots = max(counts, default=0) if request.max_detections is None else request.max_detections
    result = contract.empty_detections(request.pred_boxes.new_tensor(counts, dtype=torch.int64).view(batch), slots)
    for index, image in zip(indices, images, strict=True):
        for field, values, padding in zip(result[:4], image, (0, 0, -1, -1), strict=True):
            field[index].fill_(padding)[: len(values)] = values
    return result


def _detect(request: Request, image: tuple[int, ...]) -> ImageDetections:
    def probability(scores: Tensor) -> Tensor:
        scores = scores.float().to(widest_dtype(scores.device))
        return scores.sigmoid() if request.from_logits else scores.clamp(0, 1)

    boxes, cls = to_corners(request.pred_boxes[image].float(), request.box_format), request.pred_cls[image].float()
    scores = probability(cls)  # [A, C]
    if request.pred_obj is not None:
        scores = scores * probability(request.pred_obj[image].reshape(-1, 1))
    scores = scores.float()

    passes = (scores >= request.score_threshold) & boxes.isfinite().all(-1, keepdim=True)
    if not request.multi_label and cls.numel():
        is_highest = cls == cls.where(~cls.isnan(), -torch.inf).amax(-1, keepdim=True)
        passes &= is_highest & (is_highest.cumsum(-1) == 1)
    if request.classes is not None:
        passes &= torch.tensor([label in request.classes for label in range(cls.shape[-1])]).to(passes)
    anchor, label = passes.nonzero().unbind(-1)
    found = boxes[anchor], scores[anchor, label], label, anchor
    idxs = None if request.class_agnostic else label
    kept = greedy(*found[:2], idxs, request.iou_threshold, "iou", request.max_detections)
    return ImageDetections(*(field[kept] for field in found))
