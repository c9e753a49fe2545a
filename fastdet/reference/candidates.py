import torch
from torch import Tensor

from fastdet.contract import candidates as contract
from fastdet.reference.iou import to_corners


def candidate_masks(
    anchors: Tensor,  # [A, 3] or [A, 4]
    gt_boxes: Tensor,  # [B, G, 4]
    *,
    center_radius: float = 2.5,
    box_format: str = "xyxy",
) -> tuple[Tensor, Tensor]:  # [B, G, A] each
    """See `fastdet.candidate_masks`."""
    contract.check(anchors, gt_boxes, center_radius, box_format)
    return masks(anchors, *targets(gt_boxes, None, box_format), center_radius)


def targets(gt_boxes: Tensor, gt_centers: Tensor | None, box_format: str) -> tuple[Tensor, Tensor]:
    """Give the boxes' corners and centres: all NaN for one that takes no part."""
    corners = to_corners(gt_boxes.float(), box_format)
    low, high = corners[..., :2], corners[..., 2:]
    if gt_centers is None:
        gt_centers = gt_boxes[..., :2] if box_format == "cxcywh" else (low + high) / 2
    centers = gt_centers.float()
    valid = ((low < high) & low.isfinite() & high.isfinite() & centers.isfinite()).all(-1, keepdim=True)
    return corners.where(valid, torch.nan), centers.where(valid, torch.nan)


def masks(anchors: Tensor, corners: Tensor, centers: Tensor, center_radius: float) -> tuple[Tensor, Tensor]:
    x, y = anchors[:, 0].float(), anchors[:, 1].float()  # [A]
    reach = anchors[:, 2:].float() * center_radius
    x1, y1, x2, y2 = corners.unsqueeze(-2).unbind(-1)  # [B, G, 1]
    center_x, center_y = centers.unsqueeze(-2).unbind(-1)
    in_box = (x > x1) & (x < x2) & (y > y1) & (y < y2)
    in_center = ((x - center_x).abs() < reach[:, 0]) & ((y - center_y).abs() < reach[:, -1])
    return in_box.contiguous(), in_center.contiguous()
