"""VarifocalNet (Zhang et al., 2021): a first box picks nine points, which refine it and predict its IoU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import grid_sample

from fastdet.contract.common import working_dtype
from fastdet.losses.pyramid import STRIDES, DenseLoss, Size, cell_numbers
from fastdet.losses.vfnet import decode_vfnet, vfnet_loss
from fastdet.models.detector import Targets
from fastdet.models.pyramid import WIDTH, PyramidDetector
from fastdet.models.towers import as_rows, class_predictor, convolution, level_scales, tower

UNIT = 8  # of the first box's distances, in strides
GRADIENT_SHARE = 0.1  # of what reaches the first box through its points


class VarifocalNet(PyramidDetector):
    output_names = ("distances", "class_logits", "first_distances")
    p7_after_relu, cell_offset = True, 0

    def __init__(self, classes: int, **options: Any) -> None:
        super().__init__(_StarHead(classes), **options)

    def assess(self, outputs: tuple[Tensor, ...], size: Size, targets: Targets) -> DenseLoss:
        refined, cls, first = outputs
        return vfnet_loss(refined, cls, first, size, *targets, average_over_ranks=self.training)

    def decode(self, regression: Tensor, size: Size) -> Tensor:
        return decode_vfnet(regression, size)


class _StarHead(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.cls_tower, self.reg_tower, self.first_tower = (tower(depth, norm=True, bias=False) for depth in (3, 3, 1))
        self.cls_star, self.reg_star = _StarConvolution(), _StarConvolution()
        self.cls, self.reg, self.refine = class_predictor(classes), convolution(4), convolution(4)
        self.scales, self.refine_scales = level_scales(), level_scales()

    def forward(self, features: list[Tensor]) -> tuple[Tensor, ...]:
        refined, cls, first = zip(*(self._level(level, x) for level, x in enumerate(features)), strict=True)
        return as_rows(refined, 4), as_rows(cls, self.cls.out_channels), as_rows(first, 4)

    def _level(self, level: int, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        for_reg = self.reg_tower(x)
        in_cells = (self.reg(self.first_tower(for_reg)).float() * self.scales[level]).exp() * UNIT
        star = _star(in_cells.detach().lerp(in_cells, GRADIENT_SHARE))
        factor = (self.refine(self.reg_star(for_reg, star)).float() * self.refine_scales[level]).exp()
        first = in_cells * STRIDES[level]
        return first.detach() * factor, self.cls(self.cls_star(self.cls_tower(x), star)), first


def _star(distances: Tensor) -> Tensor:  # [B, 4, H, W] in cells -> [B, 9 H, W, 2], as grid_sample takes points
    """Each box's corners, and where the cell's row and column meet its sides and each other."""
    (left, top, right, bottom), (rows, columns) = distances.unbind(1), distances.shape[2:]
    x, y = (cells.expand_as(left) for cells in cell_numbers(rows, columns, distances.device))
    xs = (2 * torch.stack([x - left, x, x + right], 1) + 1) / columns - 1
    ys = (2 * torch.stack([y - top, y, y + bottom], 1) + 1) / rows - 1
    return torch.stack(torch.broadcast_tensors(xs[:, None], ys[:, :, None]), -1).flatten(1, 3)


class _StarConvolution(nn.Module):
    """A deformable convolution and ReLU. grid_sample is faster than torchvision's on the CPU, and exports."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = convolution(bias=None).weight

    def forward(self, x: Tensor, star: Tensor) -> Tensor:
        dtype = working_dtype(x)
        samples = grid_sample(x.to(dtype).contiguous(), star.to(dtype), align_corners=False).view(
            x.shape[0], 9 * WIDTH, -1
        )
        return (samples.mT @ self.weight.flatten(1).T).relu().view(-1, *x.shape[2:], WIDTH).permute(0, 3, 1, 2)
