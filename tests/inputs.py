"""Seeded inputs for the property tests, as odd as callers' can be."""

import torch
from hypothesis import strategies as st

from fastdet.demo.agreement import check_identical

FLOAT_DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64])
BOX_FORMATS = st.sampled_from(["xyxy", "cxcywh", "xywh"])
LAYOUTS = st.sampled_from(["contiguous", "sliced", "transposed", "stepped"])
SEEDS = st.integers(0, 2**31)
NON_FINITE = (float("nan"), float("inf"), -float("inf"))


def random_boxes(*shape, size=100):
    low = torch.rand(*shape, 2) * size
    return torch.cat([low, low + (torch.rand(*shape, 2) * 0.6 + 0.02) * size], dim=-1)


def from_corners(boxes, box_format):
    low, high = boxes[..., :2], boxes[..., 2:]
    return {
        "xyxy": boxes,
        "xywh": torch.cat([low, high - low], -1),
        "cxcywh": torch.cat([(low + high) / 2, high - low], -1),
    }[box_format]


def in_float32(scene):
    return scene._replace(pred_cls=scene.pred_cls.float(), pred_obj=scene.pred_obj.float())


def sprinkle(tensor, values, rate):
    choices = torch.tensor(values, dtype=tensor.dtype)[torch.randint(len(values), tensor.shape)]
    return torch.where(torch.rand(tensor.shape) < rate, choices, tensor)


def relayout(tensor, layout):
    """The same values with other strides. What lies between them would spoil any result that read it."""
    if layout == "contiguous":
        return tensor.contiguous()
    if layout == "transposed":
        return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor
    *rows, width = tensor.shape
    wide = tensor.new_full((*rows, 2 * width + 3), float("nan") if tensor.is_floating_point() else 99)
    view = wide[..., 1 : width + 1] if layout == "sliced" else wide[..., 1 : 2 * width + 1 : 2]
    return view.copy_(tensor)


def stored(draw, tensor):
    """In any float dtype, with any strides."""
    return relayout(tensor.to(draw(FLOAT_DTYPES)), draw(LAYOUTS))


assert_identical = check_identical


def in_order_of(expected, rows):
    """Give the order of `rows` that is nearest to `expected`: rounding may swap detections of nearly equal score."""
    order = ((rows - expected[:, None]).abs() / (expected[:, None].abs() + 1)).sum(2).argmin(1)
    assert len(order.unique()) == len(rows)
    return order
