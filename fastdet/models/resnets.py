"""timm's ResNets as backbones."""

from typing import Any

from torch import Tensor, nn

from fastdet.contract.common import check_choice
from fastdet.models.blocks import add_imagenet_statistics
from fastdet.models.winograd import Conv3x3, convolve

NAMES = ("resnet18", "resnet34", "resnet50", "resnet101")


class ResNet(nn.Module):
    """With ImageNet's normalisation in front. It gives the last `levels` of strides 4 to 32."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, levels: int, *, pretrained: bool) -> None:
        import timm  # it takes seconds, and YOLOX does without

        super().__init__()
        check_choice("backbone", name, NAMES)
        # torchvision's. timm's own weights are ten times as large, so at a detector's rates they would hardly change.
        name = f"{name}.tv_in1k"
        try:
            body: Any = timm.create_model(name, pretrained, features_only=True, out_indices=range(5 - levels, 5))
        except OSError as error:
            raise OSError(
                f"cannot fetch timm/{name} from the Hugging Face hub, and it is not in its cache; fetch it elsewhere "
                f"and point HF_HOME at a copy of that cache, or give --weights. The cause: {error}"
            ) from error
        for module in body.modules():
            if isinstance(module, nn.Conv2d) and module.kernel_size == (3, 3):
                module.__class__ = Conv3x3  # the same weights, convolved faster
        self.body, self.channels = body, list[int](body.feature_info.channels())
        add_imagenet_statistics(self)

    def parts(self) -> list[nn.Module]:
        return [nn.Sequential(self.body.conv1, self.body.bn1), *(getattr(self.body, f"layer{n}") for n in range(1, 5))]

    def forward(self, images: Tensor) -> list[Tensor]:
        features: list[Tensor] = self.body((images.flip(1) - self.mean) / self.std)
        return features


class FixedResNet(ResNet):
    """One whose batch norms keep ImageNet's statistics, since a batch of large images is too small for new ones.

    A `caffe` bottleneck halves the size in its first convolution, not its second.
    """

    def __init__(self, name: str, levels: int, *, caffe: bool, pretrained: bool) -> None:
        super().__init__(name, levels, pretrained=pretrained)
        for stage in self.parts()[1:]:
            for index, block in stage.named_children():
                stage.add_module(index, _FoldedBlock(block, caffe))
        self.body.eval()

    def train(self, mode: bool = True) -> "FixedResNet":
        self.training = mode
        return self


class _FoldedBlock(nn.Module):
    """A residual block that scales its weights by the batch norms, which spares passes over the activations."""

    def __init__(self, block: Any, caffe: bool) -> None:
        super().__init__()
        self.depth = 3 if hasattr(block, "conv3") else 2
        for name in (f"{kind}{number + 1}" for number in range(self.depth) for kind in ("conv", "bn")):
            self.add_module(name, getattr(block, name))
        self.downsample = block.downsample
        if caffe and self.depth == 3:
            block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = _normalised(
                getattr(self, f"conv{number}"), getattr(self, f"bn{number}"), y.relu_() if number > 1 else y
            )
        return y.add_(x if self.downsample is None else _normalised(self.downsample[0], self.downsample[1], x)).relu_()


def _normalised(conv: Any, norm: Any, x: Tensor) -> Tensor:
    if isinstance(norm, nn.Identity):  # for_inference has folded it for good
        return convolve(x, conv.weight, conv.bias, conv.stride)
    gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return convolve(x, conv.weight * gain[:, None, None, None], norm.bias - norm.running_mean * gain, conv.stride)
