"""Checks that several ops make."""

from collections.abc import Collection

import torch
from torch import Tensor

# The numbers are those of the enums in csrc/core/.
BOX_FORMATS = {"xyxy": 0, "cxcywh": 1, "xywh": 2}

NUMERIC_DTYPES = frozenset(
    {torch.float32, torch.float16, torch.bfloat16, torch.float64}
    | {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8}
)
MAX_COUNT = 2**30  # the kernels number anchors, boxes and classes with 31 bits


def shape_text(tensor: Tensor) -> str:
    return str(list(tensor.shape))


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(repr, choices))}")


def check_flag(name: str, value: bool) -> None:
    """torch's dispatcher would take None for False."""
    if value not in (True, False):
        raise ValueError(f"{name} is {value} but must be True or False")


def check_fraction(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} is {value} but must be from 0 to 1")


def check_tensors(**tensors: Tensor | None) -> None:
    """Demand real numbers, all on the first tensor's device."""
    device = None
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if tensor.dtype not in NUMERIC_DTYPES:
            raise ValueError(f"{name} has dtype {tensor.dtype}; convert it with .float()")
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            first = next(iter(tensors))
            raise ValueError(f"{name} is on {tensor.device} but {first} is on {device}; move them to one device")


def check_shape(name: str, tensor: Tensor, expected: tuple[int, ...], advice: str) -> None:
    if tensor.shape != expected:
        raise ValueError(f"{name} has shape {shape_text(tensor)} but must be {list(expected)}: {advice}")


def check_mask(name: str, mask: Tensor, expected: tuple[int, ...], like: Tensor, advice: str) -> None:
    check_shape(name, mask, expected, advice)
    if mask.dtype is not torch.bool or mask.device != like.device:
        raise ValueError(f"{name} is {mask.dtype} on {mask.device} but must be torch.bool on {like.device}")


def check_box_rows(name: str, boxes: Tensor, rows: str) -> None:
    if boxes.dim() not in (2, 3) or boxes.shape[-1] != 4:
        hint = "; for channel-first boxes pass .mT" if boxes.dim() > 1 and boxes.shape[-2] == 4 else ""
        raise ValueError(f"{name} has shape {shape_text(boxes)} but must be [B, {rows}, 4] or [{rows}, 4]{hint}")


def check_anchors(anchors: Tensor, **predictions: Tensor) -> None:
    """`predictions` are [..., A, 4]."""
    if anchors.dim() != 2 or anchors.shape[1] not in (3, 4):
        raise ValueError(
            f"anchors has shape {shape_text(anchors)} but must be [A, 3] (x, y, stride), as anchor_grid gives it, "
            "or [A, 4] (x, y, stride_x, stride_y)"
        )
    for name, boxes in predictions.items():
        if boxes.shape[-2] != anchors.shape[0]:
            sizes = f"{name} has {boxes.shape[-2]} anchors but anchors has {anchors.shape[0]}"
            raise ValueError(f"{sizes}; build anchor_grid with this batch's image size and the model's strides")


def check_predictions(pred_boxes: Tensor, pred_cls: Tensor, pred_obj: Tensor | None) -> None:
    check_box_rows("pred_boxes", pred_boxes, "A")
    *rows, _ = pred_boxes.shape
    classes = pred_cls.shape[-1] if pred_cls.dim() else 0
    advice = "the classes come last, after pred_boxes' anchors; for channel-first outputs pass .mT"
    check_shape("pred_cls", pred_cls, (*rows, classes), advice)
    if pred_obj is not None and pred_obj.shape != (*rows, 1):
        check_shape("pred_obj", pred_obj, (*rows,), "one score for each of pred_boxes' anchors, or None")


def one_per_anchor(pred_obj: Tensor | None, pred_boxes: Tensor) -> Tensor | None:
    return pred_obj.squeeze(-1) if pred_obj is not None and pred_obj.dim() == pred_boxes.dim() else pred_obj


def check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if isinstance(count, int) and count > MAX_COUNT:  # a traced size is checked when the graph runs
            raise ValueError(f"there are {count} {name}, and the limit is {MAX_COUNT}; pass fewer at a time")


def working_dtype(*tensors: Tensor) -> torch.dtype:
    for tensor in tensors:
        if tensor.dtype is torch.float64:
            return torch.float64
    return torch.float32


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
