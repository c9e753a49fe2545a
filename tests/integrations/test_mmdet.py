import importlib
import sys

import pytest
import torch

import fastdet
from fastdet import scenes
from tests import assigners
from tests.integrations.compare import assert_unchanged
from tests.peers import assigners as peer_assigners
from tests.peers import simota
from tests.peers.frameworks import peer
from tests.peers.yolox_loss import mmdet_head, mmdet_head_loss, mmdet_levels, raw_outputs


@pytest.fixture
def scene(require):
    peer(require, "mmdet")
    scene = scenes.generate(images=2, size=160, classes=4, boxes=6)
    scene.gt_boxes[..., 2:] += 16  # so that none need borrow: the stock penalty would round those costs
    return scene


def fields(results):
    return [(result.num_gts, result.gt_inds, result.max_overlaps, result.labels) for result in results]


@pytest.mark.parametrize(
    ("prepare", "options", "served"),
    [
        (simota.mmdet, {}, True),
        (peer_assigners.soft_label, {"iou_weight": 1.0}, True),
        (peer_assigners.soft_label, {"iou_calculator": {"type": "BboxOverlaps2D_GLIP"}}, False),
        (peer_assigners.atss, {"topk": 5}, True),
        (peer_assigners.atss, {"iou_calculator": {"type": "BboxOverlaps2D", "dtype": "fp16"}}, False),
        (peer_assigners.max_iou, {}, True),
        (peer_assigners.max_iou, {"neg_iou_thr": (0.1, 0.3), "gt_max_assign_all": False}, True),
        (peer_assigners.max_iou, {"neg_iou_thr": 1}, False),
        (peer_assigners.max_iou, {"pos_iou_thr": 0.0}, False),
        (peer_assigners.max_iou, {"min_pos_iou": -1.0}, False),
    ],
)
def test_all_that_an_assigner_returns_is_unchanged(scene, prepare, options, served):
    run, _ = prepare(scene, **options)
    assert_unchanged("mmdet", lambda: fields(run()), served=["assign"] * served, tolerance=0)


@pytest.mark.parametrize(
    ("kind", "options", "served"),
    [
        ("MaxIoUAssigner", {"pos_iou_thr": 0.5, "neg_iou_thr": 0.4}, True),
        ("MaxIoUAssigner", {"pos_iou_thr": 0.5, "neg_iou_thr": 0.4, "ignore_wrt_candidates": False}, True),
        ("ATSSAssigner", {"topk": 9}, False),
    ],
)
def test_regions_to_ignore(scene, kind, options, served):
    from mmdet.registry import TASK_UTILS
    from mmengine.structures import InstanceData

    assigner = TASK_UTILS.build({"type": kind, "ignore_iof_thr": 0.5, **options})
    priors, truth = (
        InstanceData(priors=assigners.anchor_boxes(scene.anchors)),
        InstanceData(bboxes=scene.gt_boxes[0], labels=scene.gt_labels[0]),
    )
    levels = [assigners.level_sizes(scene.anchors)] if kind == "ATSSAssigner" else []
    regions = InstanceData(bboxes=torch.tensor([[0.0, 0, 60, 60]]))
    assert_unchanged(
        "mmdet",
        lambda: fields([assigner.assign(priors, *levels, truth, regions)]),
        served=["assign"] * served,
        tolerance=0,
    )


def test_a_negative_label_is_not_padding(scene):
    from mmdet.models.task_modules.assigners import DynamicSoftLabelAssigner, MaxIoUAssigner
    from mmengine.structures import InstanceData

    truth = InstanceData(bboxes=scene.gt_boxes[0], labels=torch.arange(6) % 4 - 1)
    priors = InstanceData(priors=assigners.anchor_boxes(scene.anchors))
    assert_unchanged("mmdet", lambda: fields([MaxIoUAssigner(0.5, 0.4).assign(priors, truth)]), served=["assign"])
    predictions = InstanceData(bboxes=scene.pred_boxes[0], scores=scene.pred_cls[0], priors=scene.anchors)
    with fastdet.patch("mmdet"), pytest.raises(RuntimeError, match="non-negative"):
        DynamicSoftLabelAssigner().assign(predictions, truth)


def test_masks_move_the_soft_centres(scene):
    from mmdet.models.task_modules.assigners import DynamicSoftLabelAssigner
    from mmengine.structures import InstanceData

    masks = torch.zeros(6, 160, 160)
    for mask, (x, y) in zip(masks, scene.gt_boxes[0, :, :2].long(), strict=True):
        mask[y : y + 5, x : x + 5] = 1
    predictions = InstanceData(bboxes=scene.pred_boxes[0], scores=scene.pred_cls[0], priors=scene.anchors)
    truth = InstanceData(bboxes=scene.gt_boxes[0], labels=scene.gt_labels[0], masks=masks)
    assert_unchanged(
        "mmdet", lambda: fields([DynamicSoftLabelAssigner(0.5).assign(predictions, truth)]), served=["assign"]
    )


@pytest.mark.parametrize(
    ("change", "served"),
    [
        ("none", ["loss_by_feat"]),
        ("losses", ["loss_by_feat"]),
        ("one image without objects", ["loss_by_feat"]),
        ("no objects", ["loss_by_feat"]),
        ("weights", ["loss_by_feat"]),
        ("linear", ["loss_by_feat"]),
        ("class weight", ["loss_by_feat"]),
        ("l1 target", ["loss_by_feat"]),
        ("assigner", ["assign"]),
        ("targets", ["assign"]),
    ],
)
def test_the_yolox_head_keeps_its_own_parts(scene, change, served):
    options = {"loss_bbox": {"type": "GIoULoss", "reduction": "sum"}, "loss_cls": {"type": "MSELoss"}}
    head = mmdet_head(4, use_l1=True, **(options if change == "losses" else {}))
    if "objects" in change:
        scene.gt_labels[: 2 if change == "no objects" else 1] = -1
    if change == "weights":
        head.loss_cls.loss_weight, head.loss_obj.loss_weight, head.loss_l1.loss_weight = 0.5, 2.0, 3.0
    if change == "linear":
        head.loss_bbox.mode = "linear"
    if change == "class weight":
        head.loss_cls.class_weight = [1.0, 2.0, 3.0, 4.0]
    if change == "l1 target":
        head._get_l1_target = lambda target, *_: target
    if change == "assigner":

        class Hard(type(head.assigner)):
            def assign(self, **arguments):
                result = super().assign(**arguments)
                result.max_overlaps.fill_(1)
                return result

        head.assigner = Hard()
    if change == "targets":
        stock = head._get_targets_single
        head._get_targets_single = lambda *arguments: (*stock(*arguments)[:-1], 100)
    raw, run = raw_outputs(scene), mmdet_head_loss(scene, head)
    assert_unchanged("mmdet", lambda: (losses := run(raw), torch.autograd.grad(sum(losses), raw)), served=served)


def test_with_stock_loss_modules_the_yolox_head_reads_nothing_on_the_host(scene):
    from mmengine.structures import InstanceData

    scene, head = scene.to("meta"), mmdet_head(4, use_l1=True)  # meta tensors have no values to read
    truth = [InstanceData(bboxes=boxes, labels=labels) for boxes, labels in zip(*scene[4:], strict=True)]
    levels = mmdet_levels(scene, raw := raw_outputs(scene), size=160)
    with fastdet.patch("mmdet") as patch:
        losses = head.loss_by_feat(levels[2::3], levels[::3], levels[1::3], truth, [{}] * len(truth))
    assert torch.autograd.grad(sum(losses.values()), raw)[0].shape == raw.shape
    assert not patch.fallbacks


@pytest.mark.parametrize(
    ("config", "served"),
    [
        ({"type": "nms", "iou_threshold": 0.5}, ["batched_nms"]),
        ({"iou_threshold": 0.3, "class_agnostic": True, "max_num": 9}, ["batched_nms"]),
        ({"iou_threshold": 0.5, "split_thr": 10, "score_threshold": 0.01}, ["batched_nms"]),
        ({"type": "nms", "iou_thr": 0.5}, ["nms"]),  # its old name for the threshold
        ({"iou_threshold": 0.5, "split_thr": 10, "class_agnostic": True}, ["nms"]),
        (None, []),
    ],
)
def test_nms(scene, config, served):
    batched_nms = importlib.import_module("mmdet.models.dense_heads.base_dense_head").batched_nms
    arguments = scene.pred_boxes[0] + 100, scene.pred_obj[0].sigmoid(), scene.pred_cls[0].argmax(-1)
    assert_unchanged("mmdet", lambda: batched_nms(*arguments, config), served=served, tolerance=0)


def test_a_config_can_ask_for_it(scene, tmp_path):
    from mmengine import Config

    (tmp_path / "config.py").write_text('custom_imports = dict(imports=["fastdet.integrations.mmdet"])')
    Config.fromfile(tmp_path / "config.py")
    with sys.modules.pop("fastdet.integrations.mmdet").PATCH as patch:
        peer_assigners.max_iou(scene)[0]()
    assert sum(patch.calls.values()) == 2
