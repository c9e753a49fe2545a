from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from fastdet.contract import simota as contract
from fastdet.contract.simota import Assignment, PerImage, Problem
from fastdet.reference.candidates import masks, targets
from fastdet.reference.dynamic_k import dynamic_k, match
from fastdet.reference.iou import box_iou, to_corners


def simota_assign(
    pred_boxes: Tensor,  # [B, A, 4]
    pred_cls: Tensor,  # [B, A, C]
    pred_obj: Tensor | None,  # [B, A] or [B, A, 1]
    anchors: Tensor,  # [A, 3] or [A, 4]
    gt_boxes: PerImage,  # [B, G, 4]
    gt_labels: PerImage,  # [B, G]
    *,
    box_format: str = "xyxy",
    from_logits: bool = True,
    candidates: str = "box_or_center",
    center_radius: float | None = None,
    gt_centers: PerImage | None = None,  # [B, G, 2]
    topk: int = 10,
    iou_weight: float = 3.0,
    cls_weight: float = 1.0,
) -> Assignment:
    """See `fastdet.simota_assign`."""
    truth = contract.pad_ground_truth(pred_boxes, gt_boxes, gt_labels, gt_centers)
    radius = contract.radius_or_default(center_radius, candidates)
    options = box_format, from_logits, candidates, radius, topk, iou_weight, cls_weight
    return solve(Problem._make((pred_boxes, pred_cls, pred_obj, anchors, *truth, *options)))


@torch.no_grad()
def solve(problem: Problem) -> Assignment:
    contract.check(problem)
    _check_labels(problem.gt_labels, problem.pred_cls.shape[-1])
    result = contract.empty_assignment(problem)
    for index, image in each_image(problem):
        pairs = score_pairs(image, torch.float32)
        gt_index, iou, foreground = match(pairs.cost, pairs.iou, pairs.preferred, pairs.k)
        # Index -1 picks the row that is appended for the background.
        labels = torch.cat([image.gt_labels.long(), gt_index.new_full((1,), -1)])[gt_index]
        boxes = torch.cat([image.gt_boxes.float(), iou.new_zeros(1, 4)])[gt_index]
        positives = foreground.nonzero().flatten()
        listed = torch.cat([positives, positives.new_full((contract.positive_slots(problem) - len(positives),), -1)])
        for field, value in zip(
            result, (gt_index, labels, iou, foreground, boxes, foreground.sum(), listed), strict=True
        ):
            field[index] = value
    return result


def each_image(problem: Problem) -> Iterator[tuple[tuple[int, ...], Problem]]:
    """Give each image's index into a result, and its part of the problem."""
    if problem.pred_boxes.dim() == 2:
        yield (), problem
        return
    batched = {
        name: value for name, value in problem._asdict().items() if isinstance(value, Tensor) and name != "anchors"
    }
    for image in range(len(problem.pred_boxes)):
        yield (image,), problem._replace(**{name: value[image] for name, value in batched.items()})  # type: ignore[arg-type]


class Pairs(NamedTuple):
    cost: Tensor  # [G, A], infinite unless the pair is eligible
    iou: Tensor  # [G, A]
    preferred: Tensor  # [G, A], and eligible
    k: Tensor  # [G]


def score_pairs(image: Problem, cost_dtype: torch.dtype) -> Pairs:
    labels = image.gt_labels.long()
    gt_boxes = image.gt_boxes.float().where(image.gt_labels[:, None] >= 0, torch.nan)
    corners, centers = targets(gt_boxes, image.gt_centers, image.box_format)
    in_box, in_center = masks(image.anchors, corners, centers, image.center_radius)
    candidate, preferred = (
        (in_center,) * 2 if image.candidates == "center" else (in_box | in_center, in_box & in_center)
    )

    predictions = to_corners(image.pred_boxes.float(), image.box_format)
    usable = candidate.any(0) & predictions.isfinite().all(-1)  # [A]
    iou = box_iou(corners, predictions).nan_to_num(0).where(usable, 0)

    log_p = log_class_scores(image, cost_dtype)  # [A, C]
    hit, miss = (-log_p).clamp(max=100), (-torch.log1p(-log_p.exp())).clamp(max=100)
    # The BCE against a one-hot label: every class is a miss, except the label.
    class_cost = iou.new_zeros(iou.shape, dtype=cost_dtype)
    class_cost[labels >= 0] = (miss.sum(-1, keepdim=True) - miss + hit).T[labels[labels >= 0]]
    cost = image.cls_weight * class_cost - image.iou_weight * torch.log(iou.to(cost_dtype) + 1e-8)

    eligible = usable & ~cost.isnan() & (candidate | (iou > 0))
    return Pairs(cost.where(eligible, torch.inf), iou, preferred & eligible, dynamic_k(iou, image.topk))


def log_class_scores(image: Problem, dtype: torch.dtype) -> Tensor:
    def log_probability(scores: Tensor) -> Tensor:
        scores = scores.float().to(dtype)
        return logsigmoid(scores) if image.from_logits else scores.clamp(0, 1).log()

    if image.pred_obj is None:
        return log_probability(image.pred_cls)
    return (log_probability(image.pred_cls) + log_probability(image.pred_obj.reshape(-1, 1))) / 2


def _check_labels(labels: Tensor, classes: int) -> None:
    bad = ~((labels < 0) | ((labels.long() < classes) & (labels == labels.long())))
    if bad.any():
        raise ValueError(
            f"gt_labels holds {labels[bad][0].item():.15g} but pred_cls has {classes} classes; "
            "labels are whole numbers from 0, below the class count, or negative for padding"
        )
