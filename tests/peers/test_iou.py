"""Live comparisons with torchvision."""

from importlib.util import find_spec

import pytest
import torch

import fastdet
from tests.inputs import random_boxes


@pytest.mark.parametrize(
    ("kind", "score", "loss"),
    [
        ("iou", "box_iou", None),
        ("giou", "generalized_box_iou", "generalized_box_iou_loss"),
        ("diou", "distance_box_iou", "distance_box_iou_loss"),
        ("ciou", "complete_box_iou", "complete_box_iou_loss"),
    ],
)
def test_scores_and_gradients_agree(require, kind, score, loss):
    require(find_spec("torchvision"), "torchvision is not installed; run scripts/install-peers")
    from torchvision import ops

    boxes = [random_boxes(60).double().requires_grad_() for _ in "ab"]
    torch.testing.assert_close(fastdet.box_iou(*boxes, kind=kind), getattr(ops, score)(*boxes))
    theirs = 1 - getattr(ops, loss)(*boxes, eps=0) if loss else ops.box_iou(*boxes).diagonal()
    ours = fastdet.box_iou(*boxes, kind=kind, aligned=True)
    torch.testing.assert_close(torch.autograd.grad(ours.sum(), boxes), torch.autograd.grad(theirs.sum(), boxes))
