import torch
from torch import Tensor

from fastdet import reference
from fastdet.backends import launcher
from fastdet.contract import candidates as contract
from fastdet.contract.common import BOX_FORMATS
from fastdet.ops.library import register


def candidate_masks(
    anchors: Tensor,  # [A, 3] as x, y, stride; or [A, 4] as x, y, stride_x, stride_y
    gt_boxes: Tensor,  # [B, G, 4] or [G, 4]
    *,
    center_radius: float = 2.5,
    box_format: str = "xyxy",
) -> tuple[Tensor, Tensor]:  # [B, G, A] bool each
    """Tell which anchors lie in each box, and which within `center_radius` strides of its centre.

    Both tests are strict: a point on an edge is outside. An empty, inverted or non-finite box has neither.
    """
    in_box, in_center = _op(anchors, gt_boxes, center_radius, box_format)
    return in_box, in_center


def _allocate(anchors: Tensor, gt_boxes: Tensor, center_radius: float, box_format: str) -> tuple[Tensor, Tensor]:
    contract.check(anchors, gt_boxes, center_radius, box_format)
    in_box = anchors.new_empty((*gt_boxes.shape[:-1], anchors.shape[0]), dtype=torch.bool)
    return in_box, torch.empty_like(in_box)


def _run(anchors: Tensor, gt_boxes: Tensor, center_radius: float, box_format: str) -> tuple[Tensor, Tensor]:
    if not (launch := launcher(anchors.device, "candidate_masks")):
        return reference.candidate_masks(anchors, gt_boxes, center_radius=center_radius, box_format=box_format)
    masks = _allocate(anchors, gt_boxes, center_radius, box_format)
    launch(anchors, gt_boxes, center_radius, BOX_FORMATS[box_format], *masks)
    return masks


_op = register(
    "candidate_masks(Tensor anchors, Tensor gt_boxes, float center_radius, str box_format) -> (Tensor, Tensor)",
    run=_run,
    fake=_allocate,
)
