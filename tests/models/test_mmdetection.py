"""The one-stage family beside MMDetection's, through its checkpoints."""

import pytest
import torch

from fastdet import engine, models
from fastdet.models import mmdet_weights
from tests import batches
from tests.inputs import in_order_of
from tests.peers.frameworks import peer
from tests.peers.one_stage import CONFIGS, OneStage, config_of

NAMES = "RBC", "WBC", "Platelets"


@pytest.fixture
def batch(require, real_data):
    """Not square, with boxes for every level, and an image without any."""
    peer(require, "mmdet")
    (real,) = batches.bccd(real_data("bccd"), 1, size=192)
    boxes = torch.cat(
        [real.boxes[0].clamp(max=157.3), torch.tensor([[3.3, 2.1, 189.2, 150.7], [100.2, 1.1, 106.9, 5.3]])]
    )
    boxes += torch.rand_like(boxes) / 4  # MMDetection breaks ties between anchors in no fixed order
    labels = torch.cat([real.labels[0], torch.tensor([1, 2])])
    has_area = (boxes[:, 2:] - boxes[:, :2]).amin(1) > 1
    return batches.Batch(real.images[:, :, :160], [boxes[has_area], boxes[:0]], [labels[has_area], labels[:0]])


@pytest.mark.parametrize("name", CONFIGS)
def test_losses_gradients_and_detections_are_the_originals(batch, tmp_path, name):
    theirs = OneStage(name, 3, batch, depth=50 if name == "fcos" else 18)  # only bottlenecks have a Caffe style
    ours = engine.load(theirs.save(tmp_path / "epoch_12.pth", NAMES))
    (tmp_path / "epoch_12.pth").unlink()
    assert (ours.description.model, ours.description.class_names) == (name.partition(",")[0], NAMES)

    # Its threshold is on the class score alone, so under 0.05 it keeps some that centre-ness has lowered.
    found = ours.predict(batch.images, score_threshold=0.05, max_detections=100).unpadded()
    for own, expected in zip(found, theirs.detect(batch), strict=True):
        expected = expected[expected.scores >= 0.05]
        assert len(expected) >= 10
        torch.testing.assert_close(own.scores, expected.scores, rtol=0, atol=1e-4)
        expected = expected[
            in_order_of(
                torch.column_stack(own[:3]), torch.column_stack([expected.bboxes, expected.scores, expected.labels])
            )
        ]
        torch.testing.assert_close(own[1:3], (expected.scores, expected.labels), rtol=0, atol=1e-4)
        torch.testing.assert_close(own.boxes, expected.bboxes, rtol=1e-4, atol=1e-2)

    # In float32, rounding flips a ReLU here and there, which changes a gradient by more than this.
    ours.train().double(), theirs.model.double()
    theirs.model.bbox_head.register_forward_hook(lambda *call: tuple([x.float() for x in own] for own in call[2]))
    for _ in range(2 if name == "ghm" else 1):  # its second step has momentum
        losses, expected = ours.loss(batch.images, models.Targets(*batch[1:])), theirs.losses(batch)
        torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    (sum(losses.values()) + sum(expected.values())).backward()
    assert max(theirs.gradient_errors(ours)) < 1e-4


def state_and_meta(config):
    return {"state_dict": {"bbox_head.any": torch.ones(1)}, "meta": {"cfg": config_of(config).pretty_text}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("retinanet/retinanet_x101-32x4d_fpn_1x_coco", "its backbone.type is 'ResNeXt', not 'ResNet'"),
        ("vfnet/vfnet_r50-mdconv-c3-c5_fpn_ms-2x_coco", "its backbone.dcn is .*DCNv2"),
        ("foveabox/fovea_r50_fpn_gn-head-align_4xb4-2x_coco", "its bbox_head.norm_cfg is .*GN"),
        ("legacy_1.x/retinanet_r50_fpn_1x_coco_v1", "its bbox_head.bbox_coder.type is 'LegacyDelta"),
        ("nas_fpn/retinanet_r50_nasfpn_crop640-50e_coco", "RetinaNet with RetinaSepBNHead, which fastdet lacks"),
        ("gfl/gfl_r50_fpn_1x_coco", "MMDetection's GFL with GFLHead, which fastdet lacks"),
        ("scnet/scnet_r50_fpn_1x_coco", "MMDetection's SCNet with SCNetRoIHead, which fastdet lacks"),
        ("faster_rcnn/faster-rcnn_r50-caffe_c4-1x_coco", "its rpn_head.anchor_generator.scales is"),
        ("gn/mask-rcnn_r50_fpn_gn-all_2x_coco", "its roi_head.bbox_head.type is 'Shared4Conv1FCBBoxHead'"),
        ("groie/faste-rcnn_r50_fpn_groie_1x_coco", "its roi_head.bbox_roi_extractor.type is 'GenericRoIExtractor'"),
        ("dcn/faster-rcnn_r50_fpn_dpool_1x_coco", "its roi_head.bbox_roi_extractor.roi_layer.type is 'DeformRoI"),
    ],
)
def test_a_variant_that_we_lack_is_named(require, tmp_path, config, message):
    peer(require, "mmdet")
    torch.save(state_and_meta(config), tmp_path / "a.pth")
    with pytest.raises(ValueError, match=message):
        engine.load(tmp_path / "a.pth")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("anchor_generator.scales", [2, 4, 8]),
        ("anchor_generator.base_sizes", [4, 8, 16, 32, 64]),
        ("bbox_coder.type", "LegacyDeltaXYWHBBoxCoder"),
    ],
)
def test_anchors_of_a_users_own_are_refused(require, key, value):
    peer(require, "mmdet")
    (config := config_of("retinanet")).merge_from_dict(
        {f"model.bbox_head.{key}": value, "model.bbox_head.type": "mmdet.RetinaHead"}
    )
    with pytest.raises(ValueError, match=f"its bbox_head.{key} is"):
        mmdet_weights.convert({}, {"cfg": config.pretty_text})


OLDER_CONFIG = """
/home/someone/configs/_base_/models/retinanet_r50_fpn.py
model = dict(type='RetinaNet', backbone=dict(type='ResNet', depth=50, style='pytorch'),
             neck=dict(type='FPN', add_extra_convs=True),
             bbox_head=dict(type='RetinaHead', anchor_ratios=[0.5, 1.0, 2.0], target_stds=[1., 1., 1., 1.]))
test_cfg = dict(nms=dict(type='nms', iou_thr=0.45))
img_norm_cfg = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True)
data = dict(train=dict(ann_file=data_root + 'train.json', pipeline=[dict(type='Normalize', **img_norm_cfg)]))
./configs/retinanet/retinanet_r18_caffe_fpn_1x_coco.py
model = dict(backbone=dict(depth=18))
img_norm_cfg = dict(mean=[100, 110, 120], std=[1.0, 1.0, 1.0], to_rgb=False)
work_dir = __import__('os').mkdir({marker!r})
"""


def test_an_older_checkpoints_config_is_read_and_never_run(batch, tmp_path):
    state = OneStage("retinanet", 3, batch, depth=18).model.state_dict()
    state = {key: tensor for key, tensor in state.items() if "num_batches" not in key}
    meta = {"config": OLDER_CONFIG.format(marker=str(tmp_path / "ran")), "CLASSES": NAMES}
    torch.save({"state_dict": state, "meta": meta}, path := tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    ours = engine.load(path)
    assert (ours.description.class_names, ours.description.iou_threshold) == (NAMES, 0.45)
    assert ours.backbone.mean.flatten().tolist() == [120, 110, 100]
    assert not (tmp_path / "ran").exists()

    for meta, message in (
        ({}, "lacks MMDetection's config"),
        ({"cfg": "model = ("}, "cannot be read"),
        ({"cfg": "model = 3"}, "not as MMDetection writes"),
    ):
        torch.save({"state_dict": {"bbox_head.any": torch.ones(1)}, "meta": meta}, path)
        with pytest.raises(ValueError, match=message):
            engine.load(path)
