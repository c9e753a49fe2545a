"""The peers' YOLOX losses, each as `prepare(scene, use_l1) -> run`.

`run(raw)` takes the head's `[B, A, 5 + C]` outputs, and gives the box, objectness, class and L1 losses.
"""

import torch

from fastdet import scenes
from tests.inputs import from_corners
from tests.peers.frameworks import prepare_mmdet
from tests.peers.simota import PEERS, yolox_030_head


def raw_outputs(scene):
    """What a head would have given to be decoded into the scene's boxes."""
    boxes, stride = from_corners(scene.pred_boxes, "cxcywh"), scene.anchors[:, 2:]
    reg = (boxes[..., :2] - scene.anchors[:, :2]) / stride + 0.5, (boxes[..., 2:] / stride).log()
    return torch.cat([*reg, scene.pred_obj[..., None], scene.pred_cls], -1).requires_grad_()


def yolox_head_loss(scene, head, size=None):
    """Its `run` gives all that get_losses does."""
    images = scene.anchors.new_empty(0, 3, *[size or int(scene.anchors[-1, 0] + 16)] * 2)  # ByteTrack reads their size
    stride = scene.anchors[:, 2:]
    cell = scene.anchors[:, :2] / stride - 0.5
    labels = torch.cat([scene.gt_labels[..., None], from_corners(scene.gt_boxes, "cxcywh")], -1)
    labels = labels * (scene.gt_labels[..., None] >= 0)

    def run(raw):
        """It also takes what yolox_decoded gives."""
        outputs, *originals = yolox_decoded(scene, raw) if isinstance(raw, torch.Tensor) else raw
        return head.get_losses(
            images, [cell.T[:1]], [cell.T[1:]], [stride.T], labels, outputs, originals, torch.float32
        )

    return run


def yolox_decoded(scene, raw):
    """The outputs that get_losses takes, and the raw regression for its L1 loss."""
    stride, (xy, wh, scores) = scene.anchors[:, 2:], raw.split([2, 2, raw.shape[-1] - 4], -1)
    centers = (xy + (scene.anchors[:, :2] / stride - 0.5)) * stride
    return [torch.cat([centers, wh.exp() * stride, scores], -1), torch.cat([xy, wh], -1)]


def _yolox(scene, use_l1, head_type):
    head = head_type(scene.pred_cls.shape[-1], width=0.125)
    head.use_l1 = use_l1
    run = yolox_head_loss(scene, head)
    return lambda raw: run(raw)[1:5]


def yolox(scene, use_l1):
    from yolox.models.yolo_head import YoloxHead

    return _yolox(scene, use_l1, YoloxHead)


def mmdet_head(classes, use_l1, **options):
    prepare_mmdet()
    from mmdet.models.dense_heads import YOLOXHead
    from mmengine import ConfigDict

    train_cfg = ConfigDict(assigner={"type": "SimOTAAssigner", "center_radius": 2.5})
    head = YOLOXHead(classes, in_channels=8, feat_channels=8, train_cfg=train_cfg, **options)
    head.use_l1 = use_l1
    return head


def mmdet_head_loss(scene, head):
    from mmengine.structures import InstanceData

    truth = [
        InstanceData(bboxes=boxes[labels >= 0], labels=labels[labels >= 0])
        for boxes, labels in zip(*scene[4:], strict=True)
    ]

    def run(raw):
        """It also takes what mmdet_levels gives."""
        levels = mmdet_levels(scene, raw) if isinstance(raw, torch.Tensor) else raw
        losses = head.loss_by_feat(levels[2::3], levels[::3], levels[1::3], truth, [{}] * len(truth))
        return losses["loss_bbox"], losses["loss_obj"], losses["loss_cls"], losses.get("loss_l1", 0)

    return run


def mmdet_levels(scene, raw, size=None):
    """The regression, objectness and class maps of each level in turn."""
    sides = [(size or int(scene.anchors[-1, 0] + 16)) // stride for stride in scenes.STRIDES]
    levels = (
        level.mT.unflatten(2, (side, side))
        for level, side in zip(raw.split([s * s for s in sides], 1), sides, strict=True)
    )
    return [part for level in levels for part in level.split([4, 1, raw.shape[-1] - 5], 1)]


def mmdet(scene, use_l1):
    return mmdet_head_loss(scene, mmdet_head(scene.pred_cls.shape[-1], use_l1))


LOSSES = {"mmdet": mmdet, "yolox": yolox, "yolox-0.3.0": lambda scene, use_l1: _yolox(scene, use_l1, yolox_030_head())}


def peer_loss(require, name, scene, use_l1):
    """Give its `run`, and its candidate rule."""
    _, rule, installed = PEERS[name]
    require(installed, f"{name} is not installed; run scripts/install-peers")
    return LOSSES[name](scene, use_l1), rule
