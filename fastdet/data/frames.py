"""Checking that labels in pixels go by the width and height that their images really have."""

import dataclasses

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from fastdet.data.account import Account
from fastdet.data.dataset import RELATIVE, Dataset

SAMPLE = 500  # of a larger split's images; if one of those is odd, all are looked at


def with_true_sizes(dataset: Dataset, account: Account, *, every_image: bool) -> Dataset:
    """Mend sizes whose sides are swapped, and report where a size cannot tell how an image was turned."""
    if not len(dataset.objects.image) or (dataset.sizes == RELATIVE).all():
        return dataset
    _check_units(dataset, account)
    ends = dataset.objects.boxes[:, :2] + dataset.objects.boxes[:, 2:]
    frames = dataset.sizes[dataset.objects.image]
    fits_swapped = (ends > frames + 1).any(1) & (ends <= frames[:, ::-1] + 1).all(1)
    count = len(dataset.paths)
    looked_at = {*range(0, count, -(-count // SAMPLE)), *dataset.objects.image[fits_swapped][:SAMPLE].tolist()}
    if every_image or any(_oddity(dataset, image) for image in looked_at):
        sizes = dataset.sizes.copy()
        for image in range(count):
            if oddity := _oddity(dataset, image):
                account.warn(str(dataset.paths[image]), None, oddity)
            if oddity is _SWAPPED:
                sizes[image] = sizes[image, ::-1]
        return dataclasses.replace(dataset, sizes=sizes)
    return dataset


_SWAPPED = "its labels give its width as its height, and the other way round; its own size is used"
_TURNED = "it has an EXIF orientation that its labels' size cannot show; they are taken to be for the upright image"


def _oddity(dataset: Dataset, image: int) -> str | None:
    if (path := dataset.paths[image]) is None:
        return None
    try:
        with Image.open(path) as picture:
            # Asking a PNG for its EXIF data would decode it.
            exif = picture.getexif() if picture.format != "PNG" or "exif" in picture.info else {}
            (width, height), orientation = picture.size, exif.get(ExifTags.Base.Orientation, 1)
    except (OSError, ValueError, Image.DecompressionBombError):  # decoding it will say what is wrong
        return None
    declared: NDArray[np.float64] = dataset.sizes[image]
    if orientation in (5, 6, 7, 8):
        return _TURNED if declared[0] == declared[1] else None
    if orientation in (2, 3, 4):
        return _TURNED
    return _SWAPPED if width != height and declared.tolist() == [height, width] else None


def _check_units(dataset: Dataset, account: Account) -> None:
    corners, sides = np.split(dataset.objects.boxes, 2, axis=1)
    frames = dataset.sizes[dataset.objects.image]
    if (sides > 0).any() and (corners + sides).max() <= 2 and sides.max() <= 1 and (frames > 2).all():
        account.error(
            dataset.source, None, "all its boxes lie in the first pixel; they must be in pixels, not in shares"
        )
    leave_the_image = frames.all(1) & (corners + sides > frames * 1.05).any(1)
    if leave_the_image.mean() > 0.1 and ((sides > corners) & (sides <= frames + 1)).all():
        message = (
            "many boxes leave their images, but all fit as left, top, right, bottom; they must be x, y, width, height"
        )
        (account.error if len(sides) >= 10 else account.warn)(dataset.source, None, message)
