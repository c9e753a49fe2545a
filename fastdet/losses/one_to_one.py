import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from fastdet.contract.assignment import Assignment
from fastdet.contract.common import check_shape, shape_text

IOU_SHARE = 0.8  # of a match's quality; the rest is its score


def one_to_one_loss(
    pred_selection: Tensor,  # [B, A] or [B, A, 1], logits
    log_scores: Tensor,  # [B, A], the log of each anchor's score before selection
    assignment: Assignment,  # one-to-many, with B
) -> Tensor:
    """Teach a selector to pass one positive of each box, and nothing else, so that no NMS is needed.

    It is the BCE of score · sigmoid(selection), divided by the boxes. Only `pred_selection` gets a gradient.
    """
    if assignment.gt_index.dim() != 2:
        raise ValueError(f"assignment has gt_index of shape {shape_text(assignment.gt_index)} but must have [B, A]")
    check_shape("log_scores", log_scores, assignment.gt_index.shape, "one for each of the assignment's anchors")
    selection, log_scores = pred_selection.reshape(log_scores.shape).float(), log_scores.detach().float()
    log_passed = logsigmoid(selection) + log_scores
    chosen = _best_of_each_box(assignment, log_passed.detach())
    # 1 - score · sigmoid, as a sum, which cannot round to 0.
    log_stopped = torch.logaddexp(
        logsigmoid(-selection), logsigmoid(selection) + (-log_scores.expm1()).clamp(min=1e-30).log()
    )
    return -log_passed.where(chosen, log_stopped).sum() / chosen.sum().clamp(min=1)


def _best_of_each_box(assignment: Assignment, log_scores: Tensor) -> Tensor:  # -> [B, A] bool
    index = assignment.positive_index
    quality = IOU_SHARE * assignment.iou.clamp(min=1e-9).log() + (1 - IOU_SHARE) * log_scores
    by_quality = index.gather(1, quality.gather(1, index.clamp(min=0)).argsort(descending=True, stable=True))
    boxes, by_box = assignment.gt_index.gather(1, by_quality.clamp(min=0)).where(by_quality >= 0, -1).sort(stable=True)
    is_first = boxes != pad(boxes, (1, 0), value=-1)[:, :-1]
    spare = log_scores.shape[1]
    chosen = pad(torch.zeros_like(assignment.foreground), (0, 1))
    return chosen.scatter_(1, by_quality.gather(1, by_box).where(is_first, spare), True)[:, :-1]
