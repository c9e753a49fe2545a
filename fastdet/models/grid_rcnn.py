"""Grid R-CNN (Lu et al., 2019), in its "Plus" form: boxes from the heat maps of a 3 x 3 grid of points."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from fastdet.contract.postprocess import Detections
from fastdet.losses import sampling
from fastdet.losses.deltas import clipped
from fastdet.losses.grid import GRID, decode_grid, grid_targets, jittered
from fastdet.losses.pyramid import Size
from fastdet.losses.sampling import Rois, Sample
from fastdet.models.heads import PRIOR_LOGIT
from fastdet.models.precision import GroupNorm
from fastdet.models.pyramid import WIDTH
from fastdet.models.rcnn import Design, Lesson, Pool, Rcnn, for_each_detection
from fastdet.models.roi_heads import MASK_SIDE, initialised
from fastdet.models.winograd import Conv3x3

POINTS, POINT_WIDTH = GRID**2, 64
GRID_WIDTH = POINTS * POINT_WIDTH
GRID_ROIS = 96  # for each image of a batch, at most
GRID_WEIGHT = 15
# Each point, with each of its neighbours.
EDGES = [
    (point, other)
    for point, other in itertools.product(range(POINTS), repeat=2)
    if abs(point // GRID - other // GRID) + abs(point % GRID - other % GRID) == 1
]


class Fusion(nn.Sequential):
    """Gives each point the sum of its neighbours' messages. One grouped convolution makes those of all edges."""

    senders: Tensor
    receivers: Tensor

    def __init__(self) -> None:
        width = len(EDGES) * POINT_WIDTH
        spatial, mixing = nn.Conv2d(width, width, 5, 1, 2, groups=width), nn.Conv2d(width, width, 1, groups=len(EDGES))
        super().__init__(
            *(initialised(conv, (2 / conv.weight[:POINT_WIDTH, 0].numel()) ** 0.5) for conv in (spatial, mixing))
        )
        for name, points in zip(("receivers", "senders"), zip(*EDGES, strict=True), strict=True):
            self.register_buffer(name, torch.tensor(points), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        points = x.movedim(1, 3).unflatten(3, (POINTS, POINT_WIDTH))
        messages = super().forward(points.index_select(3, self.senders).flatten(3).movedim(3, 1))
        messages = messages.movedim(1, 3).unflatten(3, (len(EDGES), POINT_WIDTH))
        sums: Tensor = messages.new_zeros(points.shape).index_add_(3, self.receivers, messages)
        return sums.flatten(3).movedim(3, 1)


class GridHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        convs = Conv3x3(WIDTH, GRID_WIDTH, 2), *(Conv3x3(GRID_WIDTH, GRID_WIDTH) for _ in range(7))
        self.convs = nn.Sequential(
            *(nn.Sequential(initialised(conv), GroupNorm(36, GRID_WIDTH), nn.ReLU(inplace=True)) for conv in convs)
        )
        self.first_order, self.second_order = Fusion(), Fusion()
        self.heat_maps = nn.Sequential(
            initialised(nn.ConvTranspose2d(GRID_WIDTH, GRID_WIDTH, 4, 2, 1, groups=POINTS), 0.001),
            GroupNorm(POINTS, GRID_WIDTH),
            nn.ReLU(inplace=True),
            initialised(nn.ConvTranspose2d(GRID_WIDTH, POINTS, 4, 2, 1, groups=POINTS), 0.001, PRIOR_LOGIT),
        )

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """Give the points' features with their neighbours' fused in, and without."""
        x = self.convs(pooled.contiguous(memory_format=torch.channels_last))
        return x + self.second_order(x + self.first_order(x)), x


class GridRcnn(Rcnn):
    def __init__(self, classes: int, **options: Any) -> None:
        super().__init__(classes, Design(boxes=None, classic=True, low_quality=True), **options)
        self.grid = GridHead()

    def learn_positives(self, lesson: Lesson, stage: int, sample: Sample, refined: Tensor) -> dict[str, Tensor]:
        boxes, gt_index, _ = sample.positives()
        rois = Rois.of(jittered(boxes, lesson.size, self.random))
        keys = sampling.uniform(rois.filled.shape, boxes.device, self.random) + rois.filled
        chosen = keys.topk(min(GRID_ROIS * len(boxes), len(keys))).indices
        rois = rois.only(chosen)
        targets = grid_targets(rois.boxes, rois.take(lesson.truth.boxes_at(gt_index))).float()
        misses = [
            binary_cross_entropy_with_logits(self.grid.heat_maps(features).float(), targets, reduction="none")
            for features in self.grid(lesson.pool(rois, MASK_SIDE))
        ]
        return {"grid": GRID_WEIGHT * rois.mean((misses[0] + misses[1]).mean((1, 2, 3)))}

    def finish(self, found: Detections, pool: Pool, size: Size) -> Detections:
        def boxes_of(rois: Rois) -> Tensor:
            return clipped(decode_grid(self.grid.heat_maps(self.grid(pool(rois, MASK_SIDE))[0]), rois.boxes), size)

        return found._replace(boxes=for_each_detection(found, boxes_of))
