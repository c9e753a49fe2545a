"""The rows of YOLO's label files. They are parsed a line at a time, and checked all at once."""

import array
import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdet.data.label_files import Labels
from fastdet.data.layout import read_lines
from fastdet.data.problems import Problem

Fault = tuple[int, int, str]  # the file's place, the line or else 0, and what is wrong


class _Rows(NamedTuple):
    values: NDArray[np.float64]  # of all, end to end
    owners: NDArray[np.int64]  # [M], into the files
    lines: NDArray[np.int64]  # [M]
    lengths: NDArray[np.int64]  # [M], with the class


def read_rows(files: list[str], classes: int, has_keypoints: bool, problems: list[Problem]) -> Labels:
    """An image whose file is "" has no objects."""
    faults: list[Fault] = []
    values, owners, lines, lengths = _parsed(files, has_keypoints, faults)
    is_usable, starts = np.ones(len(lengths), bool), lengths.cumsum() - lengths

    def demand(is_met: NDArray[np.bool_], message: str) -> None:
        failed = is_usable & ~is_met
        faults.extend(
            (owner, line, message) for owner, line in zip(owners[failed], lines[failed].tolist(), strict=True)
        )
        is_usable[failed] = False

    labels, values[starts] = values[starts], 0
    demand(
        (labels >= 0) & (labels < classes) & (labels == labels.round()),
        f"the class must be a whole number from 0 to {classes - 1}",
    )
    demand(
        (lengths >= 5) & (lengths % 2 == 1),
        "a row must be a class with x, y, width and height, or with a polygon's points",
    )
    demand(
        np.logical_and.reduceat((values >= -1) & (values <= 2), starts),
        "coordinates must be shares of the image's size, from 0 to 1",
    )
    lines_of = functools.lru_cache(1)(read_lines)
    for owner, line, message in sorted(faults):
        text = f": {lines_of(files[owner])[line - 1].strip():.80}" if line else ""
        problems.append(Problem(Path(files[owner]), line or None, message + text))

    is_coordinate = is_usable.repeat(lengths)
    is_coordinate[starts] = False
    boxes, masks = _shapes(values[is_coordinate].reshape(-1, 2), lengths[is_usable] // 2)
    return Labels(owners[is_usable], np.column_stack([labels[is_usable], boxes, lines[is_usable]]), masks)


def _parsed(files: list[str], has_keypoints: bool, faults: list[Fault]) -> _Rows:
    values, places = array.array("d"), array.array("q")
    for owner, file in enumerate(files):
        try:
            lines, start = read_lines(file) if file else [], len(values)
        except (OSError, ValueError) as error:
            faults.append((owner, 0, str(error).removeprefix(f"{file} ")))
            continue
        for number, line in enumerate(lines, 1):
            try:
                row = _numbers(line, may_be_title=len(values) == start)
            except ValueError as error:
                faults.append((owner, number, str(error)))
                continue
            if has_keypoints or len(row) == 6:  # a sixth number is a score
                del row[5:]
            if row:
                values.fromlist(row)
                places.fromlist([owner, number, len(row)])
    return _Rows(np.frombuffer(values), *np.frombuffer(places, np.int64).reshape(-1, 3).T)


def _numbers(line: str, *, may_be_title: bool) -> list[float]:
    try:
        return list(map(float, line.split()))
    except ValueError:
        line = line.partition("#")[0].replace('"', "")
    words = [word.strip(",") for word in re.split(r"[\s;|]+", line) if word.strip(",")]
    # Between other separators, a comma is a decimal one.
    words = [word.replace(",", ".") for word in words] if len(words) >= 5 else re.findall(r"[^\s,;|]+", line)
    is_number = [bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", word)) for word in words]
    if all(is_number):
        return list(map(float, words))
    if may_be_title and not any(is_number):
        return []
    raise ValueError(f"{words[is_number.index(False)]!r} is not a number")


def _shapes(points: NDArray[np.float64], counts: NDArray[np.int64]) -> tuple[NDArray[np.float64], list[Any]]:
    """Two points are a box's centre and sides; more are a polygon, whose box is its hull."""
    starts, is_polygon = counts.cumsum() - counts, counts > 2
    centres, sides = points[starts], points[starts + 1]
    boxes, masks = np.hstack([centres - sides / 2, sides]), list[Any]([None]) * len(counts)
    if is_polygon.any():
        low, high = np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)
        boxes[is_polygon] = np.hstack([low, high - low])[is_polygon]
        for index in np.flatnonzero(is_polygon).tolist():
            masks[index] = points[starts[index] : starts[index] + counts[index]]
    return boxes, masks
