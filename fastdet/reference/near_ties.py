"""Tell a wrong SimOTA result from one that float32 rounding explains."""

import inspect
from typing import Any

import torch
from torch import Tensor

from fastdet.contract.simota import Problem, radius_or_default
from fastdet.reference.simota import each_image, log_class_scores, score_pairs, simota_assign

ROUNDING = 4 * torch.finfo(torch.float32).eps  # a few operations' worth


@torch.no_grad()
def unexplained_anchors(gt_index: Tensor, *arguments: Any, **options: Any) -> Tensor:  # [B, A] -> [B, A] bool
    """Mark the anchors whose `gt_index` no costs within rounding error of the float64 ones would give.

    The other arguments are simota_assign's, with padded ground truth. Candidates, IoUs and k are exact on
    every back end, so they get no tolerance.
    """
    call = inspect.signature(simota_assign).bind(*arguments, **options)
    call.apply_defaults()
    problem = Problem(**call.arguments)
    problem = problem._replace(center_radius=radius_or_default(problem.center_radius, problem.candidates))
    unexplained = torch.zeros_like(gt_index, dtype=torch.bool)
    for index, image in each_image(problem):
        possible = _possible_results(image)
        unexplained[index] = ~possible[gt_index[index], torch.arange(possible.shape[1], device=possible.device)]
    return unexplained


def _possible_results(image: Problem) -> Tensor:  # [G + 1, A] bool; the last row is the background
    cost, _, preferred, k = score_pairs(image, torch.float64)
    if cost.numel() == 0:
        return preferred.new_ones(len(cost) + 1, cost.shape[1])
    eligible = cost.isfinite()
    error = _cost_error(image, cost).where(eligible, 0)
    # A step above every cost puts the preferred pairs first, and float64 can afford it.
    step = 2 * (cost.where(eligible, 0).abs() + error).max() + 1
    best_case, worst_case = cost + step * ~preferred - error, cost + step * ~preferred + error

    # The counts of the pairs that may come first, and of those that must. The former includes the pair itself.
    surely_taken = eligible & (torch.searchsorted(best_case.sort().values, worst_case, right=True) <= k[:, None])
    maybe_taken = eligible & (torch.searchsorted(worst_case.sort().values, best_case) < k[:, None])
    takes_alone = maybe_taken & (surely_taken.sum(0) == surely_taken.long())
    wins_contest = eligible & (maybe_taken.sum(0) > 1) & (best_case <= worst_case.amin(0))
    return torch.cat([takes_alone | wins_contest, ~surely_taken.any(0, keepdim=True)])


def _cost_error(image: Problem, cost: Tensor) -> Tensor:
    complement = -log_class_scores(image, torch.float64).expm1()  # [A, C]
    # float32 holds 1 - p to a fixed absolute error; where that swallows it, the log may hit its cap.
    miss_error = torch.where(complement > ROUNDING, ROUNDING / complement, 100)
    miss_sum = torch.where(complement > ROUNDING, -complement.log(), 100).sum(-1)
    # The label's own miss is added and then subtracted, so its error cancels.
    labels = image.gt_labels.long().clamp(min=0)
    class_error = miss_error.sum(-1) - miss_error.T[labels] + ROUNDING * (miss_sum + 1)
    return image.cls_weight * class_error + ROUNDING * (cost.abs() + image.iou_weight)
