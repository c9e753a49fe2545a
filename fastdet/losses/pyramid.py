"""What the losses over a feature pyramid, P3 to P7, share. Boxes are xyxy, in pixels."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastdet.contract.assignment import PerImage, check_predicted, pad_ground_truth
from fastdet.contract.common import shape_text
from fastdet.ops.iou import box_iou
from fastdet.reference.anchors import anchor_grid
from fastdet.reference.assignment import check_labels
from fastdet.reference.candidates import targets

STRIDES = (8, 16, 32, 64, 128)

Size = tuple[int, int]  # the images' height and width


class DenseLoss(NamedTuple):
    total: Tensor
    parts: dict[str, Tensor]  # float32 scalars, each weighted and normalised
    gt_index: Tensor  # [B, A] int64, -1 unless positive

    @classmethod
    def of(cls, gt_index: Tensor, /, **parts: Tensor) -> "DenseLoss":
        return cls(torch.stack(list(parts.values())).sum(), parts, gt_index)


class Truth(NamedTuple):
    """Padded, with at least one row. A box that takes no part is NaN, and has the label -1."""

    boxes: Tensor  # [B, G, 4] float32
    labels: Tensor  # [B, G] int64

    def boxes_at(self, gt_index: Tensor) -> Tensor:  # [B, A] -> [B, A, 4]; the background's mean nothing
        first_rows = torch.arange(len(gt_index), device=gt_index.device)[:, None] * self.boxes.shape[1]
        return (
            self.boxes.flatten(0, 1)
            .index_select(0, (gt_index.clamp(min=0) + first_rows).flatten())
            .view(*gt_index.shape, 4)
        )

    def labels_at(self, gt_index: Tensor) -> Tensor:
        return self.labels.gather(1, gt_index.clamp(min=0)).where(gt_index >= 0, -1)


def check_regression(pred_reg: Tensor, anchors: Tensor) -> None:
    if pred_reg.shape[-2:] != (anchors.shape[0], 4):
        expected = f"[B, {anchors.shape[0]}, 4] for images of this size"
        raise ValueError(f"pred_reg has shape {shape_text(pred_reg)} but must be {expected}")


def grid_for(pred_reg: Tensor, size: Size, offset: float = 0.5) -> Tensor:  # [A, 3]
    check_regression(pred_reg, points := anchor_grid(size, STRIDES, offset, pred_reg.device))
    return points


def checked_truth(
    pred_reg: Tensor, pred_cls: Tensor, anchors: Tensor, gt_boxes: PerImage, gt_labels: PerImage, **per_anchor: Tensor
) -> Truth:
    if pred_reg.dim() != 3 or not pred_reg.shape[0]:
        raise ValueError(f"pred_reg has shape {shape_text(pred_reg)} but must be [B, A, 4], with at least one image")
    for name, logits in per_anchor.items():
        if logits is None or logits.shape not in (pred_reg.shape[:2], (*pred_reg.shape[:2], 1)):
            found = "is None" if logits is None else f"has shape {shape_text(logits)}"
            raise ValueError(f"{name} {found} but must be {list(pred_reg.shape[:2])}: one logit for each anchor")
    boxes, labels, _ = pad_ground_truth(gt_boxes, gt_labels, pred_boxes=pred_reg)
    check_predicted(pred_reg, pred_cls, None, anchors, boxes, labels, None, "xyxy")
    check_labels(labels, pred_cls, waits=False)
    boxes = targets(boxes.detach().float().where(labels[..., None] >= 0, torch.nan), None, "xyxy")[0]
    labels = labels.long().where(~boxes[..., 0].isnan(), -1)
    return Truth(pad(boxes, (0, 0, 0, 1), value=torch.nan), pad(labels, (0, 1), value=-1))


def level_shapes(size: Size, strides: tuple[int, ...] = STRIDES) -> Iterator[tuple[int, int, int]]:
    """Give each level's stride, rows and columns."""
    return ((stride, -(-size[0] // stride), -(-size[1] // stride)) for stride in strides)


def level_sizes(size: Size, per_cell: int = 1, strides: tuple[int, ...] = STRIDES) -> list[int]:
    return [rows * columns * per_cell for _, rows, columns in level_shapes(size, strides)]


def cell_numbers(rows: int, columns: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Give them as x, [1, W], and y, [H, 1]: a test along each axis alone spares most of a G x A matrix."""
    numbers = torch.arange(max(rows, columns), dtype=torch.float32, device=device)
    return numbers[None, :columns], numbers[:rows, None]


def both(first: Tensor, second: Tensor) -> Tensor:
    """`&`, as bytes: on bools, the CPU does not vectorise it."""
    return first.byte() & second.byte()


def smallest_box(truth: Truth, size: Size, eligible: Callable[[int, int, int, Tensor], Tensor]) -> Tensor:  # [B, A]
    """Give each cell the smallest of its eligible boxes, or -1. Of equal ones, the first.

    `eligible(stride, rows, columns, sides)` gives [B, G, H, W], where `sides` is the boxes as [4, B, G, 1, 1].
    """
    sides, count = truth.boxes.permute(2, 0, 1)[..., None, None], truth.boxes.shape[1]
    order = (truth.boxes[..., 2:] - truth.boxes[..., :2]).prod(-1).argsort(dim=1, stable=True)
    dtype = torch.uint8 if count < 2**8 else torch.int16 if count < 2**15 else torch.int32
    priority = (count - order.argsort(1)).to(dtype)[..., None]
    levels = [(eligible(*shape, sides).flatten(2).to(dtype) * priority).amax(1) for shape in level_shapes(size)]
    return pad(order, (0, 1), value=-1).gather(1, count - torch.cat(levels, 1).long())


def sum_over(positive: Tensor, values: Tensor) -> Tensor:
    return values.where(positive, 0).sum()


def around(points: Tensor, distances: Tensor) -> Tensor:  # [A, 2 or more], [..., A, 4] -> [..., A, 4]
    """Turn the distances to the left, top, right and bottom into boxes."""
    return torch.addcmul(points[:, :2].repeat(1, 2), distances, _signs(distances))


def distances_to(points: Tensor, boxes: Tensor) -> Tensor:
    return (boxes - points[:, :2].repeat(1, 2)) * _signs(boxes)


def _signs(like: Tensor) -> Tensor:
    return torch.arange(4, device=like.device) // 2 * 2.0 - 1


def overlap(distances: Tensor, target_distances: Tensor, kind: str) -> Tensor:  # [B, A, 4] each -> [B, A]
    """Score boxes about the same points. Without the points' coordinates, small ones keep their precision."""
    signs = _signs(distances)
    return box_iou(distances * signs, target_distances * signs, kind=kind, aligned=True)


def log_iou_loss(distances: Tensor, target_distances: Tensor) -> Tensor:
    return -overlap(distances, target_distances, "iou").clamp(min=1e-6).log()


def centerness(distances: Tensor) -> Tensor:  # [B, A, 4] -> [B, A]
    left, top, right, bottom = distances.movedim(-1, 0).contiguous().unbind()
    return (left.minimum(right) / left.maximum(right) * (top.minimum(bottom) / top.maximum(bottom))).sqrt()
