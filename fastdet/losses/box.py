from torch import Tensor

from fastdet.contract.common import check_choice
from fastdet.contract.yolox_loss import BOX_LOSSES
from fastdet.ops.iou import box_iou


def box_loss(
    pred_boxes: Tensor,  # [..., N, 4]
    target_boxes: Tensor,  # [..., N, 4]
    *,
    kind: str = "iou",
    box_format: str = "xyxy",
) -> Tensor:  # [..., N]
    """Give 1 - `kind` for each box and its target: "iou", "giou", "diou", "ciou", or YOLOX's "iou_squared"."""
    check_choice("kind", kind, BOX_LOSSES)
    score = box_iou(pred_boxes, target_boxes, kind=kind.removesuffix("_squared"), aligned=True, box_format=box_format)
    return 1 - (score.square() if kind == "iou_squared" else score)
