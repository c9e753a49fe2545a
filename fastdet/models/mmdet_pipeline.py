"""How an MMDetection config turns an image into its network's input."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdet.models.mmdet_config import Config, numbers, section

# Where each generation of configs keeps a pipeline. Those for testing come first.
_PLACES = (
    *(("test_dataloader", "dataset"), ("val_dataloader", "dataset"), ("data", "test"), ("data", "val")),
    *(("test_pipeline",), ("train_dataloader", "dataset"), ("data", "train"), ("train_pipeline",)),
)
_RESIZES = "Resize", "FixScaleResize", "FixShapeResize", "RandomResize", "RandomChoiceResize", "MultiScaleFlipAug"
MOST_ASPECT_RATIO = 4  # a longer side, as in (100000, 800), only means that it has no limit


class Pixels(NamedTuple):
    """All in BGR order, whichever the network takes."""

    mean: list[float]
    std: list[float]
    is_rgb: bool
    fill: int | tuple[int, int, int]

    def statistics(self) -> dict[str, Tensor]:
        """Give the buffers of a backbone that normalises, which it does in RGB."""
        values = {"backbone.mean": self.mean, "backbone.std": self.std}
        return {name: torch.tensor(own[::-1], dtype=torch.float32).view(3, 1, 1) for name, own in values.items()}


def pipeline_of(config: Config) -> list[Config]:
    """Give the steps in order, among the data sets around them, which held such settings before there were steps."""
    pipelines = [list(_dicts_in(section(config, *path).get(key))) for *path, key in _PLACES]
    return max(pipelines, key=lambda steps: (any(map(_scale_of, steps)), any(map(_normalisation_of, steps))))


def _dicts_in(value: Any) -> Iterator[Config]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for part in value if isinstance(value, list) else ():
        yield from _dicts_in(part)


def _scale_of(step: Config) -> Any:
    if step.get("type") not in _RESIZES and "img_norm_cfg" not in step:
        return None
    shape = [step["width"], step.get("height")] if "width" in step else None
    return step.get("scale") or step.get("scales") or step.get("img_scale") or shape


def _normalisation_of(step: Config) -> Config:
    return step if step.get("type") == "Normalize" else section(step, "img_norm_cfg")


def input_size(steps: list[Config], is_mmengine: bool, notes: list[str]) -> tuple[tuple[int, int], bool] | None:
    """Give the height and width, and whether they swap for an upright image. Of several scales, the largest."""
    stated = next(filter(None, map(_scale_of, reversed(steps))), None)
    if stated is None:
        notes.append("its config gives no image size, so the model's usual one is taken; --size sets another")
        return None
    scales = stated if isinstance(stated, list) and isinstance(stated[0], list) else [stated]
    width, height = max((numbers("scale", scale, 2) for scale in scales), key=lambda sides: sides[0] * sides[1])
    # MMEngine's Resize stretches unless it is told not to; earlier ones did the opposite.
    keeps_ratio = not is_mmengine or any(step.get("type") == "FixScaleResize" for step in steps)
    for step in steps:
        keeps_ratio = bool(step.get("keep_ratio", step.get("resize_keep_ratio", keeps_ratio)))
    if not keeps_ratio:
        notes.append("MMDetection stretches images to its size, and fastdet keeps their shape; fine-tune to adapt it")
        return (round(height), round(width)), False
    short = round(min(width, height))
    long = min(round(max(width, height)), MOST_ASPECT_RATIO * short)
    return (short, long), long != short


def pixels_of(config: Config, model: Config, steps: list[Config]) -> Pixels | None:
    """None if the config does not say."""
    preprocessor = section(model, "data_preprocessor")
    at = next((index for index, step in enumerate(steps) if _normalisation_of(step)), len(steps))
    if at < len(steps):
        stated = {"to_rgb": True} | _normalisation_of(steps[at])
    elif preprocessor or any(step.get("type") == "LoadImageFromFile" for step in steps):
        stated = preprocessor
    elif section(config, "img_norm_cfg"):
        stated = {"to_rgb": True} | config["img_norm_cfg"]
    else:
        return None
    is_loaded_as_rgb = any(step.get("channel_order") == "rgb" for step in steps)
    is_rgb = is_loaded_as_rgb != any(stated.get(key) for key in ("to_rgb", "bgr_to_rgb", "rgb_to_bgr"))
    mean, std = numbers("mean", stated.get("mean") or 0, 3), numbers("std", stated.get("std") or 1, 3)
    if min(std) <= 0:
        raise ValueError(f"its config's std is {std} but must be positive")

    # A pad before the normalisation is in pixels, and one after it in deviations from the mean.
    if early := _pad_value(steps[:at]):
        fill = _as_bgr(early, is_loaded_as_rgb)
    else:
        late = _pad_value(steps[at:]) or numbers("pad_value", preprocessor.get("pad_value", 0), 3)
        fill = _as_bgr([centre + unit * value for centre, unit, value in zip(mean, std, late, strict=True)], is_rgb)
    blue, green, red = (min(max(round(value), 0), 255) for value in fill)
    is_grey = blue == green == red
    return Pixels(_as_bgr(mean, is_rgb), _as_bgr(std, is_rgb), is_rgb, blue if is_grey else (blue, green, red))


def _pad_value(steps: list[Config]) -> list[float] | None:
    for step in steps:
        if step.get("type") in ("Pad", "FixShapeResize"):
            value = step.get("pad_val", 0)
            return numbers("pad_val", value.get("img", 0) if isinstance(value, dict) else value, 3)
    return None


def _as_bgr(values: list[float], is_rgb: bool) -> list[float]:
    return values[::-1] if is_rgb else values
