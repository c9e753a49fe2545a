"""MMDetection's two-stage detectors, and the means to make it draw the same samples as fastdet."""

import math
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from fastdet import models
from tests.peers.one_stage import OneStage

CONFIGS = {
    "faster-rcnn": "faster_rcnn/faster-rcnn_r50_fpn_1x_coco",
    "mask-rcnn": "mask_rcnn/mask-rcnn_r50_fpn_1x_coco",
    "cascade-rcnn": "cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco",
    "cascade-mask-rcnn": "cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco",
    "grid-rcnn": "grid_rcnn/grid-rcnn_r50_fpn_gn-head_2x_coco",
    "htc": "htc/htc_r50_fpn_1x_coco",
}
OUR_NAMES = {"rpn_cls": "rpn_cls", "rpn_bbox": "rpn_box", "bbox": "box", "semantic_seg": "semantic"}


class MaskedBatch(NamedTuple):
    images: torch.Tensor
    boxes: list
    labels: list
    maps: tuple  # each image's [Gi, H, W] masks, and the [B, H, W] stuff maps

    @classmethod
    def of(cls, batch):
        """With an ellipse in each box, and stuff in blocks."""
        (images, _, height, width), device = batch.images.shape, batch.images.device
        y, x = torch.arange(height, device=device)[:, None] + 0.5, torch.arange(width, device=device) + 0.5
        sides = (boxes.T[..., None, None] for boxes in batch.boxes)
        masks = [((2 * x - a - c) / (c - a)) ** 2 + ((2 * y - b - d) / (d - b)) ** 2 < 1 for a, b, c, d in sides]
        stuff = (x // 13 + 7 * (y // 11)).long().expand(images, -1, -1) % 200
        return cls(*batch, (masks, stuff.where(stuff < 183, 255)))

    def ours(self):
        boxes, labels = (pad_sequence(part, batch_first=True, padding_value=-1) for part in self[1:3])
        cells = self.maps[1][:, ::8, ::8]
        masks = models.Masks(pad_sequence(self.maps[0], batch_first=True), None, cells.where(cells < 255, -1))
        return self.images, models.Targets(boxes, labels), masks


class TwoStage(OneStage):
    configs = CONFIGS

    def __init__(self, *arguments, rois=512, **options):
        self.rois = rois
        super().__init__(*arguments, **options)

    def heads(self, settings):
        stages = settings.train_cfg.rcnn
        for stage in stages if isinstance(stages, list) else [stages]:
            stage.sampler.num = self.rois
        parts = (settings.roi_head.get(name) or [] for name in ("bbox_head", "mask_head"))
        return [head for part in parts for head in (part if isinstance(part, list) else [part])]

    @torch.no_grad()
    def _settle(self, batch):
        """Each layer of the heads is scaled on its first input, so that no signal fades on its way through."""
        spreads = {"rpn_reg": 0.15, "fc_reg": 1.0, "fc_cls": 2.0, "conv_logits": 2.0, "deconv2": 2.0}

        def spread_once(module, std):
            def hook(_, inputs, outputs):
                handle.remove()
                module.weight *= (gain := std / outputs.std())
                module.bias *= gain
                return outputs * gain

            handle = module.register_forward_hook(hook)

        for name, module in self.model.named_modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.train().momentum = 1.0
                module.weight.uniform_(0.3, 0.8), module.bias.normal_(0.5, 0.2)
            elif "head" in name and isinstance(module, torch.nn.Conv2d | torch.nn.ConvTranspose2d | torch.nn.Linear):
                spread_once(module, spreads.get(name.rpartition(".")[2], 1.0))
        self.model(**self.inputs(batch), mode="loss")

    def losses(self, batch):
        return named_losses(self.model(**self.inputs(batch), mode="loss"))

    def average_htcs_masks(self):
        """MMDetection 3.3.0 runs all three mask heads, but keeps only the last one's logits."""
        head, logits = self.model.roi_head, []
        for stage in head.mask_head:
            stage.conv_logits.register_forward_hook(lambda *call: logits.append(call[2]))
        forward = head._mask_forward

        def every_stage(*arguments, training=True, **options):
            logits.clear()
            found = forward(*arguments, training=training, **options)
            return found if training else {"mask_preds": list(logits)}

        head._mask_forward = every_stage


def named_losses(losses):
    found = {}
    for key, own in losses.items():
        stage, is_loss, name = key.partition("loss_")
        if is_loss:
            suffix = int(stage[1]) + 1 if stage else ""
            found[f"{OUR_NAMES.get(name, name)}{suffix}"] = (sum(own) if isinstance(own, list) else own).sum()
    return found


def sample_alike(monkeypatch):
    """Both take the first of the candidates, and jitter a RoI by its place."""
    from mmdet.models.task_modules.samplers import RandomSampler

    def uniform(shape, device, random=None):
        if len(shape) < 3 and shape[-1:] != (4,):
            return torch.linspace(0.99, 0, shape[-1], device=device).expand(shape).clone()
        return (torch.arange(math.prod(shape[-2:]), device=device) * 0.37 % 1).view(shape[-2:]).expand(shape)

    monkeypatch.setattr("fastdet.losses.sampling.uniform", uniform)
    monkeypatch.setattr(RandomSampler, "random_choice", lambda _, gallery, count: gallery[:count])
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda x, low, high: low + (high - low) * uniform(x.shape, x.device))
