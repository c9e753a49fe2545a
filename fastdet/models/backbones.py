"""Darknets. A backbone goes from BGR pixels of 0 to 255 to a list of feature maps, finest first.

`channels` counts theirs, and `parts()` lists the five stages.
"""

from torch import Tensor, nn

from fastdet.models.blocks import Bottleneck, ConvBlock, CrossStage, Focus, PyramidPool, Style, add_imagenet_statistics


class _Darknet(nn.Module):
    """Five stages, each of which halves the size. It gives the last three, at strides 8, 16 and 32.

    A `normalised` one first makes RGB with ImageNet's statistics. Folding that into the first convolution would be
    wrong at the border, where its zeros stand for the mean colour.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, stages: list[list[nn.Module]], channels: list[int], normalised: bool) -> None:
        super().__init__()
        self.stages, self.channels = nn.ModuleList(nn.Sequential(*layers) for layers in stages), channels
        self.normalised = normalised
        if normalised:
            add_imagenet_statistics(self)

    def parts(self) -> list[nn.Module]:
        return list(self.stages)

    def forward(self, x: Tensor) -> list[Tensor]:
        if self.normalised:
            x = (x.flip(1) - self.mean) / self.std
        return [x := stage(x) for stage in self.stages][-3:]


class CspDarknet(_Darknet):
    def __init__(self, width: int, depth: int, style: Style, normalised: bool) -> None:
        """`width` is the stem's channels, and `depth` the bottlenecks of the shortest stage."""
        stages: list[list[nn.Module]] = [[ConvBlock(Focus(width), style.activation)]]
        for channels, blocks in (2 * width, depth), (4 * width, 3 * depth), (8 * width, 3 * depth):
            stages.append(
                [
                    style.spatial(channels // 2, channels, 2),
                    CrossStage(channels, channels, blocks, style, residual=True),
                ]
            )
        top = 16 * width
        stages.append(
            [
                style.spatial(top // 2, top, 2),
                PyramidPool(top, top, style),
                CrossStage(top, top, depth, style, residual=False),
            ]
        )
        super().__init__(stages, [top // 4, top // 2, top], normalised)


class Darknet53(_Darknet):
    def __init__(self, style: Style, normalised: bool) -> None:
        stages = [
            [
                style.spatial(channels // 2, channels, 2),
                *(Bottleneck(channels, channels // 2, style, residual=True) for _ in range(blocks)),
            ]
            for channels, blocks in ((64, 1), (128, 2), (256, 8), (512, 8), (1024, 4))
        ]
        stages[0].insert(0, style.spatial(3, 32))
        stages[-1] += style.pointwise(1024, 512), style.spatial(512, 1024), PyramidPool(1024, 512, style)
        stages[-1] += style.spatial(512, 1024), style.pointwise(1024, 512)
        super().__init__(stages, [256, 512, 512], normalised)
