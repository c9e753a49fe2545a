"""From frames of any size to detections in their own pixels."""

import dataclasses
import functools
import itertools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdet.data.depth import is_flattened, own_range, to_8_bits
from fastdet.data.found_mask import Mask
from fastdet.data.images import Pixels, letterbox
from fastdet.data.sources import File, Frame, Sources, frame_readers, list_files, prefetched
from fastdet.engine.limits import MOST_DETECTIONS, SIDES, input_size, postprocess_options
from fastdet.engine.runners import OVERFLOWED, check_built_in, choose_device, open_runner
from fastdet.engine.tiling import Window, is_whole, windows
from fastdet.engine.transfers import Awaited, transfers_for
from fastdet.engine.weights import Weights
from fastdet.losses.deltas import clipped
from fastdet.models.catalogue import is_on_a_pyramid
from fastdet.models.detector import MaskedDetections
from fastdet.ops.nms import batched_nms

MOST_BATCH_PIXELS = 2**28
TILE_IOU = 0.65
DEFAULT_SCORE = 0.25  # the weights' own threshold is far lower, for measuring AP


@dataclasses.dataclass(frozen=True, eq=False)
class Prediction:
    """What was found in an image or a video frame, best first; `len` counts it. An unreadable one has an `error`."""

    path: Path
    frame: int | None  # in a video, from 0
    width: int
    height: int
    boxes: Tensor  # [N, 4] float32, xyxy, in the pixels of the upright image
    scores: Tensor  # [N]
    labels: Tensor  # [N] int64
    names: list[str]  # of the labels
    error: str | None = None
    masks: list[Mask] | None = None  # from a model that has them

    def __len__(self) -> int:
        return len(self.scores)


class _View(NamedTuple):
    frame: Frame
    window: Window
    is_last: bool  # of its frame


class _Found(NamedTuple):
    boxes: Tensor
    scores: Tensor
    labels: Tensor
    masks: Tensor  # [N, 28, 28], or [N, 0] from a model without any

    def only(self, kept: Tensor) -> "_Found":
        return _Found._make(field[kept] for field in self)


class Predictor:
    """A detector that is loaded once, for many calls."""

    def __init__(
        self,
        weights: Weights,
        *,
        model: str | None = None,
        names: Sequence[str] | None = None,
        activation: str | None = None,
        normalised: bool | None = None,
        device: str | None = None,
        size: int | tuple[int, int] | None = None,
        batch: int | None = None,
        score: float | None = None,
        nms: float | None = None,
        agnostic: bool = False,
        classes: Sequence[str | int] | None = None,
        max_detections: int | None = None,
        tile: int | None = None,
        overlap: float = 0.25,
        precision: str = "float32",
    ) -> None:
        """Load the weights.

        Args:
            weights: A .safetensors, .pth or exported .onnx file, or coco for the official release.
            model: Whose official release coco means; by default yolox-s.
            names: Class names, in place of the weights' own.
            activation: A YOLOX's: silu, relu or lrelu. A .pth that was not trained with the usual one needs it.
            normalised: true if a YOLOX takes normalised RGB, as ByteTrack's do; by default the weights show it.
            device: cpu, cuda, cuda:N or mps; by default the best there is.
            size: The network's input in pixels: a side, or [height,width]; by default the weights' own.
            batch: Images or tiles at a time; by default 4 on the CPU, whose caches that suits, and otherwise up to 16.
            score: The lowest score to keep; by default 0.25, or the weights' own if that is higher.
            nms: The IoU above which a box suppresses another; by default the weights' own.
            agnostic: Let boxes suppress those of other classes too.
            classes: Keep only these classes, by name or number.
            max_detections: The most to keep in an image or a tile; by default 300.
            tile: Also look at tiles of this many pixels, for small objects in large images.
            overlap: The share of a tile that its neighbour repeats.
            precision: Of the network: float32, bfloat16 or float16. Boxes are decoded in float32.
        """
        place = choose_device(device)
        stated = {"activation": activation, "normalised": normalised}
        self._runner = open_runner(weights, model, names, place, precision, stated)
        self._transfers = transfers_for(self._runner.device)
        self.description = description = self._runner.description
        self.size = input_size(size, description.preprocessing.size)
        self._turns = description.preprocessing.turns and size is None
        if self._runner.size not in (None, self.size):
            raise ValueError(f"size is {size}, but the file was exported for {self._runner.size}; export it again")
        most = MOST_BATCH_PIXELS // (self.size[0] * self.size[1])
        usual = 4 if place.type == "cpu" else 16
        if is_on_a_pyramid(description.model):  # each class of each anchor is a candidate: up to 3 bytes a pixel
            usual = max(min(usual, 2**29 // (self.size[0] * self.size[1] * len(description.class_names))), 1)
        self.batch = min(usual, most) if batch is None else batch
        if not 1 <= self.batch <= most:
            raise ValueError(f"batch is {batch} but must be from 1 to {most} at this size")
        if tile is not None and tile < SIDES.start:
            raise ValueError(f"tile is {tile} but must be at least {SIDES.start} pixels")
        if not 0.05 <= overlap <= 0.75:
            raise ValueError(f"overlap is {overlap} but must be from 0.05 to 0.75")
        self.tile, self.overlap = tile, overlap
        self.most_detections: int = self._runner.built_in.get("max_detections", MOST_DETECTIONS)
        self.options: dict[str, Any] = postprocess_options(
            max(description.score_threshold, DEFAULT_SCORE) if score is None else score,
            description.iou_threshold if nms is None else nms,
            agnostic or self._runner.built_in.get("class_agnostic", False),
            min(300, self.most_detections) if max_detections is None else max_detections,
        ) | {"classes": None if classes is None else _labels(classes, description.class_names)}
        check_built_in(self._runner, self.options)
        self._range_warning = threading.Lock()  # taken for good by the reader that warns

    def __call__(self, image: Pixels) -> Prediction:
        """Detect in one [H, W, 3] uint8 array, in BGR order as OpenCV gives it.

        Weights that store a pixel range also take 16-bit and float arrays, which may be [H, W].
        """
        if not self._takes(image):
            found = (
                f"{image.dtype} of shape {list(image.shape)}"
                if isinstance(image, np.ndarray)
                else f"a {type(image).__name__}"
            )
            raise ValueError(f"image is {found} but must be a uint8 array of [H, W, 3], BGR; for files, call stream")
        frame = self._read(functools.partial(Frame, File(Path(), ""), image))
        return next(self._detect_frames([frame], clip=True))[1]

    def _takes(self, image: object) -> bool:
        if not isinstance(image, np.ndarray) or not image.size:
            return False
        if image.dtype == np.uint8:
            return bool(image.shape[2:] == (3,))
        has_range = isinstance(self.description.preprocessing.pixel_range, tuple)
        return has_range and image.dtype.kind in "uif" and (image.ndim == 2 or image.shape[2:] == (3,))

    def stream(self, source: Sources) -> Iterator[Prediction]:
        """Detect in images, folders, globs and videos, as the results are asked for."""
        return (prediction for _, prediction in self.detect(frame_readers(list_files(source))))

    def detect(
        self, readers: Iterable[Callable[[], Frame]], *, clip: bool = True
    ) -> Iterator[tuple[Frame, Prediction]]:
        """Give each frame with its detections, which `clip` cuts to the image."""
        readers = (functools.partial(self._read, reader) for reader in readers)
        frames = prefetched(readers, min(torch.get_num_threads(), 8), 1 if self.tile else self.batch)
        return self._detect_frames(frames, clip=clip)

    def _read(self, reader: Callable[[], Frame]) -> Frame:
        """Give the frame in 8 bits."""
        frame, pixel_range = reader(), self.description.preprocessing.pixel_range
        if frame.pixels is None or frame.pixels.dtype == np.uint8:
            return frame
        if isinstance(pixel_range, tuple) and not self._range_warning.locked():
            own = own_range(frame.pixels)
            if is_flattened(own, pixel_range) and self._range_warning.acquire(blocking=False):
                logging.getLogger("fastdet").warning(
                    "%s has values from %g to %g, but the weights were trained on %g to %g, so it is almost without "
                    "contrast, as later images may be; for another camera or unit, convert them or fine-tune",
                    frame.file.path if frame.file.path.name else "the image",
                    *own,
                    *pixel_range,
                )
        return frame._replace(pixels=to_8_bits(frame.pixels, pixel_range))

    def _detect_frames(self, frames: Iterable[Frame], *, clip: bool) -> Iterator[tuple[Frame, Prediction]]:
        parts = []
        for batch, found in self._transfers.in_turn(self._launches(frames)):
            for frame, _, is_last in batch:
                if frame.pixels is None:
                    logging.getLogger("fastdet").warning("%s", frame.error)
                    nothing = torch.empty(0, 4), torch.empty(0), torch.empty(0, dtype=torch.int64)
                    yield frame, Prediction(frame.file.path, frame.number, 0, 0, *nothing, [], frame.error)
                    continue
                parts.append(next(found))
                if is_last:
                    yield frame, self._merged(frame, frame.pixels, parts, clip)
                    parts = []

    def _launches(self, frames: Iterable[Frame]) -> Iterator[tuple[list[_View], Iterator[_Found]]]:
        views = itertools.chain.from_iterable(map(self._views, frames))
        while batch := list(itertools.islice(views, self.batch)):
            readable = [(frame.pixels, window) for frame, window, _ in batch if frame.pixels is not None]
            yield batch, self._launch_by_shape(readable)

    def _views(self, frame: Frame) -> list[_View]:
        height, width = (0, 0) if frame.pixels is None else frame.pixels.shape[:2]
        *tiles, whole = windows(width, height, self.tile, self.overlap)
        return [*(_View(frame, tile, is_last=False) for tile in tiles), _View(frame, whole, is_last=True)]

    def _launch_by_shape(self, views: list[tuple[Pixels, Window]]) -> Iterator[_Found]:
        """Views whose canvas is turned are a batch of their own. The results are in the views' order."""
        are_upright = (window.bottom - window.top > window.right - window.left for _, window in views)
        sizes = [
            (self.size[1], self.size[0]) if self._turns and is_upright else self.size for is_upright in are_upright
        ]
        launched = {
            size: self._launch([view for view, own in zip(views, sizes, strict=True) if own == size], size)
            for size in dict.fromkeys(sizes)
        }
        return (next(launched[size]) for size in sizes)

    def _launch(self, views: list[tuple[Pixels, Window]], size: tuple[int, int]) -> Iterator[_Found]:
        """Start a batch at once. Only reading the result waits for it."""
        canvases, fill = self._transfers.host_buffer(len(views), *size, 3), self.description.preprocessing.fill
        scales = [
            letterbox(pixels[window.top : window.bottom, window.left : window.right], canvas, fill)
            for (pixels, window), canvas in zip(views, canvases.numpy(), strict=True)
        ]
        return self._collect(self._transfers.launch(self._run, canvases), views, scales)

    def _run(self, canvases: Tensor) -> list[Tensor]:
        with torch.no_grad():
            found = self._runner.detect(canvases.permute(0, 3, 1, 2), **self.options)
        masks = found.masks if isinstance(found, MaskedDetections) else found.scores.new_empty(*found.scores.shape, 0)
        return [found.counts, found.boxes, found.scores, found.labels, masks]

    def _collect(self, awaited: Awaited, views: list[tuple[Pixels, Window]], scales: list[float]) -> Iterator[_Found]:
        counts, *fields = awaited()
        for index, ((pixels, window), scale, count) in enumerate(zip(views, scales, counts.tolist(), strict=True)):
            if count == OVERFLOWED:
                raise FloatingPointError("the network's values overflow float16; set precision to bfloat16 or float32")
            boxes, scores, labels, masks = (field[index, :count] for field in fields)
            part = _Found(boxes / scale, scores, labels, masks)
            if self.tile:
                part.boxes.add_(boxes.new_tensor(window[:2] * 2))
                part = part.only(is_whole(part.boxes, window, pixels.shape[1], pixels.shape[0]))
            yield part

    def _merged(self, frame: Frame, pixels: Pixels, parts: list[_Found], clip: bool) -> Prediction:
        (height, width), found = pixels.shape[:2], _Found._make(map(torch.cat, zip(*parts, strict=True)))
        if len(parts) > 1:
            # A model without NMS still finds an object once in each tile.
            threshold = self.options["iou_threshold"] if self.options["iou_threshold"] < 1 else TILE_IOU
            groups = found.labels * (not self.options["class_agnostic"])
            found = found.only(batched_nms(found.boxes, found.scores, groups, threshold))
        boxes = found.boxes
        if clip:
            boxes = clipped(boxes, (height, width))
            inside = (boxes[:, 2:] > boxes[:, :2]).all(1)  # not wholly in the padding
            boxes, found = boxes[inside], found.only(inside)
        names, masks = [self.description.class_names[label] for label in found.labels.tolist()], None
        if found.masks.dim() == 3:
            masks = [
                Mask(own, tuple(box), width, height)
                for own, box in zip(found.masks.numpy(), found.boxes.tolist(), strict=True)
            ]
        return Prediction(frame.file.path, frame.number, width, height, boxes, *found[1:3], names, None, masks)


def _labels(classes: Sequence[str | int], names: Sequence[str]) -> list[int]:
    known = {str(label): label for label in range(len(names))} | {
        name.casefold(): label for label, name in enumerate(names)
    }
    wanted = [str(name).casefold() for name in ([classes] if isinstance(classes, str | int) else classes)]
    if unknown := [name for name in wanted if name not in known]:
        raise ValueError(f"the weights have no class {unknown[0]!r}; theirs are {', '.join(names):.1000}")
    return [known[name] for name in wanted]
