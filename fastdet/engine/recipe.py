"""A run's settings, and the rule that gives their defaults."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fastdet.contract.common import check_choice, check_fraction
from fastdet.data.augmentation import Augmentation
from fastdet.data.batches import Request
from fastdet.engine.limits import input_size
from fastdet.models.detector import STRIDE

SHORT_RUN = 20_000  # steps, under which SGD at the published rate has barely begun
STEPS_A_SIZE = 10
SMALL_SET = 10_000  # images
LEAST_GAIN = 0.002  # of AP, that counts as improving


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that decides a run's result.

    Args:
        epochs: Passes over the training images.
        batch: Images in a step, over all devices.
        accumulate: The parts in which each device works through its share of a batch; by default as few as fit
            a GPU's memory, and with a given batch 1.
        size: The network's input in pixels: a side, or [height,width].
        seed: For the initial weights, the order of the images and their augmentation.
        optimizer: sgd (with Nesterov momentum) or adamw.
        lr: The peak learning rate.
        final_lr: The last one, as a share of the peak.
        schedule: cosine, or step: to the last rate in two equal falls, after 8 and 11 twelfths of the run.
        clip: The greatest norm of a step's gradient; 0 for any.
        weight_decay: For all but norms and biases.
        warmup: The epochs over which the rate rises.
        final_epochs: The last ones, without Mosaic, MixUp or SSD's crops, at the last rate, and with YOLOX's L1 loss.
        ema: The decay of the average of the weights, which is what is scored and saved.
        precision: float32, bfloat16 or float16; by default the fastest on the device.
        freeze: How many of the backbone's first stages stay as they are.
        fixed_statistics: Keep the batch norms' means and variances as the starting weights have them.
        multi_scale: The [least,most] factor on the size, drawn anew every ten steps.
        mosaic: The share of samples that are mosaics of four images.
        mixup: The share of those that have a fifth blended in.
        scale: The [least,most] zoom of a mosaic, or of SSD's expanding and cropping.
        degrees: Its greatest rotation.
        shear: Its greatest shear, in degrees.
        translate: Its greatest shift, as a share of the size.
        hsv: The share of samples whose colours change.
        flip: The share that are mirrored.
        ssd: Use SSD's expand, crop and photometric changes in place of mosaics.
        squared_weight: That of a squared error which YOLOv1 adds to its box loss; other models have none.
        candidates: Which anchors YOLOX's SimOTA chooses from: center, as its code does today, or box_or_center, as
            in its paper, YOLOX 0.3.0 and MMDetection.
        weigh_by_iou: Weigh OTA's box loss by IoU, as runs of fastdet 0.1.0 do; other models are not affected.
        eval_every: The epochs between validations.
        patience: After this many epochs without a better AP, go on to the final ones. 0 is never, as with --epochs.
    """

    epochs: int
    batch: int
    accumulate: int
    size: int | tuple[int, int]
    seed: int
    optimizer: str
    lr: float
    final_lr: float
    schedule: str
    clip: float
    weight_decay: float
    warmup: float
    final_epochs: int
    ema: float
    precision: str
    freeze: int
    fixed_statistics: bool
    multi_scale: tuple[float, float]
    mosaic: float
    mixup: float
    scale: tuple[float, float]
    degrees: float
    shear: float
    translate: float
    hsv: float
    flip: float
    ssd: bool
    squared_weight: float
    candidates: str
    weigh_by_iou: bool
    eval_every: int
    patience: int

    def __post_init__(self) -> None:
        check_choice("optimizer", self.optimizer, ("sgd", "adamw"))
        check_choice("schedule", self.schedule, ("cosine", "step"))
        check_choice("precision", self.precision, ("float32", "bfloat16", "float16"))
        for name in "final_lr", "ema", "mosaic", "mixup", "translate", "hsv", "flip":
            check_fraction(name, getattr(self, name))
        for name in "lr", "clip", "weight_decay", "warmup", "final_epochs", "freeze", "seed", "degrees", "shear":
            _check_range(name, getattr(self, name), 0)
        _check_range("squared_weight", self.squared_weight, 0)
        _check_range("patience", self.patience, 0)
        _check_range("eval_every", self.eval_every, 1)
        if self.warmup + self.final_epochs > self.epochs:
            raise ValueError(
                f"warmup, {self.warmup}, and final_epochs, {self.final_epochs}, do not fit in {self.epochs} epochs"
            )
        for name in "multi_scale", "scale":
            if not 0.05 <= (pair := getattr(self, name))[0] <= pair[1] <= 4:
                raise ValueError(f"{name} is {pair} but must be [least,most], from 0.05 to 4")

    @property
    def sides(self) -> tuple[int, int]:
        return input_size(self.size, (0, 0))

    @property
    def largest_sides(self) -> tuple[int, int]:
        return self._scaled_sizes()[-1]

    def is_final(self, epoch: int) -> bool:
        return epoch >= self.epochs - self.final_epochs

    def after(self, history: Sequence[Mapping[str, float | None]]) -> "Recipe":
        """Give the schedule that holds after these epochs: once AP has long stopped rising, the final phase comes next.

        It follows from the history alone, so a resumed run finds it again.
        """
        final_epochs = self.final_epochs or math.ceil(self.epochs / 12)  # as long as the step schedule's last rate
        best, improved_in = 0.0, None  # while nothing has been learned yet, nothing has stopped
        for epoch, row in enumerate(history if self.patience else (), 1):
            if (ap := row.get("AP")) is None:
                continue
            if ap >= best + LEAST_GAIN:
                best, improved_in = ap, epoch
            elif (
                improved_in
                and epoch - improved_in >= self.patience
                and self.warmup <= epoch < self.epochs - final_epochs
            ):
                return dataclasses.replace(self, epochs=epoch + final_epochs, final_epochs=final_epochs, patience=0)
        return self

    def learning_rate(self, progress: float) -> float:
        """After that many epochs: a quadratic rise, the schedule, and a level end."""
        if progress < self.warmup:
            return self.lr * (progress / self.warmup) ** 2
        if self.schedule == "step":
            falls = sum(12 * progress > twelfths * (self.epochs - self.final_epochs) for twelfths in (8, 11))
            return self.lr * math.sqrt(self.final_lr) ** falls
        done = min((progress - self.warmup) / max(self.epochs - self.final_epochs - self.warmup, 1e-9), 1)
        return self.lr * (self.final_lr + (1 - self.final_lr) * (1 + math.cos(math.pi * done)) / 2)

    def ema_decay(self, updates: int) -> float:
        """It starts at 0, so that the initial weights are soon forgotten: at 0.9998, over 2,000 updates."""
        return self.ema * -math.expm1(-updates * (1 - self.ema) * 2.5)

    def requests(self, epoch: int, images: int, rank: int, ranks: int) -> Iterator[Request]:
        """Give a rank's parts of the epoch's batches. The last batch is filled from the first."""
        steps, part = math.ceil(images / self.batch), self.batch // (ranks * self.accumulate)
        order = np.resize(np.random.default_rng([self.seed, epoch, 0]).permutation(images), steps * self.batch)
        augmentation = Augmentation(*(getattr(self, name) for name in Augmentation._fields))
        if self.is_final(epoch):
            augmentation = augmentation._replace(mosaic=0, ssd=False)
        for step in range(steps):
            size = self._size_at((epoch * steps + step) // STEPS_A_SIZE)
            for index in range(rank * self.accumulate, (rank + 1) * self.accumulate):
                places = range(start := step * self.batch + index * part, start + part)
                yield Request((self.seed, epoch, 1), places, order[places].tolist(), size, augmentation)

    def _size_at(self, period: int) -> tuple[int, int]:
        sizes = self._scaled_sizes()
        return sizes[np.random.default_rng([self.seed, period, 2]).integers(len(sizes))]

    def _scaled_sizes(self) -> list[tuple[int, int]]:
        if self.multi_scale[0] == self.multi_scale[1] == 1:
            return [self.sides]
        (height, width), longest = self.sides, max(self.sides)
        least, most = (max(round(longest * factor / STRIDE), 2) for factor in self.multi_scale)
        factors = (cells * STRIDE / longest for cells in range(least, most + 1))
        return [(max(round(height * factor), 1), max(round(width * factor), 1)) for factor in factors]


def _check_range(name: str, value: float, least: float) -> None:
    if not least <= value < 1e9:
        raise ValueError(f"{name} is {value} but must be {least} or more")


# YOLOX's, as published. A model's catalogue entry says where its own differs.
PUBLISHED: dict[str, Any] = {
    **{"epochs": 300, "batch": 64, "seed": 0, "optimizer": "sgd", "final_lr": 0.05, "ema": 0.9998, "freeze": 0},
    **{"multi_scale": (0.75, 1.25), "mosaic": 1.0, "mixup": 1.0, "scale": (0.1, 2.0), "degrees": 10.0, "shear": 2.0},
    **{"translate": 0.1, "hsv": 1.0, "flip": 0.5, "ssd": False},
    **{"schedule": "cosine", "clip": 0.0, "squared_weight": 0.0, "candidates": "center", "weigh_by_iou": False},
    "fixed_statistics": False,
    **{"sgd_lr_per_image": 0.01 / 64, "sgd_decay": 5e-4, "adamw_lr": None},  # from these follow lr and weight_decay
    "part": 16,  # and accumulate: the most images that a device takes at a time, unless its memory is known
}


def choose_recipe(
    given: dict[str, Any],
    model_defaults: dict[str, Any],
    *,
    images: int,
    val_images: int,
    is_fine_tuning: bool,
    ranks: int,
    novelty: float = 1.0,
) -> Recipe:
    """Fill in what is not given. `novelty` is how much there is to learn. docs/training.md states the rule."""
    if unknown := given.keys() - {field.name for field in dataclasses.fields(Recipe)}:
        raise ValueError(f"train has no option {', '.join(sorted(unknown))}")
    for name in given.keys() & {"epochs", "batch", "accumulate"}:
        _check_range(name, given[name], 1)
    chosen = PUBLISHED | model_defaults
    sgd_lr, sgd_decay, adamw_lr, part = map(chosen.pop, ("sgd_lr_per_image", "sgd_decay", "adamw_lr", "part"))
    enough_epochs = min(max(math.ceil(100_000 / images), 20), 100)
    if is_fine_tuning or images < SMALL_SET:
        chosen |= {"batch": 16 if images >= 1000 else 8, "epochs": max(chosen["epochs"], enough_epochs)}
    if is_fine_tuning:
        chosen |= {
            "epochs": max(round(enough_epochs * (0.3 + 0.7 * novelty)), 10),
            "freeze": 2 if images >= 1000 else 3,
        }
        chosen["fixed_statistics"] = novelty < 0.5
    chosen["accumulate"] = 1 if "batch" in given else math.ceil(chosen["batch"] / ranks / part)
    parts = ranks * given.get("accumulate", chosen["accumulate"])
    chosen["batch"] = math.ceil(chosen["batch"] / parts) * parts
    epochs, batch, _ = ((chosen | given)[name] for name in ("epochs", "batch", "accumulate"))
    if batch % parts:
        raise ValueError(f"batch is {batch} but must be a multiple of {parts}: the devices times accumulate")

    steps = epochs * math.ceil(images / batch)
    has_mosaics = chosen["mosaic"] or given.get("mosaic")
    chosen["final_epochs"] = min(15, epochs // 4) if has_mosaics else 0  # they are to recover from those
    warmup = 500 * epochs / steps if (chosen | given)["schedule"] == "step" else 5
    chosen["warmup"] = max(min(warmup, epochs / 20, epochs - (chosen | given)["final_epochs"]), 0)
    if is_fine_tuning or steps < SHORT_RUN:
        chosen |= {"optimizer": "adamw", "schedule": "cosine", "ema": min(chosen["ema"], 1 - 1 / max(steps / 20, 1))}
        chosen |= {"mixup": 0.0, "degrees": 0.0, "shear": 0.0, "scale": (0.5, 1.5), "multi_scale": (1.0, 1.0)}
        # GIoU's slope fades as a box's error grows, so alone it is slow to learn the size of rare, small objects.
        chosen["squared_weight"] = 5.0 * chosen["ssd"]
    if given.get("optimizer", chosen["optimizer"]) == "sgd":
        chosen |= {"lr": sgd_lr * batch, "weight_decay": sgd_decay}
    else:
        chosen |= {"lr": adamw_lr or (1e-3 if is_fine_tuning or chosen["freeze"] else 2e-3), "weight_decay": 0.05}
    chosen["lr"] *= 100 ** (novelty - 1)
    # Validating an image takes about a third as long as training on one; this keeps it to a twentieth of the run.
    chosen["eval_every"] = min(math.ceil(val_images / images * 20 / 3), 10)
    chosen["patience"] = 0 if "epochs" in given else max(epochs // 4, 3 * (chosen | given)["eval_every"], 10)
    chosen |= {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}
    recipe = Recipe(**chosen)
    if batch == parts and max(recipe.sides) <= STRIDE:
        raise ValueError(f"batch norm needs more than one image of {STRIDE} pixels at a time; raise batch or size")
    return recipe
