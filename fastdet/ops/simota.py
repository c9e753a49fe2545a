from typing import Any

from torch import Tensor

from fastdet.backends import launcher
from fastdet.contract import simota as contract
from fastdet.contract.common import BOX_FORMATS, check_flag, one_per_anchor
from fastdet.contract.simota import CANDIDATE_RULES, Assignment, PerImage, Problem
from fastdet.ops.library import register
from fastdet.reference.simota import solve


def simota_assign(
    pred_boxes: Tensor,  # [B, A, 4], decoded
    pred_cls: Tensor,  # [B, A, C]
    pred_obj: Tensor | None,  # [B, A] or [B, A, 1]
    anchors: Tensor,  # [A, 3] as x, y, stride; or [A, 4] as x, y, stride_x, stride_y
    gt_boxes: PerImage,  # [B, G, 4], or a list of [Gi, 4]
    gt_labels: PerImage,  # [B, G], or a list of [Gi]; a negative label pads
    *,
    box_format: str = "xyxy",
    from_logits: bool = True,
    candidates: str = "box_or_center",
    center_radius: float | None = None,
    gt_centers: PerImage | None = None,  # [B, G, 2], in place of the boxes' centres
    topk: int = 10,
    iou_weight: float = 3.0,
    cls_weight: float = 1.0,
) -> Assignment:
    """Choose the anchors that learn each ground-truth box, by SimOTA, for a whole batch.

    `candidates="box_or_center"` is the rule of the YOLOX paper, YOLOX 0.3.0 and MMDetection, and `"center"`
    that of today's YOLOX; `center_radius` defaults to their 2.5 and 1.5 strides. `box_format` applies to the
    predictions, the ground truth and the result. One image may leave out B everywhere. Ties go to the lower
    index, and nothing has a gradient. docs/ops.md gives the exact rules.
    """
    check_flag("from_logits", from_logits)
    truth = contract.pad_ground_truth(pred_boxes, gt_boxes, gt_labels, gt_centers)
    radius = contract.radius_or_default(center_radius, candidates)
    options = box_format, from_logits, candidates, radius, topk, iou_weight, cls_weight
    return Assignment(*_op(pred_boxes, pred_cls, pred_obj, anchors, *truth, *options))


def _allocate(problem: Problem) -> Assignment:
    contract.check(problem)
    return contract.empty_assignment(problem)


def _run(*arguments: Any) -> Assignment:
    problem = Problem(*arguments)
    if not (launch := launcher(problem.pred_boxes.device, "simota_assign")):
        return solve(problem)
    result = _allocate(problem)
    launch(
        problem.pred_boxes,
        problem.pred_cls,
        one_per_anchor(problem.pred_obj, problem.pred_boxes),
        problem.anchors,
        problem.gt_boxes,
        problem.gt_labels,
        problem.gt_centers,
        BOX_FORMATS[problem.box_format],
        problem.from_logits,
        CANDIDATE_RULES[problem.candidates],
        problem.center_radius,
        min(problem.topk, problem.anchors.shape[0]),
        problem.iou_weight,
        problem.cls_weight,
        result.positive_index.shape[-1],
        result.gt_index,
        result.iou,
        result.foreground,
        result.labels,
        result.boxes,
        result.num_positives,
        result.positive_index,
    )
    return result


_op = register(
    "simota_assign(Tensor pred_boxes, Tensor pred_cls, Tensor? pred_obj, Tensor anchors, Tensor gt_boxes, "
    "Tensor gt_labels, Tensor? gt_centers, str box_format, bool from_logits, str candidates, float center_radius, "
    "int topk, float iou_weight, float cls_weight) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    run=_run,
    fake=lambda *arguments: tuple(_allocate(Problem(*arguments))),
)
