"""Grid R-CNN's heat maps. The nine points go down each column of the 3 x 3 grid, from the left.

A point may lie outside its RoI, so positions are mapped onto a region twice as large, of 56 x 56 cells. Each point's
heat map is the 28 x 28 of them around its usual place.
"""

import torch
from torch import Tensor

from fastdet.losses import sampling
from fastdet.losses.deltas import clipped
from fastdet.losses.pyramid import Size

GRID, SIDE = 3, 28
JITTER = 0.15


def jittered(boxes: Tensor, size: Size, random: sampling.Random) -> Tensor:  # [..., 4]
    shift, growth = ((sampling.uniform(boxes.shape, boxes.device, random) * 2 - 1) * JITTER).split(2, -1)
    low, high = boxes.split(2, -1)
    center, half = (low + high) / 2 + (high - low) * shift, (high - low) * (1 + growth) / 2
    return clipped(torch.cat([center - half, center + half], -1), (size[0] - 1, size[1] - 1))


def _layout(device: torch.device) -> Tensor:  # [9, 2]
    """Each point's place across its box, from 0 to 1, as x and y."""
    points = torch.arange(GRID**2, device=device)
    return torch.stack([points // GRID, points % GRID], 1) / (GRID - 1)


def grid_targets(rois: Tensor, objects: Tensor) -> Tensor:  # [R, 4] each -> [R, 9, 28, 28] bool
    """Mark each point's cell and its four neighbours. A RoI of 1.5 pixels or less has no marks."""
    layout, sides = _layout(rois.device), rois[:, None, 2:] - rois[:, None, :2]
    points = objects[:, None, :2] * (1 - layout) + objects[:, None, 2:] * layout
    cells = ((points - (rois[:, None, :2] - sides / 2)) / (2 * sides) * (2 * SIDE)).trunc() - layout * SIDE
    cells = cells.where((2 * sides > GRID).all(-1, keepdim=True), torch.nan)
    across, down = (torch.arange(SIDE, device=rois.device) - cells[..., None]).abs().unbind(2)
    return down[..., None] + across[..., None, :] <= 1


def decode_grid(logits: Tensor, rois: Tensor) -> Tensor:  # [R, 9, 28, 28], [R, 4] -> [R, 4]
    """Each side is the mean of the three points on it, by their confidence."""
    best, cell = logits.float().flatten(2).max(2)
    cells = torch.stack([cell % SIDE, cell // SIDE], 2) + _layout(rois.device) * SIDE
    sides = rois[:, None, 2:] - rois[:, None, :2]
    x, y = ((cells + 0.5) / SIDE * sides + rois[:, None, :2] - sides / 2).unflatten(1, (GRID, GRID)).unbind(3)
    trust = torch.nn.functional.logsigmoid(best).unflatten(1, (GRID, GRID))
    x, y = (x * trust.softmax(2)).sum(2), (y * trust.softmax(1)).sum(1)
    return torch.stack([x[:, 0], y[:, 0], x[:, -1], y[:, -1]], 1)
