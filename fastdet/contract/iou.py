import torch
from torch import Tensor

from fastdet.contract.common import BOX_FORMATS, check_choice, check_tensors, shape_text

IOU_KINDS = {"iou": 0, "giou": 1, "diou": 2, "ciou": 3, "iof": 4}


def check(boxes1: Tensor, boxes2: Tensor, kind: str, aligned: bool, box_format: str) -> tuple[int, ...]:
    """Return the shape of the result."""
    check_choice("kind", kind, IOU_KINDS)
    check_choice("box_format", box_format, BOX_FORMATS)
    check_tensors(boxes1=boxes1, boxes2=boxes2)
    *batch1, rows = _leading_sizes("boxes1", boxes1)
    *batch2, columns = _leading_sizes("boxes2", boxes2)
    if aligned and rows != columns:
        raise ValueError(f"boxes1 has {rows} boxes but boxes2 has {columns}; aligned=True pairs them one to one")
    if batch1 != batch2:
        try:
            batch1 = list(torch.broadcast_shapes(batch1, batch2))
        except RuntimeError:
            shapes = f"boxes1 has shape {shape_text(boxes1)} and boxes2 {shape_text(boxes2)}"
            raise ValueError(f"{shapes}; their batch dimensions must be equal or 1") from None
    return (*batch1, rows) if aligned else (*batch1, rows, columns)


def _leading_sizes(name: str, boxes: Tensor) -> list[int]:
    sizes = list(boxes.shape)
    if len(sizes) < 2 or sizes.pop() != 4:
        raise ValueError(f"{name} has shape {shape_text(boxes)} but must be [..., N, 4]")
    return sizes
