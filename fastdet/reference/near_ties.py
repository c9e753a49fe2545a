"""Tell a wrong assignment from one that float32 rounding explains."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdet.contract.simota import Problem, radius_or_default
from fastdet.contract.soft_label import Problem as SoftLabelProblem
from fastdet.contract.task_aligned import Problem as AlignedProblem
from fastdet.reference import ota, soft_label, task_aligned
from fastdet.reference.assignment import each_image
from fastdet.reference.dynamic_k import dynamic_k
from fastdet.reference.simota import log_class_scores, score_pairs, simota_assign

ROUNDING = 4 * torch.finfo(torch.float32).eps  # a few operations' worth
CIOU_ERROR = 2 * ROUNDING  # from the arctangents; Ultralytics also adds 1e-7 to its denominators


@torch.no_grad()
def unexplained_anchors(gt_index: Tensor, *arguments: Any, **options: Any) -> Tensor:  # [B, A] -> [B, A] bool
    """Mark the anchors whose `gt_index` no costs within rounding error of the float64 ones would give.

    The other arguments are simota_assign's, with padded ground truth. Candidates, IoUs and k are exact on
    every back end, so they get no tolerance.
    """
    problem = problem_of(simota_assign, Problem, arguments, options)
    problem = problem._replace(center_radius=radius_or_default(problem.center_radius, problem.candidates))
    return unexplained(gt_index, problem, _possible_results)


def problem_of(op: Callable[..., Any], problem_type: type, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    call = inspect.signature(op).bind(*arguments, **options)
    call.apply_defaults()
    return problem_type(**call.arguments)


def unexplained(gt_index: Tensor, problem: Any, possible_for: Callable[[Any], Tensor]) -> Tensor:
    """`possible_for(image)` gives its possible_results."""
    marked = torch.zeros_like(gt_index, dtype=torch.bool)
    for index, image in each_image(problem):
        possible = possible_for(image)
        marked[index] = ~possible[gt_index[index], torch.arange(possible.shape[1], device=possible.device)]
    return marked


class Range(NamedTuple):
    """Where each pair's cost may lie, [G, A]. An infinite end means that the pair may be ineligible."""

    low: Tensor
    high: Tensor


def possibly_taken(cost: Range, k: Tensor) -> tuple[Tensor, Tensor]:
    """Mark the pairs that may be among their box's k cheapest, and those that must be."""
    # The counts of the pairs that must come first, and of those that may. The latter includes the pair itself.
    must_precede = torch.searchsorted(cost.high.sort().values, cost.low.contiguous())
    may_precede = torch.searchsorted(cost.low.sort().values, cost.high.contiguous(), right=True)
    return (cost.low < torch.inf) & (must_precede < k[:, None]), (cost.high < torch.inf) & (may_precede <= k[:, None])


def possible_results(maybe_taken: Tensor, surely_taken: Tensor, contest: Range) -> Tensor:  # [G + 1, A] bool
    """Mark the boxes that each anchor may end with. The last row is the background."""
    if not len(maybe_taken):
        return maybe_taken.new_ones(1, maybe_taken.shape[1])
    takes_alone = maybe_taken & (surely_taken.sum(0) == surely_taken.long())
    wins_contest = (maybe_taken.sum(0) > 1) & (contest.low < torch.inf) & (contest.low <= contest.high.amin(0))
    return torch.cat([takes_alone | wins_contest, ~surely_taken.any(0, keepdim=True)])


def _possible_results(image: Problem) -> Tensor:
    cost, _, preferred, k = score_pairs(image, torch.float64)
    costs = Range(cost, cost)
    if cost.numel():
        eligible = cost.isfinite()
        error = cost_error(image, cost).where(eligible, 0)
        # A step above every cost puts the preferred pairs first, and float64 can afford it.
        step = 2 * (cost.where(eligible, 0).abs() + error).max() + 1
        costs = Range(cost + step * ~preferred - error, cost + step * ~preferred + error)
    return possible_results(*possibly_taken(costs, k), costs)


def cost_error(image: Problem, cost: Tensor) -> Tensor:
    complement = -log_class_scores(image, torch.float64).expm1()  # [A, C]
    # float32 holds 1 - p to a fixed absolute error; where that swallows it, the log may hit its cap.
    miss_error = torch.where(complement > ROUNDING, ROUNDING / complement, 100)
    miss_sum = torch.where(complement > ROUNDING, -complement.log(), 100).sum(-1)
    # The label's own miss is added and then subtracted, so its error cancels.
    labels = image.gt_labels.long().clamp(min=0)
    class_error = miss_error.sum(-1) - miss_error.T[labels] + ROUNDING * (miss_sum + 1)
    return image.cls_weight * class_error + ROUNDING * (cost.abs() + image.iou_weight)


def possible_task_aligned(image: AlignedProblem, zeros_may_be_taken: bool = False) -> Tensor:
    """`zeros_may_be_taken`: Ultralytics fills a box's places with whichever anchors of metric 0 topk returns."""
    pairs = task_aligned.score_pairs(image, torch.float64)
    most, least = pairs.overlap + CIOU_ERROR, (pairs.overlap - CIOU_ERROR).clamp(min=0)
    low, high = (task_aligned.pair_cost(image, pairs._replace(overlap=overlap)) for overlap in (most, least))
    slack = ROUNDING * (image.alpha + image.beta)
    box_count, device = len(low), low.device
    cost = Range(low * (1 - ROUNDING) - slack, high * (1 + ROUNDING) + slack)
    if zeros_may_be_taken:
        cost = Range(cost.low, cost.high.where(cost.high < 87, torch.inf))  # its metric underflows
    contest = Range(*((-overlap).where(pairs.in_reach, torch.inf) for overlap in (most, least)))
    possible = possible_results(*possibly_taken(cost, torch.full((box_count,), image.topk, device=device)), contest)
    if image.final_topk is None:
        return possible

    may_win, must_win = possible[:-1], possible[:-1] & (possible.sum(0) == 1)
    huge = torch.finfo(torch.float64).max  # a win without a metric is still kept, last
    wins = Range(
        cost.low.clamp(max=huge).where(may_win, torch.inf), cost.high.clamp(max=huge).where(must_win, torch.inf)
    )
    may_keep, must_keep = possibly_taken(wins, torch.full((box_count,), image.final_topk, device=device))
    return torch.cat([may_keep, ~must_keep.any(0, keepdim=True)])


def possible_soft_label(image: SoftLabelProblem) -> Tensor:
    cost, iou, miss_sum, prior = soft_label.score_pairs(image, torch.float64)
    # A power of ten magnifies the rounding of its exponent.
    exponent = prior.log().abs().nan_to_num(0, 0, 0) + 3 * image.center_radius
    error = ROUNDING * (cost.abs() + 2 * miss_sum + prior * exponent + image.iou_weight + 1)
    error = error.where(cost.isfinite(), 0)
    costs = Range(cost - error, cost + error)
    return possible_results(*possibly_taken(costs, dynamic_k(iou, image.topk)), costs)


def possible_ota(image: ota.Problem) -> Tensor:
    pairs = ota.score_pairs(image)
    # The class terms come to less than |logit| + 1, and the IoU's term to less than that and the cost together.
    terms = pairs.cost.abs() + 2 * (pairs.logits.abs() + 1)
    error = ROUNDING * float(terms.nan_to_num(0, 0, 0).max()) / image.epsilon if terms.numel() else 0
    # Each half of an iteration adds at most that error to the logs of the scales. Of the two rows that an anchor
    # compares, each has it in its own entry, in its peak's, and in the scale of its peak's column.
    slack = (4 * image.iterations + 2) * error
    log_plan = ota.scaled_log_plan(image, pairs)
    return log_plan >= log_plan.amax(0) - slack


def unexplained_ota(gt_index: Tensor, *arguments: Any, **options: Any) -> Tensor:
    return unexplained(gt_index, problem_of(ota.ota_assign, ota.Problem, arguments, options), possible_ota)


def unexplained_task_aligned(gt_index: Tensor, *arguments: Any, **options: Any) -> Tensor:
    problem = problem_of(task_aligned.task_aligned_assign, AlignedProblem, arguments, options)
    return unexplained(gt_index, problem, possible_task_aligned)


def unexplained_soft_label(gt_index: Tensor, *arguments: Any, **options: Any) -> Tensor:
    problem = problem_of(soft_label.dynamic_soft_label_assign, SoftLabelProblem, arguments, options)
    return unexplained(gt_index, problem, possible_soft_label)
