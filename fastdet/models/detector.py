"""All that the engine knows of a detector."""

import abc
import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Generator, Tensor, nn, stack
from torch.nn.functional import pad

from fastdet.contract.assignment import PerImage
from fastdet.contract.common import shape_text
from fastdet.contract.pixels import PERCENTILES, PixelRange
from fastdet.contract.postprocess import Detections, ImageDetections
from fastdet.contract.split import RecordedSplit
from fastdet.models.with_masks import WithMasks

STRIDE = 32  # the coarsest that any backbone reaches


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """An image is cut to 8 bits, scaled to fit `size`, and laid in the top left corner of a canvas of `fill`."""

    size: tuple[int, int]  # height, width
    fill: int | tuple[int, int, int] = 114  # a grey, or blue, green and red
    pixel_range: PixelRange = PERCENTILES
    turns: bool = False  # whether an upright image gets the canvas on its side, as in MMDetection

    def __post_init__(self) -> None:
        if min(self.size) < 1:
            raise ValueError(f"size is {self.size} but must be a positive height and width")
        if not all(0 <= value <= 255 for value in self.colour):
            raise ValueError(f"fill is {self.fill} but must be from 0 to 255")
        if not isinstance(self.pixel_range, str) and not 0 < self.pixel_range[1] - self.pixel_range[0] < math.inf:
            raise ValueError(f"pixel_range is {self.pixel_range} but must be two finite values, the lower first")

    @property
    def colour(self) -> tuple[int, int, int]:
        return (self.fill,) * 3 if isinstance(self.fill, int) else self.fill

    @property
    def grey(self) -> int:
        """The fill for training, whose kernels paint on a grey canvas."""
        return round(sum(self.colour) / 3)


@dataclasses.dataclass(frozen=True)
class Description:
    """What a weights file says besides its tensors."""

    model: str
    options: dict[str, Any]  # for `build`
    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    score_threshold: float
    iou_threshold: float
    split: RecordedSplit = None

    @property
    def is_unnamed(self) -> bool:
        return self.class_names == tuple(map(str, range(len(self.class_names))))


class Targets(NamedTuple):
    boxes: PerImage  # [B, G, 4] xyxy in the images' pixels, or a list of [Gi, 4]
    labels: PerImage  # [B, G], where a negative label pads; or a list of [Gi]


class MaskedImageDetections(WithMasks, ImageDetections):  # type: ignore[misc]
    masks: Tensor  # [N, 28, 28]


class MaskedDetections(WithMasks, Detections):  # type: ignore[misc]
    masks: Tensor  # [B, D, 28, 28] float32, probabilities across each box; padding is 0

    @classmethod
    def of(cls, found: Detections, masks: Tensor) -> "MaskedDetections":
        return cls._make([*found, masks])

    def unpadded(self) -> list[MaskedImageDetections]:  # type: ignore[override]
        every = self.masks if self.counts.dim() else self.masks[None]
        return [
            MaskedImageDetections(*image, masks[: len(image.scores)])
            for image, masks in zip(super().unpadded(), every, strict=True)
        ]


class Explanation(NamedTuple):
    """How one image's objects are assigned."""

    anchors: Tensor  # [A, 3]
    candidates: Tensor  # [G, A] bool
    k: Tensor  # [G], how many anchors each asks for
    gt_index: Tensor  # [A]


class Detector(nn.Module, abc.ABC):
    """Images are [B, 3, H, W] of any size and dtype, BGR from 0 to 255. Calling it gives its raw outputs."""

    description: Description
    output_names: tuple[str, ...]
    multi_label = False  # whether an anchor may be detected under several classes
    squared_weight = 0.0  # training sets this from its recipe
    is_final_phase = False  # training sets this for its last epochs
    random: Generator | None = None  # for sampling in `loss`; training sets this, so that a resumed run repeats

    @abc.abstractmethod
    def loss(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Give its weighted losses by name. Their sum is what to minimise."""

    @abc.abstractmethod
    def detect(self, outputs: tuple[Tensor, ...], size: tuple[int, int], **options: Any) -> Detections:
        """Turn the raw outputs for images of that size into detections. With one stage, it uses no weights."""

    @abc.abstractmethod
    def explain(self, image: Tensor, targets: Targets) -> Explanation:
        """Show what `loss` would assign, for a batch of one image without padding."""

    @abc.abstractmethod
    def stages(self) -> list[nn.Module]:
        """Give the backbone's stages in order, for training to freeze the first."""

    def predict(self, images: Tensor, **options: Any) -> Detections:
        """Detect, in the images' pixels. The options are `fastdet.postprocess`'s, by default the model's own."""
        return self.detect(self(images), (images.shape[2], images.shape[3]), **self.thresholds() | options)

    def thresholds(self) -> dict[str, Any]:
        return {"score_threshold": self.description.score_threshold, "iou_threshold": self.description.iou_threshold}

    def padded(self, images: Tensor) -> Tensor:
        """Give the images as the layers take them."""
        if images.dim() != 4 or images.shape[1] != 3:
            raise ValueError(f"images has shape {shape_text(images)} but must be [B, 3, H, W], BGR from 0 to 255")
        height, width = images.shape[2:]
        full_height, full_width = padded_size((height, width))
        if full_height > height or full_width > width:
            margins, fill = (0, full_width - width, 0, full_height - height), self.description.preprocessing.fill
            if isinstance(fill, int):
                images = pad(images, margins, value=fill)
            else:
                images = stack([pad(images[:, channel], margins, value=fill[channel]) for channel in range(3)], 1)
        return images.to(next(self.parameters()).dtype)


def class_key(name: str) -> str:
    """What two spellings of a class's name share."""
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def padded_size(size: tuple[int, int]) -> tuple[int, int]:
    return size[0] + -size[0] % STRIDE, size[1] + -size[1] % STRIDE


def filled(detector: Detector, tensors: Mapping[str, Tensor]) -> Detector:
    check_fit(detector, tensors)
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise ValueError(f"{broken[0]} is not finite; the training that made it diverged")
    detector.load_state_dict(tensors)
    return detector


def check_fit(detector: Detector, tensors: Mapping[str, Tensor]) -> None:
    expected, found = ({name: tensor.shape for name, tensor in own.items()} for own in (detector.state_dict(), tensors))
    if wrong := sorted({name for name, _ in expected.items() ^ found.items()}):
        model, name = f"{detector.description.model} of {len(detector.description.class_names)} classes", wrong[0]
        has, needs = (list(shapes[name]) if name in shapes else "none" for shapes in (found, expected))
        raise ValueError(
            f"{len(wrong)} of its tensors do not fit {model}, such as {name:.200}: it has {has}, and needs {needs}"
        )
