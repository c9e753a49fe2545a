"""`postprocess` for a head that gives each class a box of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastdet.contract import postprocess as contract
from fastdet.contract.postprocess import Detections, Request
from fastdet.ops.nms import batched_nms


def select_detections(
    boxes: Tensor,  # [B, N, C or 1, 4]
    scores: Tensor,  # [B, N, C], probabilities; NaN for padding
    *,
    score_threshold: float = 0.01,
    iou_threshold: float = 0.65,
    max_detections: int | None = 300,
    class_agnostic: bool = False,
    multi_label: bool | None = None,
    classes: Sequence[int] | Tensor | int | None = None,
) -> Detections:
    wanted, multi_label = contract.class_list(classes), not class_agnostic if multi_label is None else multi_label
    options = score_threshold, iou_threshold, max_detections, class_agnostic, multi_label, wanted
    contract.check(Request(boxes[:, :, 0], scores, None, False, *options, "xyxy"))
    numbers = torch.arange(scores.shape[2], device=scores.device)
    passes = (scores >= score_threshold) & (boxes[..., 2:] > boxes[..., :2]).all(-1)
    if not multi_label:
        passes &= numbers == scores.argmax(2, keepdim=True)
    if wanted is not None:
        passes &= torch.isin(numbers, torch.tensor(wanted, dtype=torch.int64).to(numbers.device, non_blocking=True))

    def select(boxes: Tensor, scores: Tensor, passes: Tensor) -> tuple[Tensor, ...]:
        rois, labels = passes.nonzero().unbind(1)
        fields = boxes.expand(*scores.shape, 4)[rois, labels], scores[rois, labels], labels, rois
        kept = batched_nms(*fields[:2], labels * (not class_agnostic), iou_threshold)[:max_detections]
        return tuple(field[kept] for field in fields)

    images = list(map(select, boxes, scores, passes))
    slots = max(len(image[0]) for image in images) if max_detections is None else max_detections
    found = contract.empty_detections(numbers.new_empty(len(images)), slots)
    for field, parts, padding in zip(found, zip(*images, strict=True), (0, 0, -1, -1), strict=False):
        filled = pad_sequence(list(parts), batch_first=True, padding_value=padding)
        field.fill_(padding)[:, : filled.shape[1]] = filled
    return found._replace(counts=(found.labels >= 0).sum(1))
