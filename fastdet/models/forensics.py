"""What a YOLOX's batch norms show of its training, where a checkpoint does not say it."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastdet.models.blocks import ACTIVATIONS, Bottleneck, ConvBlock, CrossStage, Focus

CLEARLY_BETTER = 1.25  # times less error; in models that were trained with SiLU, its own was at most 0.6 of the others'
GOOD_FIT = 0.25  # deviations; weights that moved under frozen statistics fit no activation
MAX_NORMALISED_MEAN = 3.0  # ImageNet's statistics put pixels from -2.2 to 2.7
MAX_NORMALISED_VARIANCE = 50.0  # normalised photos gave 0.1 to 8, and dark micrographs from 0 to 255 gave 130


def activation_errors(detector: nn.Module) -> dict[str, float]:
    """Give each activation's median error in predicting a block's running means from the block before, in deviations.

    A batch norm's output is nearly normal, with its bias as the mean and its weight as the deviation. That gives the
    activation's mean, and the next convolution is linear.
    """
    quantiles = torch.special.ndtri((torch.arange(64) + 0.5) / 64)
    errors: dict[str, list[Tensor]] = {name: [] for name in ACTIVATIONS}
    with torch.no_grad():
        for before, after in _consecutive_blocks(detector):
            source, target = _statistics(before), _statistics(after)
            # A channel that died in training has a variance under eps, and so less spread than its weight says.
            deviation = before.norm.weight * (source.variance / (source.variance + before.norm.eps)).sqrt()
            weights = after.conv.weight.sum((2, 3), keepdim=True)
            for name, activation in ACTIVATIONS.items():
                means = activation()(before.norm.bias[:, None] + deviation[:, None] * quantiles).mean(1)
                predicted = nn.functional.conv2d(means[:, None, None], weights, groups=after.conv.groups).flatten()
                missed = (predicted - target.mean) / (target.variance + after.norm.eps).sqrt()
                errors[name].append(missed.abs().mean())
    return {name: float(torch.stack(own).median()) for name, own in errors.items()}


def better_activations(detector: nn.Module, activation: str) -> list[str]:
    """Name those that fit clearly better than this one, the best first. ReLU and LeakyReLU are too alike to compare."""
    if _has_seen_nothing(_stem(detector)):
        return []
    errors = activation_errors(detector)
    rectifiers = sorted(("relu", "lrelu"), key=errors.__getitem__)
    own, others = (["silu"], rectifiers) if activation == "silu" else (rectifiers, ["silu"])
    best = errors[others[0]]
    return others if best < GOOD_FIT and best * CLEARLY_BETTER < errors[own[0]] else []


class _Statistics(NamedTuple):
    mean: Tensor
    variance: Tensor


def _statistics(block: ConvBlock) -> _Statistics:
    return _Statistics(block.norm.get_buffer("running_mean"), block.norm.get_buffer("running_var"))


def _stem(detector: nn.Module) -> ConvBlock:
    return next(module for module in detector.modules() if isinstance(module, ConvBlock))


def _has_seen_nothing(block: ConvBlock) -> bool:
    return bool((_statistics(block).variance == 1).all())


def _consecutive_blocks(detector: nn.Module) -> Iterator[tuple[ConvBlock, ConvBlock]]:
    """Give pairs in which the second takes just the first's output, through a 1 x 1 kernel that sees no padding."""
    for module in detector.modules():
        chain: list[nn.Module] = []
        if isinstance(module, nn.Sequential):
            chain = list(module)
        elif isinstance(module, CrossStage):
            chain = [module.enter, module.blocks[0]]
        for first, second in itertools.pairwise(chain):
            before, after = _last_block(first), _first_block(second)
            if before and after and after.conv.kernel_size == (1, 1):
                yield before, after


def _first_block(module: nn.Module) -> ConvBlock | None:
    if isinstance(module, Bottleneck):
        return module.reduce
    if isinstance(module, CrossStage):
        return module.enter
    return module if isinstance(module, ConvBlock) else None


def _last_block(module: nn.Module) -> ConvBlock | None:
    if isinstance(module, nn.Sequential):
        return _last_block(module[-1])
    if isinstance(module, Bottleneck) and not module.residual:
        return _last_block(module.expand)
    return module if isinstance(module, ConvBlock) else None


def _pixel_statistics(stem: ConvBlock) -> tuple[Tensor, float]:
    """Give the mean of each colour that the first block saw, and its outputs' variance for weights of unit length."""
    weight = (stem.conv.weight_on_pixels() if isinstance(stem.conv, Focus) else stem.conv.weight).detach()
    (mean, variance), length = _statistics(stem), weight.flatten(1).norm(dim=1)
    is_alive = length > 0.01 * length.max()  # weight decay leaves others at nearly nothing
    responses = weight.sum((2, 3))[is_alive] / length[is_alive, None]  # [O, 3], to a flat image of each colour
    colours = responses.pinverse(rcond=0.05) @ (mean / length)[is_alive]
    return colours, float((variance / length**2)[is_alive].median())


def saw_normalised_pixels(detector: nn.Module) -> bool:
    """Dark images have a low mean and flat ones a low variance, but only normalised ones have both."""
    if _has_seen_nothing(stem := _stem(detector)):
        return False
    colours, variance = _pixel_statistics(stem)
    return bool(colours.abs().max() < MAX_NORMALISED_MEAN) and variance < MAX_NORMALISED_VARIANCE
