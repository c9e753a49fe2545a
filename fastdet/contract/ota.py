from torch import Tensor

from fastdet.contract.assignment import check_predicted, check_weight
from fastdet.contract.candidates import check_radius
from fastdet.contract.dynamic_k import check_topk

ALPHA, GAMMA = 0.25, 2.0  # of the focal loss in the cost
LEAST_IOU = 1e-7


def check(
    tensors: tuple[Tensor, ...],
    box_format: str,
    center_radius: float,
    topk: int,
    iou_weight: float,
    epsilon: float,
    iterations: int,
) -> None:
    check_radius(center_radius)
    check_topk(topk)
    check_weight("iou_weight", iou_weight)
    if not 0.01 <= epsilon <= 100:
        raise ValueError(f"epsilon is {epsilon} but must be from 0.01 to 100")
    if not 1 <= iterations <= 1000:
        raise ValueError(f"iterations is {iterations} but must be from 1 to 1000")
    pred_boxes, pred_cls, anchors, gt_boxes, gt_labels = tensors
    check_predicted(pred_boxes, pred_cls, None, anchors, gt_boxes, gt_labels, None, box_format)
