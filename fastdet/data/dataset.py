"""Labelled images, in columns."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdet.data.account import Account
from fastdet.data.images import Pixels, read_as_labelled, upright_size
from fastdet.data.layout import STUFF_FOLDER
from fastdet.data.masks import Rle, as_json, as_rle, check_mask, detached, unpacked

Id = int | str  # as the labels have it
RELATIVE = (1.0, 1.0)  # the declared size of an image whose boxes are in shares of it


class Objects(NamedTuple):
    image: NDArray[np.int64]  # [M], into the data set's images
    label: NDArray[np.int64]  # [M], into its classes
    boxes: NDArray[np.float64]  # [M, 4] xywh
    area: NDArray[np.float64]  # [M]
    is_crowd: NDArray[np.bool_]  # [M]

    @staticmethod
    def of_boxes(image: NDArray[np.int64], label: NDArray[np.int64], boxes: NDArray[np.float64]) -> "Objects":
        return Objects(image, label, boxes, boxes[:, 2] * boxes[:, 3], np.zeros(len(boxes), bool))


class Results(NamedTuple):
    """Detections on a data set."""

    image: NDArray[np.int64]  # [D]
    label: NDArray[np.int64]  # [D]
    boxes: NDArray[np.float64]  # [D, 4] xywh
    scores: NDArray[np.float64]  # [D]
    masks: Sequence[Rle | None] | None = None  # a detection without one covers nothing

    @staticmethod
    def joined(parts: "list[Results]") -> "Results":
        none = Results(np.empty(0, np.int64), np.empty(0, np.int64), np.empty((0, 4)), np.empty(0))
        image, label, boxes, scores = map(np.concatenate, zip(*(part[:4] for part in (none, *parts)), strict=True))
        masks = [mask for part in parts for mask in part.masks or ()]
        return Results(image, label, boxes, scores, masks if any(part.masks is not None for part in parts) else None)


@dataclasses.dataclass(frozen=True)
class Dataset:
    source: Path  # of the labels
    class_ids: list[Id]
    class_names: list[str]
    image_ids: list[Id]
    file_names: list[str]  # as the labels have them, or else the paths
    paths: list[str | None]  # None for a missing image
    sizes: NDArray[np.float64]  # [N, 2] width and height as the labels declare them; 0 if they do not
    objects: Objects
    stored_masks: list[Any]  # see `masks`
    origin: Callable[[int], tuple[Path, int | None, str]]  # of an object: its file, its line, and what to call it

    @functools.cached_property
    def masks(self) -> list[Any]:
        """For each object its polygons or COCO run lengths, by the declared size; or None."""
        return list(map(unpacked, self.stored_masks))

    @functools.cached_property
    def has_mask(self) -> NDArray[np.bool_]:  # [M]
        return np.array([bool(as_json(mask)) for mask in self.stored_masks], bool)

    def rle(self, index: int, frame: NDArray[np.float64]) -> Rle:
        """Give an object's mask in an image of that width and height."""
        try:
            return as_rle(unpacked(self.stored_masks[index]), frame)
        except ValueError as error:
            raise ValueError(f"{self.source}: {self._mask_problem(index, error)}") from error

    def check_masks(self, account: Account, *, is_error: bool) -> None:
        """Polygons are not drawn, so this takes little more time than parsing them."""
        frames = self.sizes[self.objects.image].tolist()
        for index in np.flatnonzero(self.has_mask).tolist():
            try:
                check_mask(unpacked(self.stored_masks[index]), frames[index])
            except ValueError as error:
                report = account.error if is_error else account.warn
                report(self.source, None, "{}", self._mask_problem(index, error))

    def _mask_problem(self, index: int, error: ValueError) -> str:
        box = ", ".join(f"{side:g}" for side in self.objects.boxes[index])
        return f"the object at [{box}] in {self.file_names[self.objects.image[index]]} is unusable: {error}"

    @functools.cached_property
    def stuff_maps(self) -> list[str]:
        """Each image's, or none at all. As in COCO-Stuff, they are PNG files in a folder beside the images' own."""
        folder_of, maps = functools.cache(_stuff_folder), []
        for path in self.image_paths():
            folder = folder_of(os.path.dirname(path))
            maps.append(folder and os.path.join(folder, f"{os.path.splitext(os.path.basename(path))[0]}.png"))
        missing = [index for index, own in enumerate(maps) if not os.path.isfile(own)]
        if 0 < len(missing) < len(maps):
            raise FileNotFoundError(
                f"{len(missing)} of the {len(maps)} images of {self.source} have no stuff map, though the others do; "
                f"{self.file_names[missing[0]]!r} needs {maps[missing[0]] or f'one in {STUFF_FOLDER}/'}"
            )
        return [] if missing else maps

    def image_paths(self) -> list[str]:
        """Give every image, or say which are missing: a score on the others would mislead."""
        paths = self.paths
        if missing := [name for name, path in zip(self.file_names, paths, strict=True) if path is None]:
            raise FileNotFoundError(
                f"{len(missing)} of the {len(paths)} images of {self.source} are missing, such as {missing[0]!r}; "
                "put them beside the labels, or in a folder next to them"
            )
        return list(filter(None, paths))

    def read_image(self, index: int, path: str | Path) -> Pixels:
        return read_as_labelled(Path(path), self.sizes[index])

    def cleaned(self, account: Account) -> "Dataset":
        """Clip the boxes to their images, and report and leave out those without area."""
        corner, sides = np.split(self.objects.boxes, 2, axis=1)
        limits = np.where(self.sizes > 0, self.sizes, np.inf)[self.objects.image]
        low, high = corner.clip(0, limits), (corner + sides).clip(0, limits)
        has_area = (high - low).min(1) > 0
        for index in np.flatnonzero(~has_area):
            file, line, name = self.origin(int(index))
            account.warn(file, line, "{} has no area inside its image, so it cannot be learned or found", name)
            account.leave_out_part("objects", "no area inside the image", file)
        clipped = self.objects._replace(boxes=np.hstack([low, high - low]))
        return dataclasses.replace(self, objects=clipped)._with_objects(has_area)

    def subset(self, images: NDArray[np.int64]) -> "Dataset":
        places = np.full(len(self.image_ids), -1)
        places[images := np.sort(images)] = range(len(images))
        owners = places[self.objects.image]
        return dataclasses.replace(
            self,
            image_ids=[self.image_ids[image] for image in images],
            file_names=[self.file_names[image] for image in images],
            paths=[self.paths[image] for image in images],
            sizes=self.sizes[images],
            objects=self.objects._replace(image=owners),
        )._with_objects(owners >= 0)

    def in_pixels(self) -> "Dataset":
        """COCO's metrics sort objects by their area, for which relative boxes need their images' sizes."""
        if not len(self.sizes) or (self.sizes != RELATIVE).any():
            return self
        sizes = np.array([upright_size(Path(path)) for path in self.image_paths()], np.float64)
        scales = sizes[self.objects.image]
        objects = self.objects._replace(
            boxes=self.objects.boxes * np.tile(scales, 2), area=self.objects.area * scales.prod(1)
        )
        masks = [
            mask and [(np.reshape(own, (-1, 2)) * scale).ravel().tolist() for own in mask]
            for mask, scale in zip(self.masks, scales, strict=True)
        ]
        return dataclasses.replace(self, sizes=sizes, objects=objects, stored_masks=masks)

    def _with_objects(self, kept: NDArray[np.bool_]) -> "Dataset":
        if kept.all():
            return self
        masks = list(itertools.compress(self.stored_masks, kept.tolist()))
        if 2 * len(masks) < len(kept):  # such as a held-out split, which outlives the rest
            masks = list(map(detached, masks))
        objects, origin, places = Objects._make(own[kept] for own in self.objects), self.origin, np.flatnonzero(kept)
        return dataclasses.replace(
            self, objects=objects, stored_masks=masks, origin=lambda index: origin(places[index])
        )


def frame_of(declared: NDArray[np.float64], width: int, height: int) -> NDArray[np.float64]:
    """Give the width and height that an image's boxes go by: those declared, unless they are missing or swapped."""
    is_usable = declared.all() and (declared[0], declared[1]) != (height, width)
    return declared if is_usable else np.array([width, height], np.float64)


def _stuff_folder(images: str) -> str:
    own = Path(images).absolute()
    places = (base / STUFF_FOLDER / name for base in own.parents[:2] for name in (own.name, ""))
    return str(next(filter(Path.is_dir, places), ""))


def ids_of(paths: list[str]) -> list[Id]:
    """Images go by their names without suffixes, as in Ultralytics' results, or by their places if two share one."""
    stems: list[Id] = [os.path.splitext(path[path.rfind("/") + 1 :])[0] for path in paths]
    return stems if len(set(stems)) == len(stems) else list(range(len(paths)))
