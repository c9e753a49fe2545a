"""The rows of YOLO's label files. They are checked all at once, as arrays."""

import array
import functools
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdet.data.account import Account
from fastdet.data.formats.yolo_description import MOST_CLASSES, Description
from fastdet.data.formats.yolo_meaning import SLACK, AmbiguousRowsError, Meaning, meaning_of
from fastdet.data.layout import head_of, read_bytes, read_lines

FILES_AT_ONCE = 1000
LEAST_SHARE, MOST_SHARE = -1, 2  # a box may hang over its image's edge; beyond this, its numbers are something else


class Rows(NamedTuple):
    images: NDArray[np.int64]  # [M]
    files: NDArray[np.int64]  # [M], into those that were read
    lines: NDArray[np.int64]  # [M]
    classes: NDArray[np.int64]  # [M], as the rows number them
    boxes: NDArray[np.float64]  # [M, 4] xywh
    masks: list[Any]  # see Dataset.stored_masks

    def of_files(self, files: NDArray[np.int64]) -> "Rows":
        """Give the rows of those files in turn, as the images of a split."""
        first, end = np.searchsorted(self.files, files), np.searchsorted(self.files, files, "right")
        images = np.repeat(np.arange(len(files)), counts := end - first)
        picked = np.arange(counts.sum()) + (first - (counts.cumsum() - counts))[images]
        masks = list(map(self.masks.__getitem__, picked.tolist()))
        return Rows(images, self.files[picked], self.lines[picked], self.classes[picked], self.boxes[picked], masks)


class _Fault(NamedTuple):
    file: int
    line: int
    template: str
    value: object = ""


def looks_like_rows(file: str) -> bool | None:
    """By its first lines. None if it has none."""
    lines = head_of(file, 4096).decode(errors="replace").lstrip("\ufeff").splitlines()
    for line in [line for line in lines if line.strip()][:4]:
        try:
            row = _numbers(line[: line.rfind(" ", 0, 200)] if len(line) > 200 else line, may_be_title=False)
        except ValueError:
            continue
        if len(row) >= 5 and all(LEAST_SHARE <= value <= MOST_SHARE for value in row[1:5]):
            return True
    return False if any(map(str.strip, lines)) else None


def read_rows(files: list[str], description: Description, stated: str | None, account: Account) -> tuple[Rows, str]:
    """Also say what they are. An image whose file is "" has no objects."""
    faults: list[_Fault] = []
    values, owners, lines, lengths = _parsed(files, faults, account)
    is_usable, starts = np.ones(len(lengths), bool), lengths.cumsum() - lengths + 1
    classes, lengths = values[starts - 1], lengths - 1

    def demand(is_met: NDArray[np.bool_], template: str, value: object = "") -> None:
        failed = is_usable & ~is_met
        places = zip(owners[failed].tolist(), lines[failed].tolist(), strict=True)
        faults.extend(_Fault(owner, line, template, value) for owner, line in places)
        is_usable[failed] = False

    numbers = list(description.names) or range(MOST_CLASSES)
    has_no_gaps = numbers[-1] - numbers[0] == len(numbers) - 1
    allowed = f"a whole number from {numbers[0]} to {numbers[-1]}" if has_no_gaps else f"one of {numbers!s:.80}"
    demand(np.isin(classes, numbers), "the class must be {}", allowed)
    demand(lengths >= 4, "a row must be a class with x, y, width and height, or with a polygon's points")
    try:
        with np.errstate(all="ignore"):  # what is not finite is refused below
            meaning = meaning_of(values, starts[is_usable], lengths[is_usable], description.keypoint_numbers, stated)
    except AmbiguousRowsError as error:
        longest = int(lengths.argmax())
        account.error(files[owners[longest]], int(lines[longest]), "{}", error)
        meaning = Meaning("boxes")

    is_box = np.isin(lengths, meaning.lengths) if meaning.lengths else np.ones(len(lengths), bool)
    kept = np.where(is_box, 4, lengths - meaning.trailing)
    is_polygon = meaning.has_polygons & (kept >= 6) & (kept % 2 == 0)
    demand(is_box | is_polygon, "a row must be like the others, which are {}", meaning.name)
    is_wrong = np.append(0, np.cumsum(~((values >= LEAST_SHARE) & (values <= MOST_SHARE)), dtype=np.int32))
    ends = starts + kept * is_usable
    demand(is_wrong[ends] == is_wrong[starts], "coordinates must be shares of the image's size, from 0 to 1")
    _report(faults, files, account)
    loses_some = is_usable & ((lengths > kept) | (meaning.unused == "angles") & ~is_box)
    for owner, count in zip(*np.unique(owners[loses_some], return_counts=True), strict=True):
        account.leave_out_part(
            meaning.unused or "trailing numbers", "no model here learns them", files[owner], int(count)
        )

    boxes, masks = _shapes(values, starts[is_usable], kept[is_usable])
    owners = owners[is_usable]
    overhangs = np.flatnonzero(((boxes[:, :2] < -SLACK) | (boxes[:, :2] + boxes[:, 2:] > 1 + SLACK)).any(1))
    if len(overhangs) > max(len(boxes) / 4, 2):
        message = "{} of all {} boxes reach far out of their images; a row must give a box's centre, width and height"
        account.warn(
            files[owners[overhangs[0]]], int(lines[is_usable][overhangs[0]]), message, len(overhangs), len(boxes)
        )
    return Rows(owners, owners, lines[is_usable], classes[is_usable].astype(np.int64), boxes, masks), meaning.name


def _report(faults: list[_Fault], files: list[str], account: Account) -> None:
    lines_of = functools.lru_cache(1)(read_lines)
    for owner, line, template, value in sorted(faults, key=lambda fault: fault[:2]):
        text = lines_of(files[owner])[line - 1].strip()
        account.error(files[owner], line, template + ": {:.80}", *[value] * ("{}" in template), text)
        account.leave_out_part("rows", "with an error", files[owner])


class _Numbers(NamedTuple):
    values: NDArray[np.float64]  # of all rows, end to end
    owners: NDArray[np.int64]  # [M], each row's file
    lines: NDArray[np.int64]  # [M]
    lengths: NDArray[np.int64]  # [M]


def _parsed(files: list[str], faults: list[_Fault], account: Account) -> _Numbers:
    parts = []
    for first in range(0, max(len(files), 1), FILES_AT_ONCE):
        owners = range(first, min(first + FILES_AT_ONCE, len(files)))
        parts.append(_parsed_at_once(files, owners) or _parsed_by_line(files, owners, faults, account))
    return _Numbers._make(map(np.concatenate, zip(*parts, strict=True)))


def _parsed_at_once(files: list[str], owners: range) -> _Numbers | None:
    """Several times as fast, for files of nothing but numbers, spaces and line ends. None if any has more."""
    try:
        texts = [read_bytes(files[owner]) if files[owner] else b"" for owner in owners]
        text = b"\n".join([b"", *texts]).replace(b"\r\n", b" \n")
        if text.translate(None, b"0123456789.eE+- \t\n"):
            return None
        values = np.array(list(map(float, text.split())))
    except (OSError, ValueError):
        return None
    letters = np.frombuffer(text, np.uint8)
    line_starts, is_blank = np.flatnonzero(letters == ord("\n")), letters <= ord(" ")
    word_starts = np.flatnonzero(is_blank[:-1] & ~is_blank[1:])
    lengths = np.diff(np.searchsorted(word_starts, line_starts), append=len(word_starts))
    first_lines = np.searchsorted(line_starts, np.cumsum([0, *(len(own) + 1 for own in texts)]))
    rows = np.flatnonzero(lengths)
    places = np.searchsorted(first_lines, rows, "right") - 1
    return _Numbers(values, owners.start + places, rows - first_lines[places] + 1, lengths[rows])


def _parsed_by_line(files: list[str], owners: range, faults: list[_Fault], account: Account) -> _Numbers:
    values, places = array.array("d"), array.array("q")
    for owner in owners:
        try:
            lines, start = read_lines(files[owner]) if files[owner] else [], len(values)
        except (OSError, ValueError) as error:
            account.unreadable(files[owner], error)
            continue
        for number, line in enumerate(lines, 1):
            try:
                row = _numbers(line, may_be_title=len(values) == start)
            except ValueError as error:
                faults.append(_Fault(owner, number, "{} is not a number", error))
                continue
            if row:
                values.fromlist(row)
                places.fromlist([owner, number, len(row)])
    return _Numbers(np.frombuffer(values), *np.frombuffer(places, np.int64).reshape(-1, 3).T)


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
    raise ValueError(f"{words[is_number.index(False)]!r:.40}")


def _shapes(
    values: NDArray[np.float64], starts: NDArray[np.int64], counts: NDArray[np.int64]
) -> tuple[NDArray[np.float64], list[Any]]:
    """Four numbers are a box's centre and sides; more are a polygon, with the box around it."""
    centres, sides = np.split(values[starts[:, None] + np.arange(4)], 2, axis=1)
    boxes, masks = np.hstack([centres - sides / 2, sides]), list[Any]([None]) * len(counts)
    if len(polygons := np.flatnonzero(counts > 4)):
        edges = np.zeros(len(values) + 1, np.int8)
        edges[starts[polygons]], edges[starts[polygons] + counts[polygons]] = 1, -1
        points = values[edges.cumsum(dtype=np.int8)[:-1] > 0].reshape(-1, 2)
        ends = (counts[polygons] // 2).cumsum()
        firsts = ends - counts[polygons] // 2
        low, high = np.minimum.reduceat(points, firsts), np.maximum.reduceat(points, firsts)
        boxes[polygons] = np.hstack([low, high - low])
        for index, first, end in zip(polygons.tolist(), firsts.tolist(), ends.tolist(), strict=True):
            masks[index] = points[first:end]
    return boxes, masks
