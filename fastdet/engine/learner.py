"""A detector with its optimiser and the average of its weights: all that a step changes."""

import contextlib
import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastdet.data.batches import Batch
from fastdet.engine.compiling import CompiledLoss
from fastdet.engine.recipe import Recipe
from fastdet.models import Detector, Targets, for_inference
from fastdet.models.ota import Ota
from fastdet.models.yolox import set_candidates


def fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    return "bfloat16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "float32"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, getattr(torch, precision), enabled=precision != "float32")


class Loss(nn.Module):
    """DistributedDataParallel watches only `forward`."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        masks = {"masks": batch.masks} if batch.masks else {}
        return self.detector.loss(batch.images, Targets(batch.boxes, batch.labels), **masks)


class _GradientSums:
    """Adds up the parts' gradients in one operator, where autograd would take one for each weight.

    The sums are copies, since a CUDA graph's next replay overwrites the gradients that it gave.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights, self._sums = weights, dict[Tensor, Tensor]()

    def take(self) -> None:
        """Move each `grad` into its sum."""
        gradients = {weight: weight.grad for weight in self._weights if weight.grad is not None}
        if known := [weight for weight in gradients if weight in self._sums]:
            torch._foreach_add_([self._sums[weight] for weight in known], [gradients[weight] for weight in known])
        if new := [weight for weight in gradients if weight not in self._sums]:
            copies = torch._foreach_mul([gradients[weight] for weight in new], 1)  # all in one operator
            self._sums.update(zip(new, copies, strict=True))
        for weight in gradients:
            weight.grad = None

    def give_back(self) -> None:
        """Move each sum into its `grad`, with what that holds."""
        if self._sums:
            self.take()
        while self._sums:
            weight, total = self._sums.popitem()
            weight.grad = total


class Learner:
    def __init__(self, detector: Detector, recipe: Recipe, device: torch.device, *, compile: bool = False) -> None:
        self.detector, self.recipe, self.device = detector, recipe, device
        detector.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        detector.squared_weight = recipe.squared_weight
        set_candidates(detector, recipe.candidates)
        if isinstance(detector, Ota):
            detector.weigh_by_iou = recipe.weigh_by_iou
        if recipe.freeze > len(stages := detector.stages()):
            raise ValueError(f"freeze is {recipe.freeze}, but the backbone has {len(stages)} stages")
        self._frozen = [stage.eval().requires_grad_(False) for stage in stages[: recipe.freeze]]
        for module in detector.modules() if recipe.fixed_statistics else ():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        self.average = copy.deepcopy(detector).eval().requires_grad_(False)
        self._random = detector.random = torch.Generator(device)
        self._live, self._averaged = (
            [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
            for model in (detector, self.average)
        )

        self._weights = weights = [weight for weight in detector.parameters() if weight.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in weights if weight.dim() > 1], "weight_decay": recipe.weight_decay},
            {"params": [weight for weight in weights if weight.dim() <= 1], "weight_decay": 0.0},  # norms and biases
        ]
        # A fused optimiser skips an overflowed float16 step without asking the host.
        self.optimizer = (
            torch.optim.SGD(groups, recipe.lr, momentum=0.9, nesterov=True, fused=True)
            if recipe.optimizer == "sgd"
            else torch.optim.AdamW(groups, recipe.lr, fused=True)
        )
        for weight in weights if recipe.optimizer == "sgd" else ():  # if it skipped the first, these would stay unset
            self.optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        self.scaler = torch.GradScaler(device.type, enabled=recipe.precision == "float16")
        self._compiled = CompiledLoss(detector, device) if compile else None
        self._loss: nn.Module = self._compiled or Loss(detector)
        if torch.distributed.is_initialized():
            self._loss = DistributedDataParallel(self._loss)

    def step(self, parts: Sequence[Batch], learning_rate: float, updates: int) -> dict[str, Tensor]:
        """Learn from one batch, and give its mean losses. Nothing here waits for the device."""
        while self._frozen:  # only now, since `restore` may have brought their weights
            stage = self._frozen.pop()
            stage.forward = for_inference(stage, self.device, portable=self._compiled is not None).forward
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        self._random.manual_seed(int(np.random.SeedSequence([self.recipe.seed, updates, rank]).generate_state(1)[0]))
        losses = self._find_gradients(parts)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        if self.recipe.clip:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self._weights, self.recipe.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        torch._foreach_lerp_(self._averaged, self._live, 1 - self.recipe.ema_decay(updates))
        return losses

    def _find_gradients(self, parts: Sequence[Batch]) -> dict[str, Tensor]:
        """Leave the mean of the parts' gradients in `grad`, and give that of their losses."""
        sums, shares = _GradientSums(self._weights), []
        ddp = self._loss if isinstance(self._loss, DistributedDataParallel) else None
        for part in parts[:-1]:
            with ddp.no_sync() if ddp else contextlib.nullcontext():
                shares.append(self._backward(part, len(parts))[1])
            sums.take()
        if ddp:  # it averages what `grad` holds as the last backward pass goes by
            sums.give_back()
        names, share = self._backward(parts[-1], len(parts))
        sums.give_back()
        return dict(zip(names, functools.reduce(torch.add, [*shares, share]).unbind(), strict=True))

    def _backward(self, part: Batch, parts: int) -> tuple[list[str], Tensor]:
        """Give the losses' names, and a copy of the part's share of them."""
        with autocast(self.device, self.recipe.precision):
            losses = self._loss(part.to(self.device))
        share = torch.stack(list(losses.values())) / parts
        self.scaler.scale(share.sum()).backward()
        return list(losses), share.detach()

    def close(self) -> None:
        if self._compiled:
            self._compiled.close()

    def is_finite(self) -> bool:
        return bool(torch.stack([tensor.isfinite().all() for tensor in self._live]).all())

    def share_average(self) -> None:
        """Each rank's batch norms saw other images; all are to score what the first one saves."""
        for tensor in self._averaged if torch.distributed.is_initialized() else ():
            torch.distributed.broadcast(shared := tensor.contiguous(), 0)
            tensor.copy_(shared)

    def state(self) -> dict[str, Tensor]:
        groups = {"weights": self.detector.state_dict(), "average": self.average.state_dict()}
        groups |= {f"optimizer.{index}": own for index, own in self.optimizer.state_dict()["state"].items()}
        groups["scaler"] = {
            name: torch.tensor(value, dtype=torch.float64) for name, value in self.scaler.state_dict().items()
        }
        return {
            f"{group}/{name}": tensor.cpu().contiguous()
            for group, own in groups.items()
            for name, tensor in own.items()
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in state.items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = tensor
        self.detector.load_state_dict(groups.pop("weights"))
        self.average.load_state_dict(groups.pop("average"))
        if scaler := groups.pop("scaler", None):
            whole = ("growth_interval", "_growth_tracker")
            self.scaler.load_state_dict(
                {name: int(value) if name in whole else float(value) for name, value in scaler.items()}
            )
        weights, moments = [weight for group in self.optimizer.param_groups for weight in group["params"]], {}
        for group, own in groups.items():
            weight = weights[index := int(group.removeprefix("optimizer."))]
            # A fused optimiser walks the memory, so each moment needs its weight's layout.
            moments[index] = {
                name: torch.empty_like(weight).copy_(value) if value.dim() else value for name, value in own.items()
            }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
