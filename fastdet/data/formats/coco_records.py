"""From the records of COCO's files to rows of numbers."""

import array
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdet.data.account import Account
from fastdet.data.dataset import Id
from fastdet.data.formats.coco_json import as_text

Record = dict[str, Any]


class Places(dict[Id, int]):
    """Each id's place in its list. 7 and "7" are one id."""

    def __init__(self, ids: Sequence[Id], key: str, among: str) -> None:
        super().__init__({int(id_): place for place, id_ in enumerate(ids) if isinstance(id_, str) and id_.isdecimal()})
        self.update({spelling: place for place, id_ in enumerate(ids) for spelling in (id_, str(id_))})
        self.key, self.among = key, among

    def __missing__(self, id_: Id) -> int:
        raise ValueError(f"its {self.key} {id_!r} is not among the {self.among}")


def table_of(
    path: Path,
    kind: str,
    items: list[Any],
    row: Callable[[Record], list[float]],
    width: int,
    account: Account,
) -> tuple[NDArray[np.float64], list[Record]]:
    """Give the rows of the usable items, and those items."""
    rows, usable = array.array("d"), []
    for number, item in enumerate(items, 1):
        try:
            if not math.isfinite(sum(values := row(item))):
                raise ValueError("it has a number that is not finite")
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            name = f"with id {item['id']!r}" if isinstance(item, dict) and "id" in item else f"number {number}"
            cause = f"it has no {error}" if isinstance(error, KeyError) else f"{error}, in {as_text(item):.200}"
            account.error(path, None, "the {} {} is unusable: {}", kind, name, cause)
        else:
            rows.fromlist(values)
            usable.append(item)
    return np.frombuffer(rows).reshape(-1, width), usable
