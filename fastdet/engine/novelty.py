"""How much starting weights have to learn from a data set, from 0 to 1. Less calls for gentler fine-tuning."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastdet.data.dataset import Dataset
from fastdet.engine.scoring import ClassScore

SAMPLE = 200  # training images, on which the weights are tried
LOST_AP50, AT_HOME_AP50 = 0.1, 0.35  # the smallest YOLOX has about 0.45 on COCO itself
FEW_OBJECTS, MANY_OBJECTS = 100, 10_000  # of a class


class Novelty(NamedTuple):
    amount: float
    reason: str


def sample_of(training: Dataset) -> Dataset:
    count = len(training.image_ids)
    return training.subset(np.linspace(0, count - 1, min(count, SAMPLE)).astype(np.int64)).in_pixels()


def novelty_of(training: Dataset, is_known: Sequence[bool], scores: Sequence[ClassScore]) -> Novelty:
    """The greatest of three reasons to learn. `is_known` and `scores`, which are on the sample, go by class."""
    counts = np.bincount(training.objects.label[~training.objects.is_crowd], minlength=len(is_known))
    new_share = float(counts[~np.array(is_known)].sum() / counts.sum())
    known = [own for own, is_own_known in zip(scores, is_known, strict=True) if is_own_known and own.objects]
    ap50 = sum(own.objects * (own.ap50 or 0) for own in known) / max(sum(own.objects for own in known), 1)
    per_class = float(counts.sum() / np.count_nonzero(counts))

    # A few images can only teach a detector to forget what a large set taught it. Many can teach it more.
    plenty = _between(math.log(per_class), math.log(FEW_OBJECTS), math.log(MANY_OBJECTS))
    found = f"the weights have AP50 {ap50:.2f} on the training images"
    return max(
        Novelty(plenty * min(2 * (1 - ap50), 1), f"{found}, which have {per_class:,.0f} objects a class"),
        Novelty(math.sqrt(new_share), f"{new_share:.0%} of the objects are of new classes"),
        Novelty(1 - _between(ap50, LOST_AP50, AT_HOME_AP50), f"{found}, so those are new to them"),
        key=lambda novelty: novelty.amount,
    )


def _between(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low), 0.0), 1.0)
