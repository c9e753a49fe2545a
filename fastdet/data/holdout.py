"""Which images are held out for validation, and which ones some weights were trained on."""

import base64
import hashlib
import os
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdet.contract.split import BY_POSITION, KEY_BYTES, RecordedSplit, SplitRecord
from fastdet.data.dataset import Dataset

MOST_HELD_OUT = 5000
MOST_RECORDED = 20_000  # training images, where the data has its own validation split: each is a file to open

Keys = NDArray[np.uint64]
Places = NDArray[np.int64]

_FIFTH = 256**KEY_BYTES // 5  # an image with a lower key is held out
_COMPRESSED = ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif"
_SAMPLE_BYTES = 512
_NOTHING = SplitRecord("", "", ())


class Sides(NamedTuple):
    training: Dataset
    validation: Dataset  # in pixels
    record: SplitRecord
    flattering: int  # validation images that are trained on, in this run or by its starting weights


def divided(training: Dataset, validation: Dataset | None, start: RecordedSplit = None) -> Sides:
    """Divide the data for a new run. `start` is the record of the weights that it fine-tunes."""
    earlier = start if isinstance(start, SplitRecord) else _NOTHING
    if validation is None:
        keys = image_keys(training)
        places = _by_position(len(keys)) if start == BY_POSITION else _by_key(keys, _has_objects(training), earlier)
        trained, held_out = keys[_others(places, training)], keys[places]
    else:
        is_recorded, places = len(training.paths) <= MOST_RECORDED, np.empty(0, np.int64)
        trained = image_keys(training) if is_recorded else _decoded("")
        held_out = image_keys(validation) if is_recorded or earlier.trained else _decoded("")
    trained = np.union1d(trained, _decoded(earlier.trained))
    record = SplitRecord(_encoded(trained), _encoded(np.unique(held_out)[:MOST_HELD_OUT]), tuple(places.tolist()))
    return Sides(*as_recorded(training, validation, record), record, int(np.isin(held_out, trained).sum()))


def as_recorded(training: Dataset, validation: Dataset | None, record: RecordedSplit) -> tuple[Dataset, Dataset]:
    """Give a run's own two sides. They go by places, so that it resumes after a damaged image was replaced."""
    if validation is not None:
        return training, validation.in_pixels()
    count = len(training.paths)
    places = np.array(record.places, np.int64) if isinstance(record, SplitRecord) else _by_position(count)
    places = np.intersect1d(places, np.arange(count))  # the data may not be the run's, which its digest will tell
    return training.subset(_others(places, training)), training.subset(places).in_pixels()


def was_trained_on(dataset: Dataset, record: RecordedSplit) -> NDArray[np.bool_]:  # [N]
    """As far as the record says."""
    if not isinstance(record, SplitRecord) or not record.trained:
        return np.zeros(len(dataset.paths), bool)
    return np.isin(image_keys(dataset), _decoded(record.trained))


def image_keys(dataset: Dataset) -> Keys:  # [N]
    """Weights store them, so they must never change. Neither a file's name, its folder nor its labels count."""
    pairs = zip(dataset.paths, dataset.file_names, strict=True)
    return _unpacked(b"".join(_digest(path, name)[:KEY_BYTES] for path, name in pairs))


def _digest(path: str | None, name: str) -> bytes:
    if path is None:  # only a results file can be scored on it
        return hashlib.sha256(os.fsencode(os.path.basename(name))).digest()
    with open(path, "rb", buffering=0) as file:
        if not path.lower().endswith(_COMPRESSED):  # raw pixels may be alike over any stretch
            return hashlib.sha256(file.read()).digest()
        size = file.seek(0, os.SEEK_END)
        digest = hashlib.sha256(size.to_bytes(8, "big"))
        for offset in size // 2, max(size - _SAMPLE_BYTES, 0):
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
        return digest.digest()


def _by_key(keys: Keys, has_objects: NDArray[np.bool_], earlier: SplitRecord) -> Places:
    """An image keeps the side that it had, and otherwise goes by its key. Only tiny and huge sets need more."""
    distinct, labelled = np.unique(keys), np.unique(keys[has_objects])
    untrained = np.setdiff1d(distinct, _decoded(earlier.trained))
    if not np.isin(labelled, untrained).any():  # no choice is fair
        untrained = distinct
    chosen = untrained[(untrained < _FIFTH) | np.isin(untrained, _decoded(earlier.held_out))]
    chosen = chosen[: min(len(distinct) // 2, MOST_HELD_OUT)]
    if len(labelled) < 2:  # training needs it, so nothing can be measured without it
        return np.arange(len(keys))
    if not np.isin(labelled, chosen).any():
        chosen = np.append(chosen, np.intersect1d(labelled, untrained)[0])
    elif np.isin(labelled, chosen).all():
        chosen = chosen[chosen != labelled[-1]]
    return np.flatnonzero(np.isin(keys, chosen))


def _by_position(count: int) -> Places:
    return np.random.default_rng(0).permutation(count)[: min(max(count // 5, 1), MOST_HELD_OUT)]


def _others(places: Places, dataset: Dataset) -> Places:
    """Data that is too small to divide is on both sides."""
    others = np.setdiff1d(np.arange(len(dataset.paths)), places)
    return others if len(others) else places


def _has_objects(dataset: Dataset) -> NDArray[np.bool_]:  # [N]
    return np.isin(np.arange(len(dataset.paths)), dataset.objects.image[~dataset.objects.is_crowd])


def _encoded(keys: Keys) -> str:
    return base64.b64encode(keys.astype(">u8").view(np.uint8).reshape(-1, 8)[:, -KEY_BYTES:].tobytes()).decode()


def _decoded(text: str) -> Keys:
    return _unpacked(base64.b64decode(text))


def _unpacked(packed: bytes) -> Keys:
    rows = np.frombuffer(packed, np.uint8).reshape(-1, KEY_BYTES)
    return np.pad(rows, ((0, 0), (8 - KEY_BYTES, 0))).view(">u8")[:, 0].astype(np.uint64)
