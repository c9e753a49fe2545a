"""The training loop."""

import contextlib
import dataclasses
import itertools
import math
import sys
import time
from collections.abc import Generator, Iterator

import torch

from fastdet.data.batches import Batch, Sources
from fastdet.data.dataset import Dataset
from fastdet.data.loading import load_batches
from fastdet.engine.learner import Learner
from fastdet.engine.progress import tracked
from fastdet.engine.ranks import Rank
from fastdet.engine.recipe import Recipe
from fastdet.engine.run_folder import History, RunFolder, State
from fastdet.engine.validation import validate


@dataclasses.dataclass
class Loop:
    learner: Learner
    sources: Sources
    validation: Dataset
    folder: RunFolder
    rank: Rank
    workers: int
    data_digest: str
    start_ap: float | None

    def run(self, history: History) -> None:
        """Go on from the epochs in `history`, and add to it."""
        recipe = self.learner.recipe
        while len(history) < (schedule := recipe.after(history)).epochs:
            if schedule is not recipe and self.rank.number == 0:
                ending = f"the run ends after epoch {schedule.epochs}, at the last rate; --patience 0 would go on"
                print(f"AP has not improved for {recipe.patience} epochs, so {ending}", file=sys.stderr, flush=True)
            with contextlib.closing(self._batches(schedule, len(history))) as batches:
                while len(history) < schedule.epochs and recipe.after(history) == schedule:
                    self._run_epoch(schedule, history, batches)

    def _run_epoch(self, recipe: Recipe, history: History, batches: Iterator[Batch]) -> None:
        epoch, start = len(history), time.perf_counter()
        row = {"epoch": epoch + 1, **self._train(recipe, epoch, batches)}
        is_scored = (epoch + 1) % recipe.eval_every == 0 or epoch + 1 == recipe.epochs
        if is_scored:
            self.learner.share_average()
            row |= validate(self.learner.average, self.validation, self.rank)[0]
        history.append(row | {"seconds": round(time.perf_counter() - start, 2)})
        if self.rank.number == 0:
            self._save(recipe, history, with_curves=is_scored)

    def _batches(self, recipe: Recipe, first_epoch: int) -> Generator[Batch, None, None]:
        """One stream for the whole schedule, so that the workers never idle between epochs."""
        fill = self.learner.detector.description.preprocessing.grey
        epochs = range(first_epoch, recipe.epochs)
        requests = (
            request for epoch in epochs for request in recipe.requests(epoch, self.sources.count, *self.rank[:2])
        )
        return load_batches(self.sources, fill, requests, self.workers, pin=self.rank.device.type == "cuda")

    def _train(self, recipe: Recipe, epoch: int, batches: Iterator[Batch]) -> dict[str, float | None]:
        learner = self.learner
        steps, sums = math.ceil(self.sources.count / recipe.batch), dict[str, torch.Tensor]()
        learner.detector.is_final_phase = recipe.is_final(epoch)
        numbers = range(1, steps + 1)
        for step in tracked(numbers, steps, f"Epoch {epoch + 1}/{recipe.epochs}") if self.rank.number == 0 else numbers:
            parts, rate = list(itertools.islice(batches, recipe.accumulate)), recipe.learning_rate(epoch + step / steps)
            if self.rank.number == 0 and step <= 2 and epoch in (0, recipe.epochs - recipe.final_epochs):
                self.folder.write_picture(
                    f"batch_{epoch + 1}_{step}.jpg", parts[0], learner.detector.description.class_names
                )
            try:
                losses = learner.step(parts, rate, epoch * steps + step)
            except torch.OutOfMemoryError as error:
                raise torch.OutOfMemoryError(
                    f"a part of {len(parts[0].images)} images does not fit on {self.rank.device}; free its memory, "
                    f"or --resume with a higher --accumulate than {recipe.accumulate}. {self._last_good()}"
                ) from error
            sums = {name: sums.get(name, 0) + loss for name, loss in losses.items()}
            # On a GPU, looking would mean waiting, so there it is left to the end of the epoch.
            if self.rank.device.type == "cpu" and self.rank.total == 1 and not math.isfinite(sum(sums.values())):
                break
        own = {name: float(total) / steps for name, total in sums.items()}
        every = self.rank.gather(own if all(map(math.isfinite, own.values())) and learner.is_finite() else None)
        if None in every:
            raise FloatingPointError(
                f"the loss diverged in epoch {epoch + 1}; try a lower --lr than {recipe.lr:g}. {self._last_good()}"
            )
        return {
            "lr": rate,
            **{f"loss/{name}": sum(means[name] for means in every if means) / len(every) for name in own},
        }

    def _save(self, recipe: Recipe, history: History, *, with_curves: bool) -> None:
        figures = (
            f"{name.removeprefix('loss/')} {value:.3g}"
            for name, value in history[-1].items()
            if name != "epoch" and value is not None
        )
        print(f"epoch {len(history)}/{recipe.epochs}", *figures, sep="  ", file=sys.stderr, flush=True)
        try:
            self.folder.write_state(
                State(self.learner.state(), history, self.data_digest, self.learner.average.description, self.start_ap)
            )
            self.folder.write_results(self.learner.average, history, start_ap=self.start_ap, with_curves=with_curves)
        except OSError as error:
            problem = f"cannot write in {self.folder.path}: {error.strerror or error}"
            raise OSError(f"{problem}. Make room, and go on with --resume. {self._last_good()}") from error

    def _last_good(self) -> str:
        return f"The last good weights are {self.folder.last}" if self.folder.last.exists() else "No epoch was saved"
