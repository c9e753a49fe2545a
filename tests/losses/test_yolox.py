import math
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot
from torch.utils._python_dispatch import TorchDispatchMode

import fastdet
from fastdet import reference, scenes
from fastdet.losses import decode_yolox, yolox_loss
from fastdet.losses.box import BOX_LOSSES
from tests.inputs import BOX_FORMATS, SEEDS, assert_identical, from_corners


def inputs(seed=0, boxes=4, device="cpu"):
    scene = scenes.generate(images=2, size=96, classes=3, boxes=boxes, seed=seed).to(device)
    reg = torch.randn(scene.pred_boxes.shape, generator=torch.Generator().manual_seed(seed)).to(device) * 0.7
    return [reg.requires_grad_(), scene.pred_cls.requires_grad_(), scene.pred_obj.requires_grad_(), *scene[3:]]


def by_the_book(reg, cls, obj, anchors, assignment, kind, box_format):
    """In float64, with boolean indexing and a one-hot target."""
    positive, (x, y, stride) = assignment.foreground, anchors.double().expand(len(reg), -1, -1).unbind(-1)
    corner, stride = torch.stack([x, y], -1)[positive] - stride[positive, None] / 2, stride[positive, None]
    reg = reg.double()[positive]
    boxes = torch.cat([corner + reg[:, :2] * stride, reg[:, 2:].exp() * stride], 1)
    targets = from_corners(reference.iou.to_corners(assignment.boxes[positive].double(), box_format), "cxcywh")
    score = reference.box_iou(boxes, targets, kind=kind.partition("_")[0], aligned=True, box_format="cxcywh")
    soft_labels = one_hot(assignment.labels[positive], cls.shape[-1]) * assignment.iou[positive, None].double()
    parts = (
        5 * (1 - score ** (2 if kind == "iou_squared" else 1)),
        binary_cross_entropy_with_logits(obj.double(), positive.double(), reduction="none"),
        binary_cross_entropy_with_logits(cls.double()[positive], soft_labels, reduction="none"),
        (reg - torch.cat([(targets[:, :2] - corner) / stride, (targets[:, 2:] / stride).log()], 1)).abs(),
    )
    return torch.stack([part.sum() for part in parts]).float() / positive.sum().clamp(min=1)


@given(SEEDS, st.sampled_from(BOX_LOSSES), BOX_FORMATS)
def test_losses_and_gradients_follow_the_formulas(seed, kind, box_format):
    *predictions, anchors, gt_boxes, gt_labels = inputs(seed)
    gt_boxes = from_corners(gt_boxes, box_format)
    loss = yolox_loss(*predictions, anchors, gt_boxes, gt_labels, box_format=box_format, box_loss=kind, use_l1=True)
    expected = by_the_book(*predictions, anchors, loss.assignment, kind, box_format)
    torch.testing.assert_close(torch.stack(loss[1:5]), expected, rtol=1e-5, atol=0)
    actual_gradients, expected_gradients = (torch.autograd.grad(t, predictions) for t in (loss.total, expected.sum()))
    torch.testing.assert_close(actual_gradients, expected_gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("box_format", "expected"), [("cxcywh", [16, 4, 16, 8]), ("xyxy", [8, 0, 24, 8]), ("xywh", [8, 0, 16, 8])]
)
def test_decoding(box_format, expected):
    reg = torch.tensor([[1, 0.5, math.log(2), 0]])
    assert decode_yolox(reg, torch.tensor([[12.0, 4, 8]]), box_format=box_format)[0].tolist() == pytest.approx(expected)


def test_options_reach_the_assigner():
    reg, *others = inputs()
    expected = reference.simota_assign(decode_yolox(reg, others[2]), *others, candidates="center", topk=3)
    assert_identical(yolox_loss(reg, *others, candidates="center", topk=3).assignment, expected)


@pytest.mark.parametrize("boxes", [0, 4])
def test_a_batch_without_objects_trains_only_objectness(boxes):
    *predictions, anchors, gt_boxes, gt_labels = inputs(boxes=boxes)
    loss = yolox_loss(*predictions, anchors, gt_boxes, torch.full_like(gt_labels, -1), use_l1=True)
    assert loss.total == loss.obj > 0
    # Every output still gets a gradient, or DistributedDataParallel would wait for it.
    reg, cls, obj = torch.autograd.grad(loss.total, predictions)
    assert (reg.abs().sum(), cls.abs().sum()) == (0, 0)
    torch.testing.assert_close(obj, predictions[2].sigmoid())


@pytest.mark.parametrize("kind", BOX_LOSSES)
@pytest.mark.parametrize("value", [200, math.inf, math.nan])
def test_a_background_box_that_overflows_poisons_nothing(kind, value):
    arguments = inputs()
    with torch.no_grad():
        arguments[0][:, 0] = value  # the anchor that padding points at
    loss = yolox_loss(*arguments, box_loss=kind, use_l1=True)
    assert (loss.assignment.positive_index < 0).any()
    assert loss.box > 0
    assert all(tensor.isfinite().all() for tensor in (loss.total, *torch.autograd.grad(loss.total, arguments[:3])))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_outputs_under_autocast(dtype):
    arguments = inputs()
    halves = [tensor.to(dtype) for tensor in arguments[:3]]
    with torch.autocast("cpu", dtype=dtype):
        loss = yolox_loss(*halves, *arguments[3:], use_l1=True)
    assert_identical(loss[:5], yolox_loss(*(tensor.float() for tensor in halves), *arguments[3:], use_l1=True)[:5])


def test_one_image_may_leave_out_the_batch():
    arguments = inputs()
    alone, batched = ([t if t is arguments[3] else t[index] for t in arguments] for index in (0, slice(1)))
    assert_identical(yolox_loss(*alone)[:5], yolox_loss(*batched)[:5])


def test_no_size_or_branch_depends_on_the_data():
    # Meta tensors have no values, so anything that would wait for the host fails on them.
    arguments = [tensor.detach().to("meta").requires_grad_(tensor.requires_grad) for tensor in inputs()]
    gradients = torch.autograd.grad(yolox_loss(*arguments, use_l1=True).total, arguments[:3])
    assert [gradient.shape for gradient in gradients] == [tensor.shape for tensor in arguments[:3]]


@pytest.mark.parametrize("use_l1", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_takes_few_operators(use_l1, dtype):
    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            seen.append(op.__name__.partition(".")[0])
            return op(*arguments, **options or {})

    *predictions, anchors, gt_boxes, gt_labels = inputs()
    predictions, seen = [tensor.detach().to(dtype).requires_grad_() for tensor in predictions], []
    with Counter():
        torch.autograd.grad(yolox_loss(*predictions, anchors, gt_boxes, gt_labels, use_l1=use_l1).total, predictions)
    launched = [name for name in seen if name != "detach"]
    assert launched == ["decode_yolox", "simota_assign", "yolox_loss", "ones_like", "yolox_loss_backward"]
    assert len(seen) <= 25


def test_a_loss_can_be_changed_in_place():
    arguments = inputs()
    (whole,) = torch.autograd.grad(yolox_loss(*arguments).total, arguments[0])
    total = yolox_loss(*arguments).total
    total /= 4
    assert_identical(torch.autograd.grad(total, arguments[0])[0], whole / 4)


def test_it_compiles():
    arguments = inputs()
    results = [step(*arguments, use_l1=True).total for step in (yolox_loss, torch.compile(yolox_loss, fullgraph=True))]
    torch.testing.assert_close(*((total, torch.autograd.grad(total, arguments[:3])) for total in results))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"box_loss": "l2"}, "box_loss is 'l2'"),
        ({"pred_obj": None}, "needs the objectness"),
        ({"anchors": torch.ones(100, 3)}, "pred_reg has 189 anchors but anchors has 100"),
        ({"pred_reg": torch.ones(2, 4, 189)}, "pred_reg has shape"),
    ],
)
def test_the_error_names_the_cause(change, message):
    names = "pred_reg", "pred_cls", "pred_obj", "anchors", "gt_boxes", "gt_labels"
    with pytest.raises(ValueError, match=message):
        yolox_loss(**dict(zip(names, inputs(), strict=True)) | change)


def check_one_rank(rank, store):
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    own = [yolox_loss(*inputs(boxes=boxes)) for boxes in (0, 9)]
    counts = [loss.assignment.num_positives.sum() for loss in own]
    shared = yolox_loss(*inputs(boxes=9 * rank), average_over_ranks=True)
    torch.testing.assert_close(shared.total, own[rank].total * counts[rank].clamp(min=1) / (counts[1] / 2))
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_the_normalizer_is_averaged_over_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    alone = fastdet.losses.yolox_loss(*inputs(), average_over_ranks=True)  # without a process group
    assert_identical(alone.total, yolox_loss(*inputs()).total)
    torch.multiprocessing.spawn(check_one_rank, args=((tmp_path / "store").as_uri(),), nprocs=2)
