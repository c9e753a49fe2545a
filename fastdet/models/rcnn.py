"""Faster, Mask and Cascade R-CNN, which differ only in their settings, and are the base of Grid R-CNN and HTC."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fastdet.contract.postprocess import Detections
from fastdet.losses import rpn
from fastdet.losses.deltas import clipped, decode_deltas, delta_loss
from fastdet.losses.masks import Masks, checked_masks, mask_loss
from fastdet.losses.pyramid import Size, Truth, checked_truth
from fastdet.losses.sampling import Rois, Sample, sample_rois
from fastdet.models.detector import Detector, Explanation, MaskedDetections, Targets, padded_size
from fastdet.models.necks import TopDownPyramid
from fastdet.models.pooling import Pooler
from fastdet.models.pyramid import WIDTH, explanation_of
from fastdet.models.resnets import FixedResNet
from fastdet.models.roi_heads import BOX_SIDE, MASK_SIDE, BoxHead, MaskHead, ProposalHead
from fastdet.models.selection import select_detections
from fastdet.reference.anchors import anchor_grid

PREDICTED_PROPOSALS = 1000  # in an image, and on each level before NMS
ROIS_AT_A_TIME = 128  # for the heads that run on detections, whose number is the user's choice

Pool = Callable[[Rois, int], Tensor]


class Stage(NamedTuple):
    iou: float  # from which a RoI is positive
    units: tuple[float, float]  # of its shifts and of its log ratios
    weight: float


CASCADE = Stage(0.5, (0.1, 0.2), 1), Stage(0.6, (0.05, 0.1), 0.5), Stage(0.7, (0.033, 0.067), 0.25)


class Design(NamedTuple):
    stages: tuple[Stage, ...] = CASCADE[:1]
    masks: bool = False
    boxes: str | None = "per class"  # or "shared"; None for no regression
    # Smooth L1 for L1, no anchors over the image's edge, and 2,000 proposals for 1,000, as the first R-CNNs trained.
    classic: bool = False
    low_quality: bool = False  # whether an object takes its best proposal from another that fits it better


class Lesson(NamedTuple):
    """What the stages of one training step share."""

    pool: Pool
    size: Size
    truth: Truth
    masks: Masks | None


class Rcnn(Detector):
    output_names = ("p2", "p3", "p4", "p5", "p6")
    multi_label = True
    masks_flow = False  # from each stage's head into the next

    def __init__(
        self, classes: int, design: Design, *, backbone: str, caffe: bool = False, pretrained: bool = False
    ) -> None:
        super().__init__()
        self.classes, self.design = classes, design
        self.backbone = FixedResNet(backbone, levels=4, caffe=caffe, pretrained=pretrained)
        self.neck, self.rpn = TopDownPyramid(self.backbone.channels, WIDTH), ProposalHead()
        boxes = {"per class": classes, "shared": 1, None: 0}[design.boxes]
        self.box_heads = nn.ModuleList(BoxHead(classes, boxes) for _ in design.stages)
        self.mask_heads: Any = nn.ModuleList(
            MaskHead(classes, self.masks_flow and number > 0) for number in range(len(design.stages) * design.masks)
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        levels = self.neck(self.backbone(self.padded(images)))
        return *levels, levels[-1][:, :, ::2, ::2]

    def stages(self) -> list[nn.Module]:
        return self.backbone.parts()

    def pooler(self, levels: tuple[Tensor, ...], masks: Masks | None = None) -> tuple[Pool, dict[str, Tensor]]:
        """Also give the losses of any branch that works on the whole image."""
        return Pooler(levels[:-1], rpn.STRIDES[0]), {}

    def loss(self, images: Tensor, targets: Targets, masks: Masks | None = None) -> dict[str, Tensor]:
        if self.design.masks and not isinstance(masks, Masks):
            raise ValueError(f"{self.description.model} learns masks; pass them as loss(images, targets, Masks(...))")
        levels, size = self(images), (images.shape[2], images.shape[3])
        deltas, logits = self.rpn(levels)
        truth, proposals, parts = self.learn_proposals(deltas, logits, size, targets)
        masks = checked_masks(masks, truth, size) if self.design.masks and masks else None
        pool, own = self.pooler(levels, masks)
        lesson, parts = Lesson(pool, size, truth, masks), parts | own
        for number, stage in enumerate(self.design.stages):
            sample = self.sample(proposals, truth, number)
            own, proposals = self._learn_boxes(lesson, number, sample)
            own |= self.learn_positives(lesson, number, sample, proposals)
            suffix = number + 1 if len(self.design.stages) > 1 else ""
            parts |= {f"{name}{suffix}": stage.weight * loss for name, loss in own.items()}
        return parts

    def learn_proposals(
        self, deltas: Tensor, logits: Tensor, size: Size, targets: Targets
    ) -> tuple[Truth, Tensor, dict[str, Tensor]]:
        anchors, classic = rpn.rpn_anchors(padded := padded_size(size), deltas.device), self.design.classic
        truth = checked_truth(deltas, logits[..., None].expand(-1, -1, self.classes), anchors, *targets)
        matched = rpn.match_anchors(anchors, truth, size if classic else None)
        parts = rpn.rpn_losses(deltas, logits, anchors, truth, matched, classic / 9, self.random)
        return truth, rpn.propose(deltas, logits, anchors, size, padded, (2000, 2000 if classic else 1000)), parts

    def sample(self, proposals: Tensor, truth: Truth, stage: int) -> Sample:
        return sample_rois(proposals, truth, self.design.stages[stage].iou, self.design.low_quality, self.random)

    def _learn_boxes(self, lesson: Lesson, stage: int, sample: Sample) -> tuple[dict[str, Tensor], Tensor]:
        """Also give the next stage's proposals."""
        rois, units = Rois.of(sample.boxes), self.design.stages[stage].units
        labels = rois.take(lesson.truth.labels_at(sample.gt_index))
        logits, deltas = self.box_heads[stage](lesson.pool(rois, BOX_SIDE))
        parts = {"cls": rois.mean(cross_entropy(logits, labels % (self.classes + 1), reduction="none"))}
        if deltas is None:
            return parts, sample.boxes
        deltas = deltas.take_along_dim(labels.clamp(0, deltas.shape[2] - 1)[:, None, None], 2)[..., 0]
        objects = rois.take(lesson.truth.boxes_at(sample.gt_index))
        parts["box"] = rois.mean(delta_loss(deltas, rois.boxes, objects, labels >= 0, self.design.classic, *units))
        refined = rois.spread(clipped(decode_deltas(deltas.detach(), rois.boxes, *units), lesson.size), sample.boxes)
        return parts, refined.masked_fill(sample.is_truth[..., None], torch.nan)

    def learn_positives(self, lesson: Lesson, stage: int, sample: Sample, refined: Tensor) -> dict[str, Tensor]:
        """Give the losses of the heads that see only positives."""
        if not lesson.masks:
            return {}
        boxes, gt_index, _ = sample.positives()
        rois, head = Rois.of(boxes), self.mask_heads[stage]
        features = self._mask_features(lesson.pool(rois, MASK_SIDE), range(0 if self.masks_flow else stage, stage + 1))
        logits = head.logits(features[-1], rois.take(lesson.truth.labels_at(gt_index)).clamp(min=0))
        return {"mask": mask_loss(logits, lesson.masks, rois, rois.take(gt_index))}

    def _mask_features(self, pooled: Tensor, stages: range) -> list[Tensor]:
        features: list[Tensor] = []
        for stage in stages:
            features.append(self.mask_heads[stage](pooled, *features[-1:]))
        return features

    @torch.no_grad()
    def detect(self, outputs: tuple[Tensor, ...], size: Size, **options: Any) -> Detections:
        anchors = rpn.rpn_anchors(padded := padded_size(size), outputs[0].device)
        deltas, logits = self.rpn(outputs)
        proposals = rpn.propose(deltas, logits, anchors, size, padded, (PREDICTED_PROPOSALS, PREDICTED_PROPOSALS))
        (pool, _), rois, every = self.pooler(outputs), Rois.of(proposals), []
        for head, stage in zip(self.box_heads, self.design.stages, strict=True):
            logits, deltas = head(pool(rois, BOX_SIDE))
            boxes = rois.boxes[:, None]
            if deltas is not None:
                boxes = clipped(decode_deltas(deltas.permute(2, 0, 1), rois.boxes, *stage.units), size).transpose(0, 1)
            rois = rois._replace(boxes=boxes[:, 0].nan_to_num())
            every.append(logits)
        scores = torch.stack(every).mean(0).softmax(1)[:, :-1]
        found = select_detections(rois.spread(boxes, proposals), rois.spread(scores, proposals), **options)
        return self.finish(found, pool, size)

    def finish(self, found: Detections, pool: Pool, size: Size) -> Detections:
        """Run the heads that see only detections."""
        if not self.design.masks:
            return found

        def masks_of(rois: Rois) -> Tensor:
            features, labels = self._mask_features(pool(rois, MASK_SIDE), range(len(self.mask_heads))), found.labels
            logits = [head.logits(own, rois.take(labels)) for head, own in zip(self.mask_heads, features, strict=True)]
            return torch.stack(logits).float().sigmoid().mean(0)

        return MaskedDetections.of(found, for_each_detection(found, masks_of))

    def explain(self, image: Tensor, targets: Targets) -> Explanation:
        """The proposal network's: an object that it misses is lost to the later stages."""
        size, truth = (image.shape[2], image.shape[3]), Truth(targets.boxes[0][None], targets.labels[0][None])
        anchors = rpn.rpn_anchors(padded_size(size), image.device)
        matched = rpn.match_anchors(anchors, truth, size if self.design.classic else None)
        points = anchor_grid(padded_size(size), rpn.STRIDES, 0, image.device).repeat_interleave(rpn.ANCHORS_A_CELL, 0)
        return explanation_of(points, truth.boxes[0], matched.gt_index[0])


def for_each_detection(found: Detections, head: Callable[[Rois], Tensor]) -> Tensor:  # [B, D, ...], padded with 0
    rois = Rois.of(found.boxes.where(found.labels[..., None] >= 0, torch.nan))
    rois = rois.only(rois.filled.nonzero()[:, 0])
    values = torch.cat([head(chunk) for chunk in rois.chunks(ROIS_AT_A_TIME)])[: len(rois.places)]
    return rois.spread(values, found.boxes).nan_to_num_()
