"""The peers' YOLOX losses, each as `prepare(scene, use_l1) -> run`.

`run(raw)` takes the head's `[B, A, 5 + C]` outputs, and gives the box, objectness, class and L1 losses.
"""

import torch

from fastdet import scenes
from tests.inputs import from_corners
from tests.peers.simota import PEERS, yolox_030_head


def raw_outputs(scene):
    """What a head would have given to be decoded into the scene's boxes."""
    boxes, stride = from_corners(scene.pred_boxes, "cxcywh"), scene.anchors[:, 2:]
    reg = (boxes[..., :2] - scene.anchors[:, :2]) / stride + 0.5, (boxes[..., 2:] / stride).log()
    return torch.cat([*reg, scene.pred_obj[..., None], scene.pred_cls], -1).requires_grad_()


def _yolox(scene, use_l1, head_type):
    head = head_type(scene.pred_cls.shape[-1], width=0.125)
    head.use_l1 = use_l1
    stride = scene.anchors[:, 2:]
    cell = scene.anchors[:, :2] / stride - 0.5
    labels = torch.cat([scene.gt_labels[..., None], from_corners(scene.gt_boxes, "cxcywh")], -1)
    labels = labels * (scene.gt_labels[..., None] >= 0)

    def run(raw):
        xy, wh, scores = raw.split([2, 2, raw.shape[-1] - 4], -1)
        outputs, originals = torch.cat([(xy + cell) * stride, wh.exp() * stride, scores], -1), [torch.cat([xy, wh], -1)]
        return head.get_losses(None, [cell.T[:1]], [cell.T[1:]], [stride.T], labels, outputs, originals, raw.dtype)[1:5]

    return run


def yolox(scene, use_l1):
    from yolox.models.yolo_head import YoloxHead

    return _yolox(scene, use_l1, YoloxHead)


def mmdet(scene, use_l1):
    from tests.peers import mmcv_shim

    mmcv_shim.install()
    from mmdet.models.dense_heads import YOLOXHead
    from mmdet.utils import register_all_modules
    from mmengine import ConfigDict
    from mmengine.structures import InstanceData

    register_all_modules()
    classes, train_cfg = scene.pred_cls.shape[-1], ConfigDict(assigner={"type": "SimOTAAssigner", "center_radius": 2.5})
    head = YOLOXHead(classes, in_channels=8, feat_channels=8, train_cfg=train_cfg)
    head.use_l1 = use_l1
    truth = [
        InstanceData(bboxes=boxes[labels >= 0], labels=labels[labels >= 0])
        for boxes, labels in zip(*scene[4:], strict=True)
    ]
    sides = [int(scene.anchors[-1, 0] + 16) // stride for stride in scenes.STRIDES]

    def run(raw):
        levels = [
            level.mT.unflatten(2, (side, side))
            for level, side in zip(raw.split([s * s for s in sides], 1), sides, strict=True)
        ]
        reg, obj, cls = zip(*(level.split([4, 1, classes], 1) for level in levels), strict=True)
        losses = head.loss_by_feat(cls, reg, obj, truth, [{}] * len(truth))
        return losses["loss_bbox"], losses["loss_obj"], losses["loss_cls"], losses.get("loss_l1", 0)

    return run


LOSSES = {"mmdet": mmdet, "yolox": yolox, "yolox-0.3.0": lambda scene, use_l1: _yolox(scene, use_l1, yolox_030_head())}


def peer_loss(require, name, scene, use_l1):
    """Give its `run`, and its candidate rule."""
    _, rule, installed = PEERS[name]
    require(installed, f"{name} is not installed; run scripts/install-peers")
    return LOSSES[name](scene, use_l1), rule
