"""How closely an op must agree with its twin. Each check raises AssertionError, as torch.testing does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.testing import assert_close

from fastdet.reference import near_ties

# The other assigners rank by IoUs and distances alone, which are exact.
NEAR_TIE_PROOFS = {
    "simota_assign": near_ties.unexplained_anchors,
    "task_aligned_assign": near_ties.unexplained_task_aligned,
    "dynamic_soft_label_assign": near_ties.unexplained_soft_label,
    "ota_assign": near_ties.unexplained_ota,
}


def check_identical(result: Any, expected: Any) -> None:
    assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def check_rounded(result: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """For values and gradients that each back end adds up in its own order, or takes through its own exp or atan."""
    for ours, theirs in zip(result, expected, strict=True):
        largest = float(theirs.nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0
        precision = torch.finfo(theirs.dtype)
        smallest_step = precision.smallest_normal * precision.eps
        assert_close(ours, theirs, rtol=max(precision.eps, 1e-4), atol=1e-5 * largest + smallest_step, equal_nan=True)


def check_soft_nms(result: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    check_identical(result[0], expected[0])
    assert_close(result[1], expected[1], rtol=2e-7, atol=1e-300)  # float64, rounded once


def check_assignment(name: str, result: Any, expected: Any, arguments: Sequence[Any], options: dict[str, Any]) -> int:
    """Demand equality in every field, but for proven near-ties. Gives the number of those."""
    same = result.gt_index == expected.gt_index
    near_tie_count = int((~same).sum())
    is_aligned = name == "task_aligned_assign"
    if name not in NEAR_TIE_PROOFS or not (near_tie_count or is_aligned):
        check_identical(result, expected)
        return 0
    if near_tie_count and (wrong := int(NEAR_TIE_PROOFS[name](result.gt_index, *arguments, **options).sum())):
        raise AssertionError(f"{wrong} anchors have a box that no rounding explains")
    for field in "labels", "foreground", "boxes":
        check_identical(getattr(result, field)[same], getattr(expected, field)[same])
    check_identical(result.num_positives, result.foreground.sum(-1))
    check_identical(result.positive_index[result.positive_index >= 0], result.foreground.nonzero()[:, -1])
    assert_close(result.iou[same], expected.iou[same], rtol=0, atol=near_ties.CIOU_ERROR if is_aligned else 0)
    if is_aligned:
        whole_images = same.all(-1)  # a score depends on its box's other anchors
        assert_close(result.score[whole_images], expected.score[whole_images], rtol=1e-4, atol=1e-5)
    return near_tie_count
