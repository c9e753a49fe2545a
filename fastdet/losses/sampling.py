"""Two-stage detectors learn from a random few of their anchors and proposals. Shapes are fixed, so nothing waits."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdet.losses.positives import rows_at
from fastdet.losses.pyramid import Truth
from fastdet.ops.max_iou import max_iou_assign

ROIS, POSITIVE_ROIS = 512, 128  # at most, in an image
SMALLEST_CHUNK = 16

Random = torch.Generator | None


def uniform(shape: tuple[int, ...], device: torch.device, random: Random) -> Tensor:
    return torch.rand(shape, dtype=torch.float32, device=device, generator=random)


def choose(foreground: Tensor, ignored: Tensor, count: int, positives: int, random: Random) -> tuple[Tensor, Tensor]:
    """Of [B, N], give up to `count` places: at most `positives` positives, then negatives. Also which are filled."""
    keys, total = uniform(ignored.shape, ignored.device, random), ignored.shape[1]
    lucky, places = keys.where(foreground, -1).topk(min(positives, total))
    keys.masked_fill_(foreground | ignored, -1).scatter_reduce_(1, places, (lucky + 2).where(lucky >= 0, -1), "amax")
    keys, places = keys.topk(min(count, total))
    return places, keys >= 0


class Sample(NamedTuple):
    """Each image's RoIs, with the positives first."""

    boxes: Tensor  # [B, S, 4], NaN in an empty slot
    gt_index: Tensor  # [B, S], -1 unless positive
    is_truth: Tensor  # [B, S]: an object's own box

    def positives(self) -> "Sample":
        boxes, gt_index, is_truth = (field[:, :POSITIVE_ROIS] for field in self)
        return Sample(boxes.where(gt_index[..., None] >= 0, torch.nan), gt_index, is_truth)


def sample_rois(proposals: Tensor, truth: Truth, iou: float, low_quality: bool, random: Random) -> Sample:
    """Proposals are [B, N, 4], padded with NaN. The objects' own boxes join them, so that there are positives."""
    low_quality_iou = iou if low_quality else None
    matched = max_iou_assign(proposals, *truth, positive_iou=iou, negative_iou=iou, low_quality_iou=low_quality_iou)
    is_object, objects = truth.labels >= 0, truth.labels.shape[1]
    gt_index = torch.cat([torch.arange(objects, device=proposals.device).where(is_object, -1), matched.gt_index], 1)
    places, filled = choose(gt_index >= 0, torch.cat([~is_object, matched.ignored], 1), ROIS, POSITIVE_ROIS, random)
    boxes = rows_at(torch.cat([truth.boxes, proposals], 1), places).where(filled[..., None], torch.nan)
    return Sample(boxes, gt_index.gather(1, places).where(filled, -1), places < objects)


def _may_count(values: Tensor) -> bool:
    """On another device, counting would mean waiting for it."""
    return values.is_cpu


class Rois(NamedTuple):
    """A batch's boxes in one list. Only the CPU drops the empty slots."""

    places: Tensor  # [R], into the flattened [B, S]
    images: Tensor  # [R]
    boxes: Tensor  # [R, 4], 0 in an empty slot
    filled: Tensor  # [R] bool

    @staticmethod
    def of(boxes: Tensor) -> "Rois":  # [B, S, 4], padded with NaN
        flat = boxes.flatten(0, 1)
        filled = flat.isfinite().all(1)
        places = filled.nonzero()[:, 0] if _may_count(flat) else torch.arange(len(flat), device=flat.device)
        return Rois(places, places // max(boxes.shape[1], 1), flat.where(filled[:, None], 0)[places], filled[places])

    def only(self, chosen: Tensor) -> "Rois":  # indices, or [R] bool
        return Rois._make(field[chosen] for field in self)

    def chunks(self, size: int) -> list["Rois"]:
        """Split them. Off the CPU, repeats fill the last chunk to a power of two, since cuDNN plans for each shape."""
        rois, count = self, len(self.places)
        if (rest := count % size) and not _may_count(self.boxes):
            last_size = min(max(1 << (rest - 1).bit_length(), SMALLEST_CHUNK), size)
            rois = self.only(torch.arange(count - rest + last_size, device=self.boxes.device).clamp(max=count - 1))
        return [Rois._make(fields) for fields in zip(*(field.split(size) for field in rois), strict=True)]

    def take(self, values: Tensor) -> Tensor:  # [B, S, ...] -> [R, ...]
        return values.flatten(0, 1)[self.places]

    def spread(self, values: Tensor, like: Tensor) -> Tensor:  # [R, ...], [B, S, ...] -> [B, S, ...], padded with NaN
        padded = values.new_full((like.shape[0] * like.shape[1], *values.shape[1:]), torch.nan)
        padded[self.places] = values.where(self.filled.view(-1, *[1] * (values.dim() - 1)), torch.nan)
        return padded.view(*like.shape[:2], *values.shape[1:])

    def mean(self, values: Tensor) -> Tensor:  # [R] -> []
        return values.where(self.filled, 0).sum() / self.filled.sum().clamp(min=1)
