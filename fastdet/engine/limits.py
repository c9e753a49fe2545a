"""The checks of the options that several commands share."""

from collections.abc import Sequence
from typing import Any

from fastdet.contract.common import check_fraction

SIDES = range(32, 8193)
MOST_DETECTIONS = 100_000


def input_size(size: int | Sequence[int] | None, default: tuple[int, int]) -> tuple[int, int]:
    sides = default if size is None else (size, size) if isinstance(size, int) else tuple(size)
    if len(sides) != 2 or any(side not in SIDES for side in sides):
        raise ValueError(
            f"size is {size or default} but must be a side, or [height,width], from {SIDES.start} to {SIDES[-1]} pixels"
        )
    return sides[0], sides[1]


def check_max_detections(max_detections: int) -> None:
    if not 1 <= max_detections <= MOST_DETECTIONS:
        raise ValueError(f"max_detections is {max_detections} but must be from 1 to {MOST_DETECTIONS}")


def postprocess_options(score: float, nms: float, agnostic: bool, max_detections: int) -> dict[str, Any]:
    check_fraction("score", score)
    check_fraction("nms", nms)
    check_max_detections(max_detections)
    return {
        "score_threshold": score,
        "iou_threshold": nms,
        "class_agnostic": agnostic,
        "max_detections": max_detections,
    }
