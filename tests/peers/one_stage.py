"""MMDetection's one-stage detectors, from its own configs, and checkpoints as its trainer writes them."""

from pathlib import Path

import torch

from fastdet.models import mmdet_weights

CONFIGS = {
    "retinanet": "retinanet/retinanet_r50_fpn_1x_coco",
    "ghm": "ghm/retinanet_r50_fpn_ghm-1x_coco",
    "fsaf-free": "fsaf/fsaf_r50_fpn_1x_coco",
    "foveabox": "foveabox/fovea_r50_fpn_4xb4-1x_coco",
    "vfnet": "vfnet/vfnet_r50_fpn_1x_coco",
    "fcos": "fcos/fcos_r50-caffe_fpn_gn-head-center-normbbox-centeronreg-giou_1x_coco",
    "fcos, first version": "fcos/fcos_r50-caffe_fpn_gn-head_1x_coco",
    "atss": "atss/atss_r50_fpn_1x_coco",
}


def config_of(name):
    import mmdet
    from mmengine import Config

    return Config.fromfile(Path(mmdet.__file__).parent / ".mim" / "configs" / f"{CONFIGS.get(name, name)}.py")


def samples(batch):
    from mmdet.structures import DetDataSample
    from mmdet.structures.mask import BitmapMasks
    from mmengine.structures import InstanceData, PixelData

    size = tuple(batch.images.shape[2:])
    found = [
        DetDataSample(
            metainfo=dict.fromkeys(("img_shape", "pad_shape", "ori_shape"), size) | {"scale_factor": (1.0, 1.0)},
            gt_instances=InstanceData(bboxes=boxes, labels=labels),
        )
        for boxes, labels in zip(batch.boxes, batch.labels, strict=True)
    ]
    for sample, masks, stuff in zip(found, *getattr(batch, "maps", ((), ())), strict=False):
        sample.gt_instances.masks = BitmapMasks(masks.byte().cpu().numpy(), *size)
        sample.gt_sem_seg = PixelData(sem_seg=stuff[None])
    return found


class OneStage:
    configs = CONFIGS

    def __init__(self, name, classes, batch, depth=50):
        """Its random weights are scaled by `batch`, so that scores and boxes spread as trained ones do."""
        from mmdet.registry import MODELS
        from mmengine import MMLogger

        self.config = config_of(self.configs[name])
        settings = self.config.model
        settings.backbone.update(depth=depth, init_cfg=None)
        settings.neck.in_channels = [width // (4 if depth < 50 else 1) for width in settings.neck.in_channels]
        for head in self.heads(settings):
            head.num_classes = classes
        MMLogger.get_current_instance().setLevel("ERROR")
        self.model = MODELS.build(settings).to(batch.images.device)
        self._settle(batch)
        self.model.train()

    def heads(self, settings):
        return [settings.bbox_head]

    @torch.no_grad()
    def _settle(self, batch):
        for name, module in self.model.named_modules():
            if isinstance(module, torch.nn.BatchNorm2d | torch.nn.GroupNorm):
                module.train().momentum = 1.0
                module.weight.uniform_(0.3, 0.8), module.bias.normal_(0.5, 0.2)
            elif isinstance(module, torch.nn.Conv2d) and name.startswith("bbox_head") and "." not in name[10:]:
                module.register_forward_pre_hook(_Spread(name))
            elif hasattr(module, "scale") and isinstance(module.scale, torch.Tensor):
                module.scale.uniform_(0.8, 1.2)
        self.model(self.inputs(batch)["inputs"])

    def inputs(self, batch):
        return self.model.data_preprocessor({"inputs": list(batch.images), "data_samples": samples(batch)}, True)

    def losses(self, batch):
        return named_losses(self.model(**self.inputs(batch), mode="loss"))

    def detect(self, batch):
        with torch.no_grad():
            found = self.model.eval()(**self.inputs(batch), mode="predict")
        self.model.train()
        return [sample.pred_instances for sample in found]

    def gradient_errors(self, ours):
        """Give the relative error of each of our tensors' gradients."""
        gradients = {key: weight.grad for key, weight in self.model.named_parameters() if weight.grad is not None}
        zeros = {key: torch.zeros_like(tensor) for key, tensor in self.model.state_dict().items()}
        gradients = mmdet_weights.convert(zeros | gradients, self.meta()).tensors
        pairs = [(weight.grad, gradients[key]) for key, weight in ours.named_parameters() if gradients[key].any()]
        assert len(pairs) > 60
        return [(own - expected).norm() / expected.norm() for own, expected in pairs]

    def meta(self, names=None):
        return {"cfg": self.config.pretty_text, "dataset_meta": {"classes": names}}

    def save(self, path, names=None):
        from mmengine import MessageHub

        (hub := MessageHub("checkpoint")).update_scalar("train/loss", 1.5)
        torch.save(
            {"meta": self.meta(names), "state_dict": self.model.state_dict(), "message_hub": hub.state_dict()}, path
        )
        return path


class _Spread:
    """Rescales a predictor once, on its first input."""

    def __init__(self, name):
        self.is_done = False
        self.mean, self.std = (-5, 1.5) if name.endswith("cls") else (0.6, 0.5)
        self.mean = -1.2 if name.endswith("vfnet_reg") else self.mean

    def __call__(self, conv, inputs):
        if not self.is_done:
            self.is_done, outputs = True, torch.conv2d(inputs[0], conv.weight, None, 1, 1)
            conv.weight *= (gain := self.std / outputs.std((0, 2, 3)))[:, None, None, None]
            conv.bias.copy_(self.mean - outputs.mean((0, 2, 3)) * gain)


OUR_NAMES = {"loss_cls": "cls", "loss_bbox": "box", "loss_centerness": "centerness", "loss_bbox_rf": "refined"}


def named_losses(losses):
    return {
        ours: sum(own) if isinstance(own := losses[theirs], list) else own
        for theirs, ours in OUR_NAMES.items()
        if theirs in losses
    }
