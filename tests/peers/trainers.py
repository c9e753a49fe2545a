"""Each framework's own small model, behind one interface.

`losses(batch)` gives a list of scalars; `detect(images)` each image's rows of box, score and label.
`assigners()` lists (object, method, to_gt_index) for the calls in which the framework assigns.
"""

import importlib
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

from tests.inputs import from_corners

LOW_SCORE = 1e-3


class Yolox:
    def __init__(self, classes):
        models = importlib.import_module("yolox.models")
        names = (
            ("YOLOX", "YOLOPAFPN", "YOLOXHead")
            if hasattr(models, "YOLOX")
            else ("YoloxModule", "YoloPafpn", "YoloxHead")
        )
        whole, neck, head = (getattr(models, name) for name in names)
        self.model = whole(neck(0.33, 0.25, depthwise=True), head(classes, 0.25, depthwise=True))  # Nano
        self.model.head.initialize_biases(1e-2)
        self.model.head.use_l1 = True
        self.classes = classes

    def losses(self, batch):
        rows = [
            torch.cat([labels[:, None], from_corners(boxes, "cxcywh")], 1)
            for boxes, labels in zip(*batch[1:], strict=True)
        ]
        losses = self.model(batch.images, pad_sequence(rows, batch_first=True))
        return [losses[name] for name in ("iou_loss", "conf_loss", "cls_loss", "l1_loss")]

    def detect(self, images):
        found = importlib.import_module("yolox.utils").postprocess(self.model(images), self.classes, LOW_SCORE, 0.65)
        return [torch.cat([rows[:, :4], rows[:, 4:5] * rows[:, 5:6], rows[:, 6:]], 1) for rows in found]

    def assigners(self):
        def to_gt_index(result):
            return torch.full(result[1].shape, -1).masked_scatter(result[1], result[3])[None]

        return [(self.model.head, "get_assignments", to_gt_index)]


class Mmdet:
    def __init__(self, config, classes):
        import mmdet
        from mmdet.registry import MODELS
        from mmengine import Config, MMLogger

        model = Config.fromfile(Path(mmdet.__file__).parent / ".mim" / "configs" / config).model
        model.backbone.init_cfg, model.bbox_head.num_classes, model.data_preprocessor = None, classes, None
        model.test_cfg.score_thr = LOW_SCORE
        if model.backbone.type == "ResNet":  # from scratch, and small
            model.backbone.update(depth=18, base_channels=8, frozen_stages=-1, norm_eval=False)
            model.neck.update(in_channels=[8, 16, 32, 64], out_channels=32)
            model.bbox_head.update(in_channels=32, feat_channels=32)
        self.model = MODELS.build(model)
        MMLogger.get_current_instance().setLevel("ERROR")
        self.model.bbox_head.init_weights()
        self.model.bbox_head.use_l1 = True
        for module in self.model.modules():
            if isinstance(module, torch.nn.SyncBatchNorm):
                module.__class__ = torch.nn.BatchNorm2d

    def samples(self, images):
        from mmdet.structures import DetDataSample

        shapes = dict.fromkeys(("img_shape", "pad_shape", "ori_shape"), tuple(images.shape[2:]))
        return [DetDataSample(metainfo=shapes | {"scale_factor": (1.0, 1.0)}) for _ in images]

    def losses(self, batch):
        from mmengine.structures import InstanceData

        samples = self.samples(batch.images)
        for sample, boxes, labels in zip(samples, *batch[1:], strict=True):
            sample.gt_instances = InstanceData(bboxes=boxes, labels=labels)
        losses = self.model.loss(batch.images / 255, samples)
        return [sum(losses[name]) if isinstance(losses[name], list) else losses[name] for name in sorted(losses)]

    def detect(self, images):
        found = (sample.pred_instances for sample in self.model.predict(images / 255, self.samples(images)))
        return [torch.cat([own.bboxes, own.scores[:, None], own.labels[:, None]], 1) for own in found]

    def assigners(self):
        return [(self.model.bbox_head.assigner, "assign", lambda result: (result.gt_inds - 1).clamp(min=-1)[None])]


class Ultralytics:
    def __init__(self, config, classes):
        from ultralytics.cfg import get_cfg
        from ultralytics.nn.tasks import DetectionModel

        self.model = DetectionModel(config, nc=classes, verbose=False)
        self.model.args = get_cfg()

    def losses(self, batch):
        images = torch.cat([torch.full_like(labels, image) for image, labels in enumerate(batch.labels)])
        boxes = from_corners(torch.cat(batch.boxes), "cxcywh") / batch.images.shape[-1]
        return list(
            self.model(
                {"img": batch.images / 255, "batch_idx": images, "cls": torch.cat(batch.labels), "bboxes": boxes}
            )[0]
        )

    def detect(self, images):
        from ultralytics.utils.nms import non_max_suppression

        self.model.end2end = False  # so that a model with both heads goes through NMS
        return non_max_suppression(self.model(images / 255), LOW_SCORE, 0.7, multi_label=True, max_time_img=60)

    def assigners(self):
        self.model.criterion = criterion = getattr(self.model, "criterion", None) or self.model.init_criterion()
        losses = [criterion.one2many, criterion.one2one] if hasattr(criterion, "one2one") else [criterion]
        return [(loss.assigner, "forward", lambda result: result[4].where(result[3], -1)) for loss in losses]


# name: the framework as `using` knows it, and how to make the trainer from a number of classes
TRAINERS = {
    "yolox": ("yolox", Yolox),
    "yolox-0.3.0": ("yolox-0.3.0", Yolox),
    "yolox-main": ("yolox-main", Yolox),
    "bytetrack": ("bytetrack", Yolox),
    "mmdet-yolox": ("mmdet", lambda classes: Mmdet("yolox/yolox_nano_8xb8-300e_coco.py", classes)),
    "mmdet-rtmdet": ("mmdet", lambda classes: Mmdet("rtmdet/rtmdet_tiny_8xb32-300e_coco.py", classes)),
    "mmdet-atss": ("mmdet", lambda classes: Mmdet("atss/atss_r50_fpn_1x_coco.py", classes)),
    "mmdet-retinanet": ("mmdet", lambda classes: Mmdet("retinanet/retinanet_r50_fpn_1x_coco.py", classes)),
    "ultralytics-yolo11": ("ultralytics", lambda classes: Ultralytics("yolo11n.yaml", classes)),
    "ultralytics-yolo26": ("ultralytics", lambda classes: Ultralytics("yolo26n.yaml", classes)),
}
