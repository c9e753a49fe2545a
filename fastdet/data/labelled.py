"""A data set as it was read, and which of its splits each command takes."""

import logging
import re
import sys
from pathlib import Path

import numpy as np

from fastdet.contract.split import BY_POSITION, RecordedSplit
from fastdet.data.account import Account, counted
from fastdet.data.dataset import Dataset
from fastdet.data.holdout import as_recorded, divided, was_trained_on
from fastdet.data.splits import SPLIT_WORDS, UNSPLIT, standard_split

HELD_OUT = "held-out"  # as a split to score


class LabelledData:
    def __init__(self, path: Path, format: str, title: str, written: dict[str, Dataset], account: Account) -> None:
        self.path, self.format, self.title, self.account = path, format, title, account
        # An empty training split stays, so that training refuses it and does not fall back on another.
        for name in [name for name, own in written.items() if not own.paths and len(written) > 1 and name != "train"]:
            account.warn(written.pop(name).source, None, "its {} split has no images", name)
        self.splits = {name: dataset.cleaned(account) for name, dataset in written.items()}  # with usable boxes
        # COCO's boxes are scored as they are written, as by pycocotools.
        self._scored = written if format == "coco" else self.splits
        for dataset in self.splits.values():
            crowds = int(dataset.objects.is_crowd.sum())
            account.leave_out_part("crowd regions", "neither learned nor missed", dataset.source, crowds)

    def for_training(self) -> tuple[Dataset, Dataset, bool]:
        """Give a new run's training and validation splits, and whether the second was cut from the first."""
        training, validation = self.training_splits()
        return (*divided(training, None)[:2], True) if validation is None else (training, validation.in_pixels(), False)

    def training_splits(self, *, quiet: bool = False) -> tuple[Dataset, Dataset | None]:
        """Give the training split, and the validation split if there is one."""
        name, val_name = self._training_split(), self._find("val")
        val_name = val_name if val_name != name else None
        self._refuse_errors(name, val_name)
        train = self.splits[name]
        if train.objects.is_crowd.all():
            raise ValueError(f"the training split of {self.path} has no objects")
        if val_name and self.splits[val_name].objects.is_crowd.all():
            raise ValueError(f"the validation split of {self.path} has no objects")
        if not quiet:
            self._announce(name, val_name)
        return train, self.splits[val_name] if val_name else None

    def for_scoring(
        self, split: str | None = None, record: RecordedSplit = None, *, has_weights: bool = False
    ) -> Dataset:
        """Give one split in pixels. Without a validation split, give what weights with `record` never trained on."""
        wanted, trainable = standard_split(split or "val"), self._trainable()
        name = self._find(wanted)
        is_implied = wanted == "val" or (not name and wanted in (UNSPLIT, HELD_OUT))
        is_undivided = is_implied and len(trainable) == 1 and self._find("val") in (None, trainable[0])
        if is_undivided:
            name = trainable[0]
        if not name:
            self._refuse_errors()
            raise ValueError(
                f"{self.path} has no split {split or 'val'!r}; give --split, one of {', '.join(self.splits)}"
            )
        self._refuse_errors(name)
        self._announce(name)
        if is_undivided and wanted != UNSPLIT:
            asks_for_part = wanted == HELD_OUT or bool(split and name != "val")
            is_training_folder = name == "train" and not self.path.is_file()
            part = self._untrained(name, record, asks_for_part or (is_training_folder and not has_weights))
            if part is not None:
                return part
        elif wanted in ("val", "test") and (trained := int(was_trained_on(self.splits[name], record).sum())):
            _warn("the weights were trained on %d images of the split %s, so its score flatters", trained, name)
        return self._scored[name].in_pixels()

    def _untrained(self, name: str, record: RecordedSplit, asks_for_part: bool) -> Dataset | None:
        """Give what is fair to score of the split that training takes, or None if that is all of it."""
        dataset = self.splits[name]
        is_trained, count = was_trained_on(dataset, record), len(dataset.paths)
        whole = f"--split {UNSPLIT} scores all {count}"
        if is_trained.all() and count:
            raise ValueError(f"the weights were trained on every image of {self.path}; give other data, or {whole}")
        if is_trained.any():
            part, which = dataset.subset(np.flatnonzero(~is_trained)).in_pixels(), "the weights were not trained on"
        elif record == BY_POSITION and (asks_for_part or name not in ("val", "test")):
            part = as_recorded(dataset, None, record)[1]
            which = "runs of format version 1 held out, if no image was added or removed since,"
        elif asks_for_part and count:
            part, which = divided(dataset, None).validation, "training holds out"
        else:
            if record == BY_POSITION:
                _warn("the weights do not say what they were trained on; if on this data, pass --split %s", HELD_OUT)
            elif name not in ("val", "test"):
                _warn("the data has no validation split, so all of it is scored; --split val is what train holds out")
            return None
        _warn(
            "the data has no separate validation split, so the %d images that %s are scored; %s",
            len(part.paths),
            which,
            whole,
        )
        return part

    def summary(self, *used: str | None) -> str:
        """Say what was read and what was left out. Other splits than those `used` are left out too."""
        sizes = {
            name: f"{counted(len(own.paths), 'images')}, {counted(int((~own.objects.is_crowd).sum()), 'objects')}"
            for name, own in self.splits.items()
        }
        read = "; ".join(f"{name}: {size}" for name, size in sizes.items() if name in used)
        others = (f"the split {name} ({size})" for name, size in sizes.items() if name not in used)
        left_out = "; ".join([*others, *map(str, self.account.left_out)]) or "nothing"
        return f"Data: {self.title}; {read}\nLeft out: {left_out}"

    def _announce(self, *used: str | None) -> None:
        lines = self.summary(*used).split("\n", 1)
        print(*("".join(filter(str.isprintable, line)) for line in lines), sep="\n", file=sys.stderr, flush=True)
        self.account.log_warnings()

    def _find(self, wanted: str) -> str | None:
        """By its name, in any letter case, or by a word in the name of its own annotation file."""
        if wanted in self.splits:
            return wanted
        names = [name for name in self.splits if name.partition(": ")[0].casefold() == wanted.casefold()]
        if not names and wanted not in SPLIT_WORDS and self.format in ("coco", "cvat"):
            word = re.compile(rf"(?i)(?<![a-z]){re.escape(wanted)}(?![a-z])")
            names = [name for name, own in self.splits.items() if word.search(own.source.stem)]
        if len(names) > 1:
            files = ", ".join(str(self.splits[name].source) for name in names)
            raise ValueError(f"{self.path} has several annotation files for the split {wanted!r}, {files}; give one")
        return names[0] if names else None

    def _trainable(self) -> list[str]:
        """Without a training split, any other will do that is alone."""
        if name := self._find("train"):
            return [name]
        others = [name for name in self.splits if name.partition(": ")[0] not in ("val", "test")]
        return others or [name for name in self.splits if name == "val" or len(self.splits) == 1]

    def _training_split(self) -> str:
        if len(names := self._trainable()) != 1:
            self._refuse_errors()
            raise ValueError(
                f"{self.path} has no training split, only {', '.join(self.splits) or 'no images'}; "
                "call one train, or give its file or folder as DATA"
            )
        return names[0]

    def _refuse_errors(self, *used: str | None) -> None:
        """Those in the annotation file of a split that goes unused do not count."""
        needed = {self.splits[name].source for name in used if name}
        self.account.refuse_errors({own.source for own in self.splits.values()} - needed if needed else ())


def _warn(message: str, *values: object) -> None:
    logging.getLogger("fastdet").warning(message, *values)
