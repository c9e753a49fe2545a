from torch import Tensor
from torch.nn.functional import pad

from fastdet.contract import max_iou as contract
from fastdet.contract.assignment import PerImage, pad_ground_truth
from fastdet.contract.common import check_flag
from fastdet.contract.max_iou import IouAssignment, Problem
from fastdet.reference.assignment import (
    assignment_of,
    ground_truth,
    highest_box,
    index_of,
    pooled_iou,
    solve_each_image,
)
from fastdet.reference.dynamic_k import cheapest


def max_iou_assign(
    anchor_boxes: Tensor,  # [A, 4], or [B, A, 4] such as proposals
    gt_boxes: PerImage,  # [B, G, 4], or a list of [Gi, 4]
    gt_labels: PerImage,  # [B, G], or a list of [Gi]; a negative label pads
    *,
    box_format: str = "xyxy",
    positive_iou: float = 0.5,
    negative_iou: float | tuple[float, float] = 0.4,
    low_quality_iou: float | None = 0.0,
    all_ties: bool = True,
    valid: Tensor | None = None,  # [B, A] bool; False leaves an anchor out
) -> IouAssignment:
    """See `fastdet.max_iou_assign`."""
    check_flag("all_ties", all_ties)
    truth = pad_ground_truth(gt_boxes, gt_labels, anchor_boxes=anchor_boxes)[:2]
    options = box_format, positive_iou, *contract.negative_range(negative_iou), low_quality_iou, all_ties
    return solve(Problem._make((anchor_boxes, *truth, valid, *options)))


def solve(problem: Problem) -> IouAssignment:
    return solve_each_image(problem, contract.allocate(problem), _solve_image)


def _solve_image(image: Problem) -> IouAssignment:
    usable, iou = pooled_iou(ground_truth(image)[0], image.anchor_boxes, image.valid, image.box_format)
    highest = pad(iou, (0, 0, 1, 0)).amax(0)
    gt_index = index_of(highest_box(iou, (iou > 0) & (iou >= image.positive_iou)))
    if image.low_quality_iou is not None:
        best = iou == pad(iou, (1, 0)).amax(-1, keepdim=True) if image.all_ties else cheapest(-iou, 1)
        claimant = index_of(best & (iou > 0) & (iou >= image.low_quality_iou))
        gt_index = claimant.where(claimant >= 0, gt_index)
    negative = usable & (highest >= image.negative_low) & (highest < image.negative_high)
    return IouAssignment(*assignment_of(image, gt_index, highest)[:4], (gt_index < 0) & ~negative)
