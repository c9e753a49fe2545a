"""What a training run keeps on disk. The state is written first, and all else can be made again from it."""

import contextlib
import csv
import json
import os
import time
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import msgspec
import numpy as np
import safetensors.torch
import yaml
from torch import Tensor

from fastdet.data.batches import Batch
from fastdet.data.found_mask import Mask
from fastdet.data.layout import RUN_MARK
from fastdet.engine.claims import LOCK_FILE, claimed_folder
from fastdet.engine.drawing import draw
from fastdet.engine.files import DRAFT_PREFIX, remove_drafts, replacing
from fastdet.engine.lettering import legible_names
from fastdet.engine.option_values import read_options
from fastdet.engine.ranks import Rank
from fastdet.engine.recipe import Recipe
from fastdet.engine.versions import stamped, upgraded
from fastdet.engine.weights import METADATA_KEY, description_json, read_safetensors, save, skeleton_of
from fastdet.models import Description, Detector
from fastdet.models.detector import check_fit

History = list[dict[str, float | None]]  # a row an epoch


class State(NamedTuple):
    tensors: dict[str, Tensor]
    history: History
    data_digest: str
    description: Description
    start_ap: float | None  # of the starting weights, if they can be the best


class _Notes(msgspec.Struct):
    """What a state file holds besides its tensors and description."""

    history: list[dict[str, int | float | None]]  # the epoch stays whole
    data_digest: str
    start_ap: float | None


def best_of(history: History, start_ap: float | None) -> tuple[float, int] | None:
    """Give the best AP and its epoch, from 1; the starting weights' is 0. Of equals, the later."""
    scored = [(row["AP"] or 0, epoch) for epoch, row in enumerate(history, 1) if "AP" in row]
    return max(scored if start_ap is None else [(start_ap, 0), *scored], default=None)


def _check_weights(tensors: dict[str, Tensor], description: Description) -> None:
    expected = skeleton_of(description)
    for group in "weights/", "average/":
        check_fit(expected, {key.removeprefix(group): tensors[key] for key in tensors if key.startswith(group)})


def _check_history(history: History) -> None:
    if not history or [row.get("epoch") for row in history] != list(range(1, len(history) + 1)):
        raise ValueError("its history is damaged: it must have a row for each epoch, from 1")
    if any(isinstance(value, int) and value.bit_length() > 63 for row in history for value in row.values()):
        raise ValueError("its history is damaged: a number in it is too large")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.state = path / "config.yaml", path / "state.safetensors"
        self.best, self.last = path / "best.safetensors", path / "last.safetensors"
        self.events = path / f"events.out.tfevents.{time.time_ns()}"

    @contextlib.contextmanager
    def claimed(self, rank: Rank) -> Iterator[None]:
        """The first rank, which alone writes, holds the lock. If it cannot, every rank raises."""
        with contextlib.ExitStack() as stack:
            refusal = None
            try:
                if rank.number == 0:
                    stack.enter_context(claimed_folder(self.path))
            except OSError as error:
                refusal = error
            if refusal := rank.gather(refusal)[0]:
                raise refusal
            yield

    def has_run(self) -> bool:
        """A config.yaml alone may be the user's. A copied run may have lost its hidden mark."""
        return self.config.exists() and ((self.path / RUN_MARK).exists() or self.state.exists())

    def check_empty(self) -> None:
        if self.path.exists() and any(
            not entry.name.startswith((DRAFT_PREFIX, RUN_MARK, LOCK_FILE)) for entry in self.path.iterdir()
        ):
            advice = "pass --resume to go on with its run, or" if self.has_run() else "it holds no run to resume, so"
            raise FileExistsError(f"{self.path} is not empty; {advice} choose another --out")

    def read_config(self) -> dict[str, Any]:
        """With lists for pairs, as `begin` writes them."""
        options = read_options(self.config, typing.get_type_hints(Recipe) | {"normalised": bool})
        if not isinstance(options.get("data"), str):
            raise ValueError(f"{self.config} is damaged: it names no data")
        try:
            options = upgraded("config", options)
        except ValueError as error:
            raise ValueError(f"cannot resume from {self.config}: {error}") from error
        return {name: list(value) if isinstance(value, tuple) else value for name, value in options.items()}

    def begin(self, config: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        remove_drafts(self.path)
        with replacing(self.config) as draft:
            draft.write_text(
                yaml.safe_dump(json.loads(json.dumps(stamped(config))), sort_keys=False, default_flow_style=None)
            )
            (self.path / RUN_MARK).touch()

    def read_state(self) -> State | None:
        if not self.state.exists():
            if self.last.exists():
                raise FileNotFoundError(
                    f"{self.state} is gone, so the run cannot go on; fine-tune from {self.last} in another --out"
                )
            return None
        try:
            tensors, description, metadata = read_safetensors(self.state)
            notes = msgspec.convert(upgraded("state", json.loads(metadata["fastdet.state"])), _Notes)
            _check_weights(tensors, description)
            _check_history(notes.history)
        except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError) as error:
            raise ValueError(f"cannot resume from {self.state}: {error}") from error
        return State(tensors, notes.history, notes.data_digest, description, notes.start_ap)

    def write_state(self, state: State) -> None:
        notes = stamped(msgspec.structs.asdict(_Notes(state.history, state.data_digest, state.start_ap)))
        metadata = {METADATA_KEY: description_json(state.description), "fastdet.state": json.dumps(notes)}
        with replacing(self.state) as draft:
            draft.write_bytes(safetensors.torch.save(state.tensors, metadata))

    def write_results(self, average: Detector, history: History, *, start_ap: float | None, with_curves: bool) -> None:
        save(average, self.last)
        if (best := best_of(history, start_ap)) and best[1] == len(history):
            save(average, self.best)
        with replacing(self.path / "metrics.csv") as draft, draft.open("w", newline="") as file:
            table = csv.DictWriter(file, list(dict.fromkeys(name for row in history for name in row)))
            table.writeheader()
            table.writerows(history)
        self._log_to_tensorboard(history)
        if with_curves:
            from fastdet.engine.plots import plot_history  # matplotlib is slow to import

            with replacing(self.path / "curves.png") as draft:
                plot_history(history, draft)

    def write_picture(self, name: str, batch: Batch, class_names: tuple[str, ...]) -> None:
        """Of the first samples, as the network sees them."""
        tiles, names = [], legible_names(class_names, self.path)
        for index, (image, boxes, labels) in enumerate(list(zip(*batch[:3], strict=True))[:8]):
            real, pixels, masks = labels[labels >= 0].tolist(), image.permute(1, 2, 0).numpy(), []
            if batch.masks and batch.masks.frames is not None:
                pairs = zip(
                    batch.masks.patches[index].numpy(), batch.masks.frames[index].nan_to_num().tolist(), strict=True
                )
                masks = [Mask(patch, tuple(frame), *pixels.shape[1::-1]) for patch, frame in pairs]
            tiles.append(draw(pixels, boxes[labels >= 0], real, [names[label] for label in real], masks))
        columns = min(len(tiles), 4)
        tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % columns)
        sheet = np.vstack([np.hstack(tiles[start : start + columns]) for start in range(0, len(tiles), columns)])
        with replacing(self.path / name) as draft:
            draft.write_bytes(cv2.imencode(".jpg", sheet)[1].tobytes())

    def _log_to_tensorboard(self, history: History) -> None:
        """Only ever appended to, as a running TensorBoard expects. It drops a record that a kill cut short."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = Event(step=len(history), wall_time=time.time())
        for name, value in history[-1].items():
            if name != "epoch" and value is not None:
                event.summary.value.add(tag=name, simple_value=value)
        size = self.events.stat().st_size if self.events.exists() else 0
        try:
            with self.events.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())
        except OSError:
            with contextlib.suppress(OSError):
                os.truncate(self.events, size)
            raise
