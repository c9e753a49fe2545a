"""Tables and a chart of the benchmarks' results.

`python -m benchmarks.report` rewrites those of the docs from results.csv, which `pytest --save-results` updates.
It first merges into that any other files of results that it is given, such as those of scripts/check-gpu.
"""

import argparse
import collections
import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

RESULTS, DOCS = Path(__file__).with_name("results.csv"), Path(__file__).parents[1] / "docs"
OURS, PATCHED, FLOOR = "fastdet", "fastdet, patched in", "moving its bytes"  # what a ratio is over
REHEARSAL = "rehearsal"  # ends the name of a table that was timed at other sizes than it says


class Timing(NamedTuple):
    table: str
    row: str
    contender: str
    seconds: float
    target: float = 0  # the least ratio over fastdet; if negative, minus the greatest
    patched_target: float = 0
    limit: float = 0  # the most seconds
    mebibytes: float = 0


def read(path: Path = RESULTS) -> list[Timing]:
    with path.open(newline="", encoding="utf-8") as file:
        return [Timing(*row[:3], *map(float, row[3:])) for row in list(csv.reader(file))[1:]]


def save(timings: Sequence[Timing], path: Path = RESULTS) -> None:
    """Replace the rows that were timed again, so that a ratio is always of one run."""
    if path == RESULTS and any(timing.table.endswith(REHEARSAL) for timing in timings):
        raise ValueError(f"these times are a rehearsal's, and do not belong in {RESULTS}")
    rows = collections.defaultdict(list)
    for timing in read(path) if path.exists() else []:
        rows[timing[:2]].append(timing)
    for key in dict.fromkeys(timing[:2] for timing in timings):
        rows[key] = [timing for timing in timings if timing[:2] == key]
    with path.open("w", newline="", encoding="utf-8") as file:
        (writer := csv.writer(file, lineterminator="\n")).writerow(Timing._fields)
        writer.writerows([*own[:3], *(f"{value:.4g}" for value in own[3:])] for row in rows.values() for own in row)


def duration(seconds):
    value, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms") if seconds < 10 else (seconds, "s")
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def ratio_text(ratio, target=0):
    text = f"{ratio:,.{0 if ratio >= 10 else 1 if ratio >= 2.1 else 2 if ratio >= 0.05 else 3}f}x"
    return f"**{text}**" if ratio < target or ratio > -target > 0 else text


def cell(own, row):
    measured = duration(own.seconds) + (f", {own.mebibytes:,.0f} MiB" if own.mebibytes else "")
    base = OURS if OURS in row else FLOOR
    if own.contender.startswith((OURS, FLOOR)) or base not in row:
        return f"**{measured}**" if own.seconds > own.limit > 0 else measured
    pairs = (base, own.target), (PATCHED, own.patched_target)
    ratios = (ratio_text(own.seconds / row[ours].seconds, target) for ours, target in pairs if ours in row)
    return f"{measured} ({'; '.join(ratios)})"


def tables(timings):
    """Give each in Markdown, by its name. What misses its target is bold."""
    grouped, texts = collections.defaultdict(lambda: collections.defaultdict(dict)), {}
    for timing in timings:
        grouped[timing.table][timing.row][timing.contender] = timing
    for table, rows in grouped.items():
        columns = list(dict.fromkeys(contender for row in rows.values() for contender in row))
        lines = [[name, *(cell(row[key], row) if key in row else "" for key in columns)] for name, row in rows.items()]
        head, *body = (f"| {' | '.join(line)} |\n" for line in [[table, *columns], *lines])
        texts[table] = "".join([head, f"|---|{'---:|' * len(columns)}\n", *body])
    return texts


def against_targets(timings: Sequence[Timing]) -> list[tuple[str, bool]]:
    """Give a line for each time that has a limit or a least ratio, and whether it meets that."""
    ours, figures = {own[:2]: own.seconds for own in timings if own.contender == OURS}, []
    for own in timings:
        if own.contender.startswith(OURS) and own.limit:
            text = f"{own.contender} {duration(own.seconds)}; target {duration(own.limit)}"
            is_met = own.seconds <= own.limit
        elif not own.contender.startswith(OURS) and own.target > 0 and own[:2] in ours:
            ratio = own.seconds / ours[own[:2]]
            text = f"{OURS} {duration(ours[own[:2]])}, {ratio:.2f}x {own.contender}; target {own.target:g}x"
            is_met = ratio >= own.target
        else:
            continue
        figures.append((f"{'met   ' if is_met else 'MISSED'} {own.table}; {own.row}: {text}", is_met))
    return figures


def with_tables(page, timings):
    """A table that the page lacks, such as a new GPU's, goes at its end."""
    texts = tables(timings)
    page = re.sub(r"^\| (.+?) \|.*\n(?:\|.*\n)*", lambda old: texts.get(old[1], old[0]), page, flags=re.MULTILINE)
    return "\n".join([page, *(text for text in texts.values() if text not in page)])


if __name__ == "__main__":
    from benchmarks.figures import draw_assignment, draw_speed

    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("others", nargs="*", type=Path, metavar="CSV")
    for other in parser.parse_args().others:
        save(read(other))
    (page := DOCS / "performance.md").write_text(with_tables(page.read_text("utf-8"), read()), "utf-8")
    draw_speed(read(), DOCS / "speed.svg")
    draw_assignment(DOCS / "simota.svg")
