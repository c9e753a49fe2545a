from torch import Tensor

from fastdet.contract.common import BOX_FORMATS, check_box_rows, check_choice, check_counts, check_tensors, shape_text


def check(anchors: Tensor, gt_boxes: Tensor, center_radius: float, box_format: str) -> None:
    check_choice("box_format", box_format, BOX_FORMATS)
    check_tensors(anchors=anchors, gt_boxes=gt_boxes)
    check_box_rows("gt_boxes", gt_boxes, "G")
    if anchors.dim() != 2 or anchors.shape[1] not in (3, 4):
        raise ValueError(
            f"anchors has shape {shape_text(anchors)} but must be [A, 3] (x, y, stride), as anchor_grid gives it, "
            "or [A, 4] (x, y, stride_x, stride_y)"
        )
    if not center_radius > 0:
        raise ValueError(f"center_radius is {center_radius} but must be above 0")
    check_counts(anchors=anchors.shape[0], boxes=gt_boxes.shape[-2])
