"""A data set as it was read, and which of its splits each command takes."""

import logging
import re
import sys
from pathlib import Path

import numpy as np

from fastdet.data.account import Account, counted
from fastdet.data.dataset import Dataset
from fastdet.data.splits import SPLIT_WORDS, standard_split

MOST_HELD_OUT = 5000


class LabelledData:
    def __init__(self, path: Path, format: str, title: str, written: dict[str, Dataset], account: Account) -> None:
        self.path, self.format, self.title, self.account = path, format, title, account
        for name in [name for name, dataset in written.items() if not dataset.paths and len(written) > 1]:
            account.warn(written.pop(name).source, None, "its {} split has no images", name)
        self.splits = {name: dataset.cleaned(account) for name, dataset in written.items()}  # with usable boxes
        # COCO's boxes are scored as they are written, as by pycocotools.
        self._scored = written if format == "coco" else self.splits
        for dataset in self.splits.values():
            crowds = int(dataset.objects.is_crowd.sum())
            account.leave_out_part("crowd regions", "neither learned nor missed", dataset.source, crowds)

    def for_training(self, *, quiet: bool = False) -> tuple[Dataset, Dataset, bool]:
        """Give the training and validation splits, and whether the second was cut from the first."""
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
        if val_name:
            return train, self.splits[val_name].in_pixels(), False
        # The seed is fixed, so that runs with other seeds are scored on the same images.
        order = np.random.default_rng(0).permutation(count := len(train.image_ids))
        held_out = min(max(count // 5, 1), MOST_HELD_OUT)
        return train.subset(order[held_out:] if count > 1 else order), train.subset(order[:held_out]).in_pixels(), True

    def for_scoring(self, split: str | None = None) -> Dataset:
        """Give one split in pixels. Where there is no validation split, "val" is what training holds out."""
        log, wanted = logging.getLogger("fastdet"), standard_split(split or "val")
        name = self._find(wanted)
        if not (name or split) and len(self.splits) == 1 and (self.path.is_file() or "train" not in self.splits):
            (name,) = self.splits
        if name:
            self._refuse_errors(name)
            self._announce(name)
            return self._scored[name].in_pixels()
        if wanted != "val" or len(self._trainable()) != 1:
            self._refuse_errors()
            raise ValueError(
                f"{self.path} has no split {split or 'val'!r}; give --split, one of {', '.join(self.splits)}"
            )
        dataset = self.for_training()[1]
        count = len(dataset.image_ids)
        log.warning("the data has no validation split, so the %d images that training holds out are scored", count)
        return dataset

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
