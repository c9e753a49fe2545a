"""Tell a wrong task-aligned or soft-label assignment from one that float32 rounding explains."""

import torch

from fastdet.reference import soft_label, task_aligned
from fastdet.reference.dynamic_k import dynamic_k
from fastdet.reference.near_ties import ROUNDING, Range, possible_results, possibly_taken, problem_of, unexplained

CIOU_ERROR = 2 * ROUNDING  # from the arctangents; Ultralytics also adds 1e-7 to its denominators


def possible_task_aligned(image, zeros_may_be_taken=False):
    """`zeros_may_be_taken`: Ultralytics fills a box's places with whichever anchors of metric 0 topk returns."""
    pairs = task_aligned.score_pairs(image, torch.float64)
    most, least = pairs.overlap + CIOU_ERROR, (pairs.overlap - CIOU_ERROR).clamp(min=0)
    low, high = (task_aligned.pair_cost(image, pairs._replace(overlap=overlap)) for overlap in (most, least))
    slack = ROUNDING * (image.alpha + image.beta)
    cost = Range(low * (1 - ROUNDING) - slack, high * (1 + ROUNDING) + slack)
    if zeros_may_be_taken:
        cost = Range(cost.low, cost.high.where(cost.high < 87, torch.inf))  # its metric underflows
    contest = Range(*((-overlap).where(pairs.in_reach, torch.inf) for overlap in (most, least)))
    possible = possible_results(*possibly_taken(cost, torch.full(low.shape[:1], image.topk)), contest)
    if image.final_topk is None:
        return possible

    may_win, must_win = possible[:-1], possible[:-1] & (possible.sum(0) == 1)
    huge = torch.finfo(torch.float64).max  # a win without a metric is still kept, last
    wins = Range(
        cost.low.clamp(max=huge).where(may_win, torch.inf), cost.high.clamp(max=huge).where(must_win, torch.inf)
    )
    may_keep, must_keep = possibly_taken(wins, torch.full(low.shape[:1], image.final_topk))
    return torch.cat([may_keep, ~must_keep.any(0, keepdim=True)])


def possible_soft_label(image):
    cost, iou, miss_sum, prior = soft_label.score_pairs(image, torch.float64)
    # A power of ten magnifies the rounding of its exponent.
    exponent = prior.log().abs().nan_to_num(0, 0, 0) + 3 * image.center_radius
    error = ROUNDING * (cost.abs() + 2 * miss_sum + prior * exponent + image.iou_weight + 1)
    error = error.where(cost.isfinite(), 0)
    costs = Range(cost - error, cost + error)
    return possible_results(*possibly_taken(costs, dynamic_k(iou, image.topk)), costs)


def unexplained_task_aligned(gt_index, *arguments, **options):
    problem = problem_of(task_aligned.task_aligned_assign, task_aligned.Problem, arguments, options)
    return unexplained(gt_index, problem, possible_task_aligned)


def unexplained_soft_label(gt_index, *arguments, **options):
    problem = problem_of(soft_label.dynamic_soft_label_assign, soft_label.Problem, arguments, options)
    return unexplained(gt_index, problem, possible_soft_label)
