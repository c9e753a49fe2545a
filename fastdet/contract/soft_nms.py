import ctypes
import math

import torch
from torch import Tensor

from fastdet.contract.common import check_choice
from fastdet.contract.nms import check_scored_boxes

METHODS = ("linear", "gaussian")


def check(boxes: Tensor, scores: Tensor, method: str, sigma: float, iou_threshold: float, min_score: float) -> int:
    """Return the number of boxes."""
    check_choice("method", method, METHODS)
    if not 0 < sigma < math.inf:
        raise ValueError(f"sigma is {sigma} but must be above 0")
    if not min_score >= 0:
        raise ValueError(f"min_score is {min_score} but must be 0 or more: decay would raise a negative score")
    return check_scored_boxes(boxes, scores, iou_threshold)


def rounded_like(scores: Tensor, min_score: float) -> float:
    """So that a float32 score of 0.7 is not below a min_score of 0.7."""
    return min_score if scores.dtype is torch.float64 else ctypes.c_float(min_score).value
