"""Inputs for simota_assign, generated or loaded: for the demo, the tests and the benchmarks."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdet.reference.anchors import anchor_grid

STRIDES = (8, 16, 32)
NPZ_ARRAYS = ("pred_boxes", "cls_logits", "obj_logits", "anchors", "gt_boxes", "gt_labels")


class Scene(NamedTuple):
    """simota_assign's positional arguments: xyxy boxes, and logits."""

    pred_boxes: Tensor  # [B, A, 4]
    pred_cls: Tensor  # [B, A, C]
    pred_obj: Tensor  # [B, A]
    anchors: Tensor  # [A, 3]
    gt_boxes: Tensor  # [B, G, 4]
    gt_labels: Tensor  # [B, G]

    def to(self, device: torch.device | str) -> "Scene":
        return Scene(*(tensor.to(device) for tensor in self))


def load(path: Path) -> Scene:
    """Read the arrays that NPZ_ARRAYS names."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
        if missing := [name for name in NPZ_ARRAYS if name not in arrays]:
            raise ValueError(f"it has no array named {', '.join(missing)}")
        return Scene(*(torch.from_numpy(arrays[name]) for name in NPZ_ARRAYS))


def generate(
    *, images: int = 8, size: int = 640, classes: int = 80, boxes: int = 30, trained: bool = True, seed: int = 0
) -> Scene:
    """Make random boxes, and the outputs that a YOLOX head might give for them, trained or as initialised."""
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape: int) -> Tensor:
        return torch.randn(images, *shape, generator=generator)

    # Sides are log-normal, and shrink as the image fills up.
    typical_side = size * 0.08 * min(1, math.sqrt(100 / max(boxes, 1)))
    sides = (typical_side * (noise(boxes, 1) * 0.9 + noise(boxes, 2) * 0.35).exp()).clamp(2, size)
    low = torch.rand(images, boxes, 2, generator=generator) * (size - sides)
    gt_boxes = torch.cat([low, low + sides], dim=-1)
    gt_labels = torch.randint(classes, (images, boxes), generator=generator)

    anchors = anchor_grid((size, size), STRIDES)
    count, points, strides = len(anchors), anchors[:, :2], anchors[:, 2:]
    if trained:
        centers, sizes = points + strides * noise(count, 2) * 0.5, strides * (1 + noise(count, 2) * 0.5).exp()
        pred_cls, pred_obj = noise(count, classes).sub_(5.5), noise(count) * 1.5 - 7
    else:
        centers, sizes = points + strides * (noise(count, 2) * 0.05 - 0.5), strides * (noise(count, 2) * 0.05).exp()
        pred_cls, pred_obj = noise(count, classes).mul_(0.05).sub_(4.6), noise(count) * 0.05 - 4.6
    pred_boxes = torch.cat([centers - sizes / 2, centers + sizes / 2], dim=-1)

    if trained and boxes:
        owner = torch.stack([_owners(image_boxes, size) for image_boxes in gt_boxes])
        image, anchor = (owner >= 0).nonzero().unbind(1)
        box = owner[image, anchor]
        error = noise(count, 4)[image, anchor] * 0.12 * sides[image, box].repeat(1, 2)
        pred_boxes[image, anchor] = gt_boxes[image, box] + error
        pred_cls[image, anchor, gt_labels[image, box]] += 6
        pred_obj[image, anchor] += 5
    return Scene(pred_boxes, pred_cls, pred_obj, anchors, gt_boxes, gt_labels)


def anchor_boxes(anchors: Tensor, scale: float = 8) -> Tensor:
    """ATSS's: a square of `scale` strides about each point."""
    half = anchors[:, 2:3] * scale / 2
    return torch.cat([anchors[:, :2] - half, anchors[:, :2] + half], -1)


def level_sizes(anchors: Tensor) -> list[int]:
    """Count the anchors of each stride, finest first."""
    return anchors[:, 2].unique(return_counts=True)[1].tolist() or [0]


def _owners(boxes: Tensor, size: int) -> Tensor:
    """Give each anchor the smallest box that touches its cell, or -1."""
    order = (boxes[:, 2:] - boxes[:, :2]).prod(1).argsort(descending=True)
    levels = []
    for stride in STRIDES:
        cells = np.full((math.ceil(size / stride),) * 2, -1)
        for box, (x1, y1, x2, y2) in zip(order.tolist(), (boxes[order] // stride).long().tolist(), strict=True):
            cells[y1 : y2 + 1, x1 : x2 + 1] = box
        levels.append(torch.from_numpy(cells).flatten())
    return torch.cat(levels)
