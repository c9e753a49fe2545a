import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.nn.functional import one_hot

from fastdet import reference
from fastdet.losses import yolov1_loss
from tests.inputs import SEEDS, random_boxes


def box_by_box(reg, cls, obj, boxes, labels, squared_weight):
    """On a grid of 3 rows and 4 columns."""
    positives, box_loss, cls_loss = torch.zeros_like(obj), reg.sum() * 0, cls.sum() * 0
    for image, index in (labels >= 0).nonzero().tolist():
        box = boxes[image, index]
        column, row = cell = (box[:2] + box[2:]) / 2 // 32
        anchor = int(row * 4 + column)
        if column >= 4 or row >= 3 or positives[image, anchor]:
            continue
        positives[image, anchor], own = 1, reg[image, anchor]
        center, size = (own[:2].sigmoid() + cell) * 32, own[2:].exp() * 32
        box_loss = (
            box_loss
            + 1
            - reference.box_iou(torch.cat([center - size / 2, center + size / 2])[None], box[None], kind="giou").sum()
        )
        errors = torch.cat([(center - (box[:2] + box[2:]) / 2) / 32, (size / (box[2:] - box[:2])).log()])
        box_loss = box_loss + squared_weight / 5 * errors.square().sum()
        cls_loss = cls_loss + bce(cls[image, anchor], one_hot(labels[image, index], 3).float(), reduction="sum")
    return torch.stack([5 * box_loss, bce(obj, positives, reduction="sum"), cls_loss]) / positives.sum().clamp(min=1)


@given(SEEDS, st.sampled_from([0, 1, 9]), st.sampled_from([0, 2]))
def test_losses_and_gradients_equal_a_plain_loop(seed, count, squared_weight):
    torch.manual_seed(seed)
    outputs = [torch.randn(2, 12, *rest, requires_grad=True) for rest in ((4,), (3,), ())]
    truth = random_boxes(2, count), torch.randint(-1, 3, (2, count))
    loss = yolov1_loss(*outputs, (96, 128), *truth, squared_weight=squared_weight)
    expected = box_by_box(*outputs, *truth, squared_weight)
    torch.testing.assert_close(torch.stack(loss[1:4]), expected)
    torch.testing.assert_close(
        torch.autograd.grad(loss.total, outputs), torch.autograd.grad(expected.sum(), outputs), rtol=1e-4, atol=1e-5
    )


def test_an_infinite_background_box_reaches_no_gradient():
    reg = torch.tensor([[[0.0] * 4, [torch.inf] * 4]], requires_grad=True)
    loss = yolov1_loss(
        reg, torch.zeros(1, 2, 1), torch.zeros(1, 2), (32, 64), [torch.tensor([[1.0, 2, 20, 30]])], [torch.zeros(1)]
    )
    assert loss.gt_index.tolist() == [[0, -1]]
    assert torch.autograd.grad(loss.total, reg)[0].isfinite().all()


def test_a_label_past_the_classes_is_an_error():
    with pytest.raises(RuntimeError, match="index 5 is out of bounds"):
        yolov1_loss(
            torch.zeros(1, 1, 4),
            torch.zeros(1, 1, 2),
            torch.zeros(1, 1),
            (32, 32),
            torch.tensor([[[1.0, 2, 20, 30]]]),
            torch.tensor([[5]]),
        )
