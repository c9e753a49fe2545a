"""What a format says of a data set, before and after it is chosen."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from fastdet.data.account import Account
from fastdet.data.dataset import Dataset
from fastdet.data.inventory import Inventory
from fastdet.data.pairing import ImageIndex, folder_of

SAMPLE = 16  # files of each folder, by which the others are judged


class Reading(NamedTuple):
    splits: dict[str, Dataset]
    account: Account
    detail: str = ""  # such as what the rows are


class Claim(NamedTuple):
    images: int  # that are there, and that its labels explain
    files: list[str]  # that look like its own
    read: Callable[[], Reading]


class Evidence:
    """What every format's survey is given."""

    def __init__(self, inventory: Inventory, rows: str | None = None) -> None:
        self.inventory = inventory
        self.rows = rows  # what the user says YOLO's rows are
        self._indexed: tuple[int, ImageIndex] | None = None

    @property
    def index(self) -> ImageIndex:
        """Of the images walked so far; if there are none yet, of those beside the given file."""
        if not self.inventory.images:
            self.inventory.add(self.inventory.root)
        if self._indexed is None or self._indexed[0] != len(self.inventory.images):
            self._indexed = len(self.inventory.images), ImageIndex(self.inventory)
        return self._indexed[1]


def by_folder(files: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for file in files:
        groups.setdefault(folder_of(file), []).append(file)
    return groups


def sample_of(files: list[str], count: int = SAMPLE) -> list[str]:
    return files[:: max(-(-len(files) // count), 1)]
