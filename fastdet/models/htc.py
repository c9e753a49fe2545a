"""Hybrid Task Cascade (Chen et al., 2019): masks on each stage's refined boxes, flowing on, with semantic context."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from fastdet.contract.common import check_choice
from fastdet.losses.masks import SEMANTIC_STRIDE, STUFF_CLASSES, Masks, semantic_loss
from fastdet.losses.sampling import Rois, Sample
from fastdet.models.pooling import Pooler
from fastdet.models.precision import resized
from fastdet.models.pyramid import WIDTH
from fastdet.models.rcnn import CASCADE, Design, Lesson, Pool, Rcnn
from fastdet.models.roi_heads import MASK_SIDE, activated, four_convolutions, initialised
from fastdet.models.winograd import Conv1x1


class SemanticBranch(nn.Module):
    def __init__(self, source: str, classes: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(activated(Conv1x1(WIDTH, WIDTH)) for _ in Rcnn.output_names)
        self.convs, self.embedding = four_convolutions(), activated(Conv1x1(WIDTH, WIDTH))
        # Named for what it learns, so that fine-tuning on the other kind starts it afresh.
        self.source, self.cls = source, nn.ModuleDict({source: initialised(nn.Conv2d(WIDTH, classes, 1), 0.01)})

    def forward(self, levels: tuple[Tensor, ...]) -> Tensor:
        alike = (resized(level, levels[1].shape[2:]) for level in levels)
        features: Tensor = self.convs(sum(lateral(x) for lateral, x in zip(self.laterals, alike, strict=True)))
        return features


class HybridTaskCascade(Rcnn):
    masks_flow = True

    def __init__(self, classes: int, *, semantic: str = "masks", **options: Any) -> None:
        """The semantic branch learns "stuff" maps, or from the "masks" each class and then the background."""
        super().__init__(
            classes, Design(CASCADE, masks=True, boxes="shared", classic=True, low_quality=True), **options
        )
        check_choice("semantic", semantic, counts := {"masks": classes + 1, "stuff": STUFF_CLASSES, "none": 0})
        self.semantic = SemanticBranch(semantic, counts[semantic]) if counts[semantic] else None

    def pooler(self, levels: tuple[Tensor, ...], masks: Masks | None = None) -> tuple[Pool, dict[str, Tensor]]:
        plain, parts = super().pooler(levels)
        if not self.semantic:
            return plain, parts
        features = self.semantic(levels)
        if masks and masks.semantic is not None:
            parts["semantic"] = 0.2 * semantic_loss(self.semantic.cls[self.semantic.source](features), masks.semantic)
        context = Pooler([self.semantic.embedding(features)], SEMANTIC_STRIDE)

        def fused(rois: Rois, side: int) -> Tensor:
            around = context(rois, MASK_SIDE)
            return plain(rois, side) + (around if side == MASK_SIDE else avg_pool2d(around, MASK_SIDE // side))

        return fused, parts

    def learn_positives(self, lesson: Lesson, stage: int, sample: Sample, refined: Tensor) -> dict[str, Tensor]:
        return super().learn_positives(lesson, stage, self.sample(refined, lesson.truth, stage), refined)
