"""What instance masks are learned from."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, pad

from fastdet.contract.common import check_shape, shape_text
from fastdet.losses.pyramid import Size, Truth
from fastdet.losses.sampling import Rois

SEMANTIC_STRIDE, STUFF_CLASSES = 8, 183  # the latter as COCO-Stuff has them


class Masks(NamedTuple):
    """The objects' masks, in the order of their boxes. A small patch around each spares objects x image area."""

    patches: Tensor  # [B, G, h, w], 1 on the object and 0 off it
    frames: Tensor | None = None  # [B, G, 4] xyxy, what each patch covers, or NaN for no mask; by default the image
    semantic: Tensor | None = None  # [B, H / 8, W / 8] rounded up: the class of every eighth pixel, or -1


def checked_masks(masks: Masks, truth: Truth, size: Size) -> Masks:
    """Give them with frames, and with as many rows as `truth`."""
    (images, rows), (patches, frames, semantic) = truth.labels.shape, masks
    if not isinstance(patches, Tensor):
        raise ValueError(f"the masks' patches are a {type(patches).__name__}; pad them into one tensor, [B, G, h, w]")
    if patches.dim() != 4 or patches.shape[:2] != (images, rows - 1):
        raise ValueError(
            f"the masks' patches have shape {shape_text(patches)} but must be [{images}, {rows - 1}, h, w]"
        )
    if frames is None:
        frames = torch.stack([torch.full_like(truth.boxes[:, 1:, 0], side) for side in (0, 0, *size[::-1])], -1)
    check_shape("the masks' frames", frames, (images, rows - 1, 4), "one box for each patch")
    if semantic is not None:
        cells = (-(-side // SEMANTIC_STRIDE) for side in size)
        check_shape("the semantic map", semantic, (images, *cells), "a class for every eighth pixel")
    patches = pad(patches, (0, 0, 0, 0, 0, 1)).bool().float()
    return Masks(patches, pad(frames.float(), (0, 0, 0, 1), value=torch.nan), semantic)


def mask_targets(masks: Masks, rois: Rois, gt_index: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Give each RoI's object as it sees it, [R, side, side], and whether that has a mask."""
    from torchvision.ops import roi_align  # it takes seconds, and most models do without

    assert masks.frames is not None, "they are checked"
    _, objects, height, width = masks.patches.shape
    rows = rois.images * objects + gt_index.clamp(min=0)
    frames = masks.frames.flatten(0, 1)[rows]
    scales = torch.stack([width / (frames[:, 2] - frames[:, 0]), height / (frames[:, 3] - frames[:, 1])], 1)
    boxes = (rois.boxes - frames[:, :2].repeat(1, 2)) * scales.repeat(1, 2)
    is_known = boxes.isfinite().all(1) & rois.filled
    regions = torch.cat([rows[:, None], boxes.where(is_known[:, None], 0)], 1)
    return roi_align(masks.patches.flatten(0, 1)[:, None], regions, side, aligned=True)[:, 0] >= 0.5, is_known


def mask_loss(logits: Tensor, masks: Masks, rois: Rois, gt_index: Tensor) -> Tensor:  # logits: [R, side, side]
    targets, is_known = mask_targets(masks, rois, gt_index, logits.shape[-1])
    misses = binary_cross_entropy_with_logits(logits.float(), targets.float(), reduction="none")
    return rois._replace(filled=is_known).mean(misses.mean((1, 2)))


def semantic_loss(logits: Tensor, semantic: Tensor) -> Tensor:  # [B, K, h, w], at least as large as the map
    """A cell without a class counts in the mean, as 0."""
    logits = logits[:, :, : semantic.shape[1], : semantic.shape[2]].float()
    return cross_entropy(logits, semantic.long(), ignore_index=-1, reduction="none").mean()
