"""A detector, or a part of one, rebuilt for inference alone.

A layer is rewritten only if it is exactly of a class whose `forward` is known, and nothing has been hooked onto it.
That cannot show what a user's own code does with the inside of a block, so the copy is also run against the original.
"""

import contextlib
import copy
import itertools
import logging
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fastdet.models.blocks import ConvBlock, Focus, Silu
from fastdet.models.detector import Detector
from fastdet.models.products import Linear
from fastdet.models.winograd import Conv1x1, Conv3x3, gains, tiled_convolution, tiled_kernels

Module = TypeVar("Module", bound=nn.Module)

PROBE_SIDE = 64  # two cells of the coarsest map
_CONVOLUTIONS = nn.Conv2d, Conv1x1, Conv3x3, Focus
_FUSED_ACTIVATIONS = {Silu: "swish", nn.SiLU: "swish", nn.ReLU: "relu", nn.LeakyReLU: "leaky_relu"}  # oneDNN's names
# By name, since timm takes seconds to import. These call their children in order, each on the last one's output.
_CHAINS = "torch.nn.modules.container.Sequential", "timm.models._features.FeatureListNet"
# In these, bn1 alone takes the output of conv1, and so on.
_RESIDUAL_BLOCKS = (
    "timm.models.resnet.BasicBlock",
    "timm.models.resnet.Bottleneck",
    "fastdet.models.resnets._FoldedBlock",
)


def for_inference(
    detector: Module, device: torch.device | str = "cpu", *, portable: bool = False, dtype: torch.dtype = torch.float32
) -> Module:
    """Give a faster copy that cannot train: batch norm folded in, and channels last.

    On the CPU its activations are fused too, unless it is to be `portable`, for export. With a half `dtype`, call it
    under autocast to that dtype: the weights that autocast would convert at each call are converted once.
    """
    device = torch.device(device)
    fuses = dtype == torch.float32 and not portable and device.type == "cpu" and torch.backends.mkldnn.is_available()
    faster, is_stock = _frozen_copy(detector, device), all(map(_is_stock, detector.modules()))
    if isinstance(faster, Detector) and device.type != "meta":
        if fault := _rewrite_and_compare(faster, device, fuses):
            logging.getLogger("fastdet").warning("the model runs as it is, and more slowly, since %s", fault)
            return _frozen_copy(detector, device)
        if not is_stock:  # a user's module may remember the probe
            _rewrite(faster := _frozen_copy(detector, device), fuses)
    elif is_stock:  # a part's input is not known, so nothing could check what a user's code does in it
        _rewrite(faster, fuses)
    for module in faster.modules() if dtype != torch.float32 else ():
        if _is_plain(module, *_CONVOLUTIONS, nn.ConvTranspose2d, nn.Linear, Linear):
            module.to(dtype)
    return faster


def _frozen_copy(module: Module, device: torch.device) -> Module:
    return copy.deepcopy(module).to(device).float().eval().requires_grad_(False)


def _is_stock(module: nn.Module) -> bool:
    return type(module).__module__.startswith(("fastdet.", "torch.nn.", "timm.")) and "forward" not in vars(module)


def _is_plain(module: nn.Module, *classes: type) -> bool:
    """Tell whether calling it runs the `forward` of one of those classes, in eval mode, and nothing else."""
    is_changed = "forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks
    return type(module) in classes and not is_changed and not module.training


def _rewrite(root: nn.Module, fuses: bool) -> None:
    """Layers are replaced in their parent, never changed, so one that is shared stays right for its other uses."""
    for parent in list(root.modules()):
        for conv_name, norm_name in _chained_children(parent):
            conv, norm = getattr(parent, conv_name, None), getattr(parent, norm_name, None)
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d) and _can_fold(conv, norm):
                setattr(parent, conv_name, nn.utils.fuse_conv_bn_eval(_on_pixels(conv), norm))
                setattr(parent, norm_name, nn.Identity().eval())
    root.to(memory_format=torch.channels_last)
    for parent in list(root.modules()) if fuses else ():
        for name, child in list(parent._modules.items()):
            if isinstance(child, ConvBlock) and _can_fuse(child):
                setattr(parent, name, _FusedBlock(child).eval())


def _chained_children(parent: nn.Module) -> list[tuple[str, str]]:
    """Name the pairs of children in which the second, and nothing else, is known to take the output of the first."""
    class_name = f"{type(parent).__module__}.{type(parent).__qualname__}"
    if "forward" in vars(parent):
        return []
    if type(parent) is ConvBlock:
        return [("conv", "norm")]
    if class_name in _RESIDUAL_BLOCKS:
        return [(f"conv{number}", f"bn{number}") for number in (1, 2, 3)]
    return list(itertools.pairwise(parent._modules)) if class_name in _CHAINS else []


def _can_fold(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> bool:
    return _is_plain(conv, *_CONVOLUTIONS) and _is_plain(norm, nn.BatchNorm2d) and norm.running_mean is not None


def _can_fuse(block: ConvBlock) -> bool:
    return (
        _is_plain(block, ConvBlock)
        and _is_plain(block.conv, nn.Conv2d, Conv1x1, Conv3x3)
        and _is_plain(block.norm, nn.Identity)
        and _is_plain(block.activation, *_FUSED_ACTIVATIONS)
        and block.conv.padding_mode == "zeros"
        and not isinstance(block.conv.padding, str)
        # Winograd's tiles take this for granted, and only maps far larger than the probe's go that way.
        and (block.conv.kernel_size != (3, 3) or block.conv.padding == block.conv.dilation == (1, 1))
    )


def _on_pixels(conv: nn.Conv2d) -> nn.Conv2d:
    if not isinstance(conv, Focus):
        return conv
    plain = nn.Conv2d(3, conv.out_channels, 6, 2, 2, bias=False, device="meta").eval()
    plain.weight = nn.Parameter(conv.weight_on_pixels(), requires_grad=False)
    return plain


def _rewrite_and_compare(detector: Detector, device: torch.device, fuses: bool) -> str | None:
    """Give the reason why the result cannot be trusted, if there is one."""
    try:
        expected = _probe(detector, device)
    except Exception as error:  # a user's code may raise anything
        return f"no faster copy can be checked against it: on {PROBE_SIDE} x {PROBE_SIDE} pixels it raises {error!r}"
    try:
        _rewrite(detector, fuses)
        pairs = list(zip(_probe(detector, device), expected, strict=True))
    except Exception as error:
        return f"with its batch norms folded and its channels last, it raises {error!r}"
    for module in detector.modules():
        if isinstance(module, _FusedBlock):
            module.packed = None  # it was laid out for the probe's size
    tolerance = 1e-3 if device.type == "cpu" else 2e-2  # cuDNN may round to TF32's ten bits
    if all(_is_close(found, wanted, tolerance) for found, wanted in pairs):
        return None
    return "folding its batch norms would change its outputs"


def _probe(detector: Detector, device: torch.device) -> list[Tensor]:
    seeded = torch.Generator("cpu").manual_seed(0)
    image = torch.randint(256, (1, 3, PROBE_SIDE, PROBE_SIDE), generator=seeded, device="cpu").float().to(device)
    with torch.no_grad(), torch.autocast(device.type, enabled=False), _without_hooks(detector):
        return [output.float() for output in tree_leaves(detector(image)) if isinstance(output, Tensor)]


@contextlib.contextmanager
def _without_hooks(root: nn.Module) -> Iterator[None]:
    """A hook that collects features is to see only the user's images."""
    tables = (table for module in root.modules() for table in (module._forward_hooks, module._forward_pre_hooks))
    saved = [(table, table.copy()) for table in tables if table]
    for table, _ in saved:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in saved:
            table.update(hooks)


def _is_close(found: Tensor, wanted: Tensor, tolerance: float) -> bool:
    if found.shape != wanted.shape:
        return False
    is_finite = wanted.isfinite()  # weights that diverged are reported where they are used
    return bool((found - wanted).where(is_finite, 0).norm() <= tolerance * wanted.where(is_finite, 0).norm())


class _FusedBlock(nn.Module):
    """One oneDNN call, as torch.compile would make it, or else Winograd's, on weights that are packed once."""

    def __init__(self, block: ConvBlock) -> None:
        super().__init__()
        conv, activation = block.conv, block.activation
        self.conv, self.geometry = conv, (conv.padding, conv.stride, conv.dilation, conv.groups)
        slope = [activation.negative_slope] if isinstance(activation, nn.LeakyReLU) else []
        self.activation, self.activate = (_FUSED_ACTIVATIONS[type(activation)], slope), activation
        self.packed: Tensor | None = None
        self.tiled: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if gains(x, self.conv.weight, self.conv.stride):
            if self.tiled is None:
                self.tiled = tiled_kernels(self.conv.weight)
            activated: Tensor = self.activate(tiled_convolution(x, self.tiled, self.conv.bias))
            return activated
        if self.packed is None:  # the best layout depends on the input's size
            self.packed = torch.ops.mkldnn._reorder_convolution_weight(self.conv.weight, *self.geometry, x.shape)
        y: Tensor = torch.ops.mkldnn._convolution_pointwise.default(
            x, self.packed, self.conv.bias, *self.geometry, *self.activation, ""
        )
        return y
