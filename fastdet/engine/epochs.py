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
from fastdet.data.dataset import Dataset, Results
from fastdet.data.loading import load_batches
from fastdet.engine.evaluation import detect_all
from fastdet.engine.learner import Learner
from fastdet.engine.progress import tracked
from fastdet.engine.ranks import Rank
from fastdet.engine.run_folder import History, RunFolder, State
from fastdet.engine.scoring import score


@dataclasses.dataclass
class Loop:
    learner: Learner
    sources: Sources
    validation: Dataset
    folder: RunFolder
    rank: Rank
    workers: int
    data_digest: str

    def run(self, history: History) -> None:
        """Go on from the epochs in `history`, and add to it."""
        recipe = self.learner.recipe
        with contextlib.closing(self._batches(len(history))) as batches:
            for epoch in range(len(history), recipe.epochs):
                start = time.perf_counter()
                row = {"epoch": epoch + 1, **self._train(epoch, batches)}
                is_scored = (epoch + 1) % recipe.eval_every == 0 or epoch + 1 == recipe.epochs
                if is_scored:
                    row |= self._validate()
                history.append(row | {"seconds": round(time.perf_counter() - start, 2)})
                if self.rank.number == 0:
                    self._save(history, with_curves=is_scored)

    def _batches(self, first_epoch: int) -> Generator[Batch, None, None]:
        """One stream for the whole run, so that the workers never idle between epochs."""
        recipe, fill = self.learner.recipe, self.learner.detector.description.preprocessing.grey
        epochs = range(first_epoch, recipe.epochs)
        requests = (
            request for epoch in epochs for request in recipe.requests(epoch, self.sources.count, *self.rank[:2])
        )
        return load_batches(self.sources, fill, requests, self.workers, pin=self.rank.device.type == "cuda")

    def _train(self, epoch: int, batches: Iterator[Batch]) -> dict[str, float | None]:
        learner, recipe = self.learner, self.learner.recipe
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

    def _validate(self) -> dict[str, float | None]:
        self.learner.share_average()
        shard = range(self.rank.number, len(self.validation.image_ids), self.rank.total)
        own = detect_all(self.validation, self.learner.average, shard, 100, {"device": str(self.rank.device)})
        found = self.rank.gather(own)
        metrics = score(self.validation, Results.joined(found)).metrics if self.rank.number == 0 else {}
        metrics = self.rank.gather(metrics)[0]
        return {name: metrics[name] for name in ("AP", "AP50", "AP75", "mask_AP", "mask_AP50") if name in metrics}

    def _save(self, history: History, *, with_curves: bool) -> None:
        figures = (
            f"{name.removeprefix('loss/')} {value:.3g}"
            for name, value in history[-1].items()
            if name != "epoch" and value is not None
        )
        print(f"epoch {len(history)}/{self.learner.recipe.epochs}", *figures, sep="  ", file=sys.stderr, flush=True)
        try:
            self.folder.write_state(
                State(self.learner.state(), history, self.data_digest, self.learner.average.description)
            )
            self.folder.write_results(self.learner.average, history, with_curves=with_curves)
        except OSError as error:
            problem = f"cannot write in {self.folder.path}: {error.strerror or error}"
            raise OSError(f"{problem}. Make room, and go on with --resume. {self._last_good()}") from error

    def _last_good(self) -> str:
        return f"The last good weights are {self.folder.last}" if self.folder.last.exists() else "No epoch was saved"
