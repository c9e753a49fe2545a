from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdet.contract.common import (
    BOX_FORMATS,
    check_choice,
    check_counts,
    check_fraction,
    check_predictions,
    check_tensors,
)

MOST_NAMED_CLASSES = 24576  # kMostNamedClasses in csrc/core/postprocess.h


class ImageDetections(NamedTuple):
    """One image's N detections, best first."""

    boxes: Tensor  # [N, 4] float32, xyxy
    scores: Tensor  # [N] float32
    labels: Tensor  # [N] int64
    anchor_index: Tensor  # [N] int64


class Detections(NamedTuple):
    """Each image's detections, best first, padded to D. An input without B gives fields without it."""

    boxes: Tensor  # [B, D, 4] float32, xyxy; padding is 0
    scores: Tensor  # [B, D] float32; padding is 0
    labels: Tensor  # [B, D] int64; padding is -1
    anchor_index: Tensor  # [B, D] int64; padding is -1
    counts: Tensor  # [B] int64

    def unpadded(self) -> list[ImageDetections]:
        """Give views of each image's own detections. On a GPU this waits for `counts`."""
        fields = [field if self.counts.dim() else field[None] for field in self[:4]]
        return [
            ImageDetections(*(field[image, :count] for field in fields))
            for image, count in enumerate(self.counts.reshape(-1).tolist())
        ]


class Request(NamedTuple):
    """postprocess's arguments."""

    pred_boxes: Tensor
    pred_cls: Tensor
    pred_obj: Tensor | None
    from_logits: bool
    score_threshold: float
    iou_threshold: float
    max_detections: int | None
    class_agnostic: bool
    multi_label: bool
    classes: Sequence[int] | None
    box_format: str


def class_list(classes: Sequence[int] | Tensor | int | None) -> list[int] | None:
    if classes is None:
        return None
    given = classes.tolist() if isinstance(classes, Tensor | np.ndarray | np.generic) else classes
    labels = list(given) if isinstance(given, Iterable) else [given]
    for label in labels:
        if isinstance(label, bool) or not isinstance(label, int | np.integer):
            raise ValueError(f"classes holds {label!r}; list the integer labels to keep, not a mask or names")
    return [int(label) for label in labels]


def check(request: Request) -> None:
    check_choice("box_format", request.box_format, BOX_FORMATS)
    check_fraction("score_threshold", request.score_threshold)
    check_fraction("iou_threshold", request.iou_threshold)
    if request.max_detections is not None and request.max_detections < 0:
        raise ValueError(f"max_detections is {request.max_detections} but must be 0 or more, or None for no cap")
    check_tensors(pred_boxes=request.pred_boxes, pred_cls=request.pred_cls, pred_obj=request.pred_obj)
    check_predictions(*request[:3])
    *_, anchors, classes = request.pred_cls.shape
    check_counts(**{"class scores in an image": anchors * classes, "detections": request.max_detections or 0})
    for label in request.classes or ():
        if not 0 <= label < classes:
            raise ValueError(f"classes holds {label} but pred_cls has {classes} classes, numbered from 0")
        if label >= MOST_NAMED_CLASSES:
            raise ValueError(
                f"classes holds {label}, and the limit is {MOST_NAMED_CLASSES - 1}; slice pred_cls instead"
            )


def empty_detections(counts: Tensor, slots: int) -> Detections:
    labels = counts.new_empty(*counts.shape, slots)
    scores = torch.empty_like(labels, dtype=torch.float32)
    return Detections(scores.new_empty(*scores.shape, 4), scores, labels, torch.empty_like(labels), counts)
