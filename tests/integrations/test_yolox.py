import importlib
from unittest import mock

import pytest
import torch

import fastdet
from fastdet import scenes
from tests.integrations.compare import assert_unchanged
from tests.peers import nms
from tests.peers.frameworks import YOLOXES, using
from tests.peers.yolox_loss import raw_outputs, yolox_head_loss


@pytest.fixture(params=YOLOXES)
def head_type(request, require):
    with using(require, request.param):
        module = importlib.import_module("yolox.models.yolo_head")
        yield getattr(module, "YOLOXHead", None) or module.YoloxHead


@pytest.fixture
def scene():
    scene = scenes.generate(images=3, size=160, classes=4, boxes=6)
    scene.gt_boxes[..., 2:] += 16  # so that none need borrow: the stock penalty would round those costs
    scene.gt_labels[1], scene.gt_labels[2, 3:] = -1, -1
    return scene


def loss_and_gradient(scene, head, size=None):
    raw, run = raw_outputs(scene), yolox_head_loss(scene, head, size)

    def both():
        losses = run(raw)
        return losses, torch.autograd.grad(losses[0], raw)

    return both


@pytest.mark.parametrize("change", ["none", "l1", "giou", "weighted", "no objects", "hook", "l1 target", "mean"])
def test_the_heads_own_losses_are_kept(head_type, scene, change):
    head = head_type(4, width=0.125)
    head.use_l1 = change.startswith("l1")
    if change == "hook":
        head.iou_loss.register_forward_hook(lambda module, inputs, loss: 2 * loss)
    if change == "l1 target":
        head.get_l1_target = lambda target, *_, **__: target
    if change == "mean":
        head.iou_loss.reduction = "mean"
    if change == "giou":
        head.iou_loss.loss_type = "giou"
    if change == "weighted":
        head.bcewithlog_loss = torch.nn.BCEWithLogitsLoss(reduction="none", pos_weight=torch.tensor(3.0))
    if change == "no objects":
        scene.gt_labels[:] = -1
    assert_unchanged("yolox", loss_and_gradient(scene, head), served=["get_losses"])


@pytest.mark.parametrize("use_l1", [False, True])
def test_with_stock_loss_modules_nothing_is_read_on_the_host(head_type, scene, use_l1):
    head = head_type(4, width=0.125)
    head.use_l1 = use_l1
    with fastdet.patch("yolox") as patch:
        losses, (gradient,) = loss_and_gradient(scene.to("meta"), head, size=160)()  # which has no values to read
    assert losses[0].is_meta
    assert gradient.shape == (3, 525, 9)
    assert not patch.fallbacks


def test_the_cache_is_never_emptied(head_type, scene):
    with fastdet.patch("yolox"), mock.patch("torch.cuda.empty_cache", side_effect=AssertionError) as empty_cache:
        loss_and_gradient(scene, head_type(4, width=0.125))()
    empty_cache.assert_not_called()


def test_a_subclass_keeps_its_get_assignments_and_its_super_call_is_fast(head_type, scene):
    class Hard(head_type):
        def get_assignments(self, *arguments):
            labels, foreground, iou, *rest = super().get_assignments(*arguments)
            return labels, foreground, torch.ones_like(iou), *rest

    assert_unchanged("yolox", loss_and_gradient(scene, Hard(4, width=0.125)), served=["get_assignments"])


@pytest.mark.parametrize("where", ["subclass", "instance", "class, after the patch"])
def test_another_matching_is_kept(head_type, scene, monkeypatch, where):
    name = "simota_matching" if hasattr(head_type, "simota_matching") else "dynamic_k_matching"
    stock = getattr(head_type, name)

    def one_anchor_a_box(self, cost, iou, *rest):
        return stock(self, cost, iou / 100, *rest)

    subclass = type("Sparse", (head_type,), {name: one_anchor_a_box})
    expected = loss_and_gradient(scene, subclass(4, width=0.125))()
    head = (subclass if where == "subclass" else head_type)(4, width=0.125)
    with fastdet.patch("yolox") as patch, monkeypatch.context() as changes:
        if where == "instance":
            changes.setattr(head, name, one_anchor_a_box.__get__(head))
        elif where != "subclass":
            changes.setattr(head_type, name, one_anchor_a_box)
        torch.testing.assert_close(loss_and_gradient(scene, head)(), expected)
    assert (len(patch.calls), len(patch.fallbacks)) == (0, 2)


def test_boxes_that_leave_the_image_follow_each_ones_rule(head_type, scene):
    # Their centres lie outside it, where ByteTrack clamps them.
    scene.gt_boxes[0, :2] = torch.tensor([[-70.0, 20, 61, 90], [30, 101, 90, 230]])
    scene.pred_boxes[0, :, :2] -= 20
    assert_unchanged("yolox", loss_and_gradient(scene, head_type(4, width=0.125)), served=["get_losses"])


@pytest.mark.parametrize(("threshold", "fewest"), [(0.0, 301), (0.01, 1), (1.0, 0)])
def test_postprocess_is_uncapped_and_leaves_corners_in_its_input(head_type, threshold, fewest):
    postprocess = importlib.import_module("yolox.utils").postprocess
    scene = scenes.generate(images=2, size=224, classes=4, boxes=6)

    def run():
        outputs = nms.yolox_outputs(scene._replace(pred_boxes=scene.pred_boxes + 100))  # it fails below 0
        return postprocess(outputs, 4, threshold, nms_thre=0.6), outputs

    found, _ = assert_unchanged("yolox", run, served=["postprocess"], tolerance=0)
    assert all(len(rows) >= fewest if fewest else rows is None for rows in found)
