"""What `train` says before its first step: all that it chose, and that decides how well the run can go."""

import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fastdet.engine.novelty import Novelty
from fastdet.engine.ranks import Rank
from fastdet.engine.recipe import SMALL_SET, Recipe
from fastdet.models import Description
from fastdet.models.catalogue import entry_of

MOST_NAMED = 10


class Start(NamedTuple):
    """What is known of the weights that a new run begins with."""

    is_known: Sequence[bool] = ()  # for each class, whether it keeps its predictor
    novelty: Novelty | None = None
    ap: float | None = None  # on the validation split, if they can be the run's best


def opening_lines(
    given: dict[str, Any], description: Description, recipe: Recipe, size_reason: str, start: Start, rank: Rank
) -> list[str]:
    device, ranks = rank.device, rank.total
    place = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
    height, width = recipe.sides
    frozen = f"the backbone's first {recipe.freeze} stages" if recipe.freeze else "no stages"
    lines = [
        f"Model: {description.model}, from {_source(given, description.model)}",
        f"Device: {place}{f' and {ranks - 1} more' * (ranks > 1)}, in {recipe.precision}",
        f"Size: {height} high, {width} wide, {size_reason}",
        f"Frozen: {frozen}{', and all batch statistics' * recipe.fixed_statistics}",
    ]
    if start.is_known:
        kept = [name for name, is_known in zip(description.class_names, start.is_known, strict=True) if is_known]
        new = [name for name, is_known in zip(description.class_names, start.is_known, strict=True) if not is_known]
        lines.append(f"Classes that keep their predictors: {_named(kept)}. New: {_named(new)}")
    if start.ap is not None:
        lines.append(f"Starting AP: {start.ap:.3f}, which an epoch must reach to be the best")
    if start.novelty:
        lines.append(f"To learn: {start.novelty.amount:.2f} of 1, as {start.novelty.reason}")
    patience = f", or fewer after {recipe.patience} without a better AP" if recipe.patience else ""
    lines.append(
        f"Schedule: {recipe.epochs} epochs{patience}; batch {recipe.batch}; {recipe.optimizer} at {recipe.lr:.2g}"
    )
    return lines


def advice_on_random_weights(given: dict[str, Any], model: str, images: int) -> str | None:
    """A run says this first and last, since it is what decides the result."""
    if given.get("weights") or images >= SMALL_SET or "pretrained" in entry_of(model).options:
        return None
    command = ["fastdet", "train", given["data"], "--model", model, "--weights", "coco"]
    command += ["--format", given["format"]] if given.get("format") else []
    return (
        f"this run is from random weights, for which {images:,} images are few: its AP may stay near 0. "
        f"Starting from COCO's weights does far better: {shlex.join(command)}"
    )


def _source(given: dict[str, Any], model: str) -> str:
    if weights := given.get("weights"):
        return "the official COCO weights" if weights == "coco" else weights
    return "an ImageNet backbone and random heads" if "pretrained" in entry_of(model).options else "random weights"


def _named(names: list[str]) -> str:
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return "".join(filter(str.isprintable, ", ".join(names[:MOST_NAMED]))) + more or "none"
