"""An evaluation, for the terminal."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from fastdet.engine.scoring import Evaluation


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def print_evaluation(evaluation: Evaluation) -> None:
    console = Console(markup=False, emoji=False, highlight=False)  # class names stay text
    classes = Table(
        "class", *(Column(name, justify="right") for name in ("objects", "detections", "AP", "AP50")), box=box.SIMPLE
    )
    for own in evaluation.classes:
        if own.objects:
            name = "".join(letter if letter.isprintable() else "?" for letter in own.name)
            classes.add_row(name, str(own.objects), str(own.detections), _figure(own.ap), _figure(own.ap50))
    console.print(classes)
    for kind in "AP", "AR":
        console.print(
            "  ".join(f"{name} {_figure(value)}" for name, value in evaluation.metrics.items() if name.startswith(kind))
        )
    if best := evaluation.best_threshold:
        console.print(
            f"Best score threshold {best.score:.3f}: F1 {best.f1:.3f}, "
            f"precision {best.precision:.3f}, recall {best.recall:.3f}"
        )
