"""The data of a training run, and whether it is what the run began with."""

import hashlib
import json
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from fastdet.contract.split import BY_POSITION, RecordedSplit
from fastdet.data.account import Account
from fastdet.data.dataset import Dataset
from fastdet.data.holdout import as_recorded, divided
from fastdet.data.labelled import LabelledData
from fastdet.data.masks import as_json
from fastdet.data.reading import FORMATS, read_data
from fastdet.engine.run_folder import State
from fastdet.models.catalogue import entry_of


def read_run_data(
    given: dict[str, Any], state: State | None, folder: Path, start: RecordedSplit, *, quiet: bool
) -> tuple[Dataset, Dataset, RecordedSplit]:
    """Give the training and validation splits, and the record for the weights. `start` is the starting weights'."""
    data = _as_it_began(given, state, folder) if state else read_data(given["data"], given.get("format"))
    splits = data.training_splits(quiet=quiet)
    record: RecordedSplit
    if state:
        record, flattering = state.description.split, 0
        training, validation = as_recorded(*splits, record)
    else:
        training, validation, record, flattering = divided(*splits, start)
        if start == BY_POSITION and splits[1] is None and not quiet:
            logging.getLogger("fastdet").warning(
                "the starting weights are of format version 1, so images are held out by their places, as then; if "
                "the weights were trained on this data and images have since come or gone, their AP flatters"
            )
    validation.image_paths()
    if not quiet:
        _report_sides(len(training.paths), len(validation.paths), flattering, splits)
    return training, validation, record


def _report_sides(trained: int, validated: int, flattering: int, splits: tuple[Dataset, Dataset | None]) -> None:
    warn = logging.getLogger("fastdet").warning
    if splits[1] is None and validated == len(splits[0].paths):
        warn("the data has no validation split, and too few different images with objects to hold any out")
    elif splits[1] is None:
        warn("the data has no validation split, so %d images are held out, and %d are trained on", validated, trained)
    if flattering:
        warn(
            "%d of the %d validation images are trained on, here or by the starting weights, so their AP flatters; "
            "validate on other images",
            flattering,
            validated,
        )


def _as_it_began(given: dict[str, Any], state: State, folder: Path) -> LabelledData:
    """If the run names no format, the one that it was read in may have a rival by now. Its digest tells which."""
    has_masks, cause = entry_of(given["model"]).has_masks, ""
    for format in [given["format"]] if given.get("format") else [None, *FORMATS, "yolo-polygon"]:
        try:
            data = read_data(given["data"], format)
            sides = as_recorded(*data.training_splits(quiet=True), state.description.split)
            if labels_digest(*sides, has_masks) == state.data_digest:
                return data
        except ValueError as error:
            cause = f": {error}" if format == given.get("format") else cause
    raise ValueError(f"the labels in {given['data']} are not those that the run in {folder} began with{cause}")


def labels_digest(training: Dataset, validation: Dataset, with_masks: bool) -> str:
    """Runs store it, so it must never change."""
    return _digest(training, with_masks) + _digest(validation, with_masks)


def _digest(dataset: Dataset, with_masks: bool) -> str:
    names = json.dumps([dataset.class_names, [os.path.basename(name) for name in dataset.file_names]]).encode()
    digest = hashlib.sha256(b"".join([names, *(column.tobytes() for column in dataset.objects)]))
    for mask in dataset.stored_masks if with_masks else ():
        digest.update(as_json(mask))
    return digest.hexdigest()


def check_masks(model: str, training: Dataset, validation: Dataset, data: str) -> None:
    has_mask = training.has_mask[~training.objects.is_crowd]
    if not has_mask.any():
        raise ValueError(
            f"{model} learns masks, but {data} has only boxes; label polygons or run-length masks, "
            f"or train --model {entry_of(model).extends[0]}"
        )
    if unmasked := np.count_nonzero(~has_mask):
        logging.getLogger("fastdet").warning(
            "%d of the %d training objects have no mask, and teach only their box", unmasked, len(has_mask)
        )
    account = Account()
    for dataset in training, validation:
        dataset.check_masks(account, is_error=True)
    account.refuse_errors()
