"""Prove that a peer's assignment differs from fastdet's only by near-ties and the documented departures.

Each op's entry gives the results that the peer may reach on one image, and fastdet's result type for one of them.
"""

import torch
from torch.nn.functional import pad

import fastdet
from fastdet import reference
from fastdet.reference import atss, max_iou, near_ties, simota, soft_label, task_aligned
from fastdet.reference.assignment import assignment_of, distances, each_image, ground_truth, pooled_iou
from fastdet.reference.candidates import masks
from fastdet.reference.iou import to_corners
from fastdet.reference.near_ties import (
    Range,
    cost_error,
    possible_results,
    possibly_taken,
    problem_of,
    unexplained,
)

# The peers round the edges of the centre region, and YOLOX takes areas from sizes rather than from corners.
GEOMETRY_ERROR = 1e-5


def _possible_simota(image, framework):
    """With the departures: empty boxes take part, a box may take any anchor of the pool, and a penalty rounds costs."""
    is_central = image.candidates == "center"
    real, labels = image.gt_labels[:, None] >= 0, image.gt_labels.long().clamp(min=0)
    corners = to_corners(image.gt_boxes.float(), image.box_format).where(real, torch.nan)
    centers = image.gt_boxes[:, :2] if image.box_format == "cxcywh" else (corners[:, :2] + corners[:, 2:]) / 2
    centers = (centers if image.gt_centers is None else image.gt_centers).where(real, torch.nan)
    log_p = simota.log_class_scores(image, torch.float64)
    miss = -torch.log1p(-log_p.exp())
    class_cost = (miss.sum(-1, keepdim=True) - miss - log_p).T[labels]

    def extreme(side):
        """The lowest costs and the highest k for -1, and the opposite for 1."""
        radius = (1.5 if is_central else 2.5) - side * GEOMETRY_ERROR
        in_box, in_center = masks(image.anchors, corners, centers, radius)
        candidate, preferred = (in_center, in_center) if is_central else (in_box | in_center, in_box & in_center)
        usable, iou = pooled_iou(corners, image.pred_boxes, candidate.any(0), image.box_format)
        cost = class_cost - 3 * torch.log(iou.double() + (1e-7 if framework == "mmdet" else 1e-8))
        penalty = ~preferred * (1e6 if is_central else 1e5)
        error = cost_error(image, cost) + 3 * GEOMETRY_ERROR + penalty * 2.0**-24
        k = (iou.double() - side * GEOMETRY_ERROR).topk(image.topk).values.sum(-1).long().clamp(min=1)
        return (cost + penalty + side * error).where(usable & real, torch.inf), k

    (low, most), (high, fewest) = extreme(-1), extreme(1)
    costs = Range(low, high)
    return possible_results(possibly_taken(costs, most)[0], possibly_taken(costs, fewest)[1], costs)


def _possible_atss(image, _):
    """Where anchors are equally near, the peer picks any of them. That moves the box's threshold."""
    corners, centers = ground_truth(image)
    distance = distances((image.anchor_boxes[:, :2] + image.anchor_boxes[:, 2:]) / 2, centers)
    k = torch.full((len(corners),), image.topk)
    levels = [possibly_taken(Range(level, level), k) for level in distance.split(image.level_sizes, -1)]
    maybe, surely = (torch.cat(side, -1) for side in zip(*levels, strict=True))
    has_tie = (maybe != surely).any(-1, keepdim=True)
    alone = [atss.solve(image._replace(gt_boxes=box[None], gt_labels=k[:1])).foreground for box in image.gt_boxes]
    maybe_taken, surely_taken = torch.stack(alone) | (maybe & has_tie), torch.stack(alone) & ~has_tie
    iou = fastdet.box_iou(corners, image.anchor_boxes)
    contest = Range((-iou).where(maybe_taken, torch.inf), (-iou).where(surely_taken, torch.inf))
    return possible_results(maybe_taken, surely_taken, contest)


def _possible_max_iou(image, _):
    """It has no ties to break."""
    return pad(torch.arange(len(image.gt_boxes)), (0, 1), value=-1)[:, None] == max_iou.solve(image).gt_index


def _with_iou(image, gt_index):
    boxes = image.anchor_boxes if hasattr(image, "anchor_boxes") else image.pred_boxes
    iou = reference.box_iou(image.gt_boxes[gt_index], boxes, aligned=True, box_format=image.box_format)
    return assignment_of(image, gt_index, iou.where(gt_index >= 0, 0))


def _with_scores(image, gt_index):
    pairs = task_aligned.score_pairs(image, torch.float32)
    won = torch.arange(len(image.gt_boxes))[:, None] == gt_index
    return task_aligned.scored(image, won, task_aligned.pair_cost(image, pairs), pairs.overlap)


OPS = {
    "simota_assign": (simota, _possible_simota, _with_iou),
    "dynamic_soft_label_assign": (soft_label, lambda image, _: near_ties.possible_soft_label(image), _with_iou),
    "atss_assign": (atss, _possible_atss, _with_iou),
    "max_iou_assign": (max_iou, _possible_max_iou, None),
    "task_aligned_assign": (task_aligned, lambda image, _: near_ties.possible_task_aligned(image, True), _with_scores),
}


def adopt(name, framework, result, gt_index, arguments, options):
    """Prove the peer's `gt_index`, and write it over fastdet's `result`."""
    module, possible, result_for = OPS[name]
    if name == "simota_assign" and isinstance(arguments[4], list):
        arguments = *arguments[:4], *fastdet.contract.assignment.pad_ground_truth(*arguments[4:], like=arguments[0])[:2]
    problem = problem_of(getattr(reference, name), module.Problem, arguments, options)
    assert not unexplained(gt_index, problem, lambda image: possible(image, framework)).any()
    for index, image in each_image(problem):
        for field, value in zip(result._fields, result_for(image, gt_index[index]), strict=True):
            if field != "positive_index":
                getattr(result, field)[index] = value
        if hasattr(result, "positive_index"):
            positives = result.foreground[index].nonzero()[:, 0]
            result.positive_index[index] = pad(
                positives, (0, result.positive_index.shape[-1] - len(positives)), value=-1
            )
