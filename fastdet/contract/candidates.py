from torch import Tensor

from fastdet.contract.common import (
    BOX_FORMATS,
    check_anchors,
    check_box_rows,
    check_choice,
    check_counts,
    check_tensors,
)


def check_radius(center_radius: float) -> None:
    if not center_radius > 0:
        raise ValueError(f"center_radius is {center_radius} but must be above 0")


def check(anchors: Tensor, gt_boxes: Tensor, center_radius: float, box_format: str) -> None:
    check_choice("box_format", box_format, BOX_FORMATS)
    check_tensors(anchors=anchors, gt_boxes=gt_boxes)
    check_box_rows("gt_boxes", gt_boxes, "G")
    check_anchors(anchors)
    check_radius(center_radius)
    check_counts(anchors=anchors.shape[0], boxes=gt_boxes.shape[-2])
