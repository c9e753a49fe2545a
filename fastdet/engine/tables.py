"""The commands' results, for the terminal."""

import itertools
import math
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from fastdet.data.account import examples
from fastdet.engine.assigning import AssignedObject
from fastdet.engine.checking import INPUT_SIDES, DataReport, SizeSummary
from fastdet.engine.scoring import Evaluation

MOST_LISTED = 30


def _text(value: object) -> str:
    """Users' names stay text: no control character reaches the terminal."""
    text = "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def _print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(
        Column(headings[0], overflow="fold"), *(Column(name, justify="right") for name in headings[1:]), box=box.SIMPLE
    )
    for row in rows:
        table.add_row(*map(_text, row))
    Console(markup=False, emoji=False, highlight=False).print(table)


def print_evaluation(evaluation: Evaluation) -> None:
    has_masks = "mask_AP" in evaluation.metrics
    _print_table(
        ["class", "objects", "detections", "AP", "AP50", *["mask AP"] * has_masks],
        ([*own[:5], *[own.mask_ap] * has_masks] for own in evaluation.classes if own.objects),
    )
    for kind in "AP", "AR", *("mask_AP", "mask_AR") * has_masks:
        print(
            *(f"{name} {_text(value)}" for name, value in evaluation.metrics.items() if name.startswith(kind)), sep="  "
        )
    if best := evaluation.best_threshold:
        print("Best score threshold {:.3f}: F1 {:.3f}, precision {:.3f}, recall {:.3f}".format(*best))


def print_report(report: DataReport) -> None:
    print(f"Format: {report.title}")
    _print_table(["split", "images", "boxes"], ((name, *counts.values()) for name, counts in report.splits.items()))
    _print_table(["class", "boxes"], report.classes.items())
    if report.object_sizes:
        _print_object_sizes(report.object_sizes)
    for entry in report.left_out:
        print(f"left out: {_text(entry)}: {_text(examples(entry.files))}")
    for line in report.problem_lines:
        print(_text(line))
    print(f"{report.images} images, {report.boxes} boxes, {len(report.problems)} problems")


def _print_object_sizes(summaries: dict[str, SizeSummary]) -> None:
    print("The objects' sizes in pixels, and the share under 8 px at each --size:")
    rows = []
    for name, summary in summaries.items():
        sizes = [f"{size:.0f}" for size in summary.percentiles.values()]
        rows.append([name, *sizes, *(f"{share:.0%}" for share in summary.under_8_px.values())])
    _print_table(["split", "10th pct.", "median", "90th pct.", *(f"at {side}" for side in INPUT_SIDES)], rows)


def print_assignment(objects: list[AssignedObject]) -> None:
    rows = []
    for low, high in itertools.pairwise([0, 8, 16, 32, 96, math.inf]):
        if own := [item for item in objects if low <= item.size < high]:
            means = (
                f"{sum(getattr(item, name) for item in own) / len(own):.1f}"
                for name in ("candidates", "k", "positives")
            )
            rows.append(
                [
                    f"{low} to {high} px" if high < math.inf else f"{low} px and more",
                    len(own),
                    *means,
                    sum(not item.positives for item in own),
                ]
            )
    _print_table(["size", "objects", "candidates", "k", "positives", "got none"], rows)
    if unserved := sorted((item for item in objects if not item.positives), key=lambda item: item.size):
        listed = ((item.image, item.name, f"{item.size:g} px") for item in unserved[:MOST_LISTED])
        _print_table(["got none, in", "class", "size"], listed)
    if len(unserved) > MOST_LISTED:
        print(f"objects.json has the other {len(unserved) - MOST_LISTED}.")
