"""Charts of an evaluation, and of a training run."""

import itertools
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text

from fastdet.engine.files import replacing
from fastdet.engine.lettering import KEY_FILE, font_for, legible_names
from fastdet.engine.scoring import Evaluation

MOST_NAMED_CURVES, MOST_CONFUSED_CLASSES = 10, 40
NAME_WIDTH = 30  # in Latin letters
_names_stay_text = rc_context({"text.parse_math": False, "text.usetex": False})


def _class_names(evaluation: Evaluation, path: Path) -> list[str]:
    return [_shortened(name) for name in legible_names([own.name for own in evaluation.classes], path.parent)]


def _shortened(name: str) -> str:
    widths = itertools.accumulate(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in name)
    return name[: sum(width <= NAME_WIDTH for width in widths)]


def _save(axes: Axes, names: Iterable[Text], path: Path) -> None:
    """Give each name a font that has its letters."""
    for name in names:
        if not name.get_text().isascii():
            name.set_fontproperties(FontProperties(fname=font_for(name.get_text()), size=name.get_fontsize()))
    if path.with_name(KEY_FILE).exists():
        axes.set_xlabel(f"{axes.get_xlabel()}\n(# is a class in {KEY_FILE})")
    with replacing(path) as draft:
        axes.figure.savefig(draft, dpi=130)  # type: ignore[union-attr]


@_names_stay_text
def plot_precision_recall(evaluation: Evaluation, path: Path) -> None:
    axes, recall = Figure((7.5, 5), layout="constrained").subplots(), np.linspace(0, 1, 101)
    named = zip(_class_names(evaluation, path), evaluation.classes, strict=True)
    present = sorted((own._replace(name=name) for name, own in named if own.objects), key=lambda own: -own.objects)
    for own in present[MOST_NAMED_CURVES:]:
        axes.plot(recall, own.precision, color="0.85", linewidth=0.6)
    lines = {
        axes.plot(recall, own.precision, linewidth=1.2)[0]: f"{own.name} {own.ap50:.3f}"
        for own in present[:MOST_NAMED_CURVES]
    }
    texts = []
    if present:
        (mean,) = axes.plot(recall, np.mean([own.precision for own in present], 0), color="black", linewidth=2.5)
        lines = {mean: f"all classes {evaluation.metrics['AP50']:.3f}"} | lines
        # Named afterwards: before version 3.10, matplotlib leaves out a label that starts with _.
        blanks = [" "] * len(lines)
        legend = axes.legend(list(lines), blanks, title="AP50", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        for text, label in zip(texts := legend.get_texts(), lines.values(), strict=True):
            text.set_text(label)
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.01), title="Precision and recall at IoU 0.5")
    _save(axes, texts, path)


@_names_stay_text
def plot_confusion(evaluation: Evaluation, path: Path) -> None:
    """Of many classes, the busiest have rows of their own and the others share one."""
    matrix = evaluation.confusion()
    activity = (matrix.sum(0) + matrix.sum(1))[:-1]
    busiest = sorted(label for label in np.argsort(-activity, kind="stable")[:MOST_CONFUSED_CLASSES] if activity[label])
    class_names = _class_names(evaluation, path)
    names = [class_names[label] for label in busiest]
    names += ["other classes", "background"] if np.count_nonzero(activity) > len(busiest) else ["background"]
    row_of = np.full(len(matrix), len(busiest))
    row_of[busiest], row_of[-1] = range(len(busiest)), len(names) - 1
    shown = np.zeros((len(names),) * 2, np.int64)
    np.add.at(shown, (row_of[:, None], row_of), matrix)

    shares, side = shown / shown.sum(1, keepdims=True).clip(1), 4 + 0.22 * len(names)
    axes = Figure((side, side), layout="constrained").subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*shown.nonzero(), strict=True):
        colour = "white" if shares[row, column] > 0.55 else "black"
        axes.text(column, row, str(shown[row, column]), ha="center", va="center", color=colour, fontsize=8)
    axes.set_xticks(range(len(names)), names, rotation=90)
    axes.set_yticks(range(len(names)), names)
    lowest = f", from a score of {evaluation.best_threshold.score:.2f}" if evaluation.best_threshold else ""
    axes.set(xlabel="Predicted", ylabel="True", title=f"Confusion at IoU 0.5{lowest}")
    _save(axes, [*axes.get_xticklabels(), *axes.get_yticklabels()], path)


def plot_history(history: list[dict[str, float | None]], path: Path) -> None:
    figure, names = (
        Figure((12, 3.6), layout="constrained"),
        list(dict.fromkeys(name for row in history for name in row)),
    )
    panels = {"Losses": ("loss/",), "Validation": ("AP", "mask_AP"), "Learning rate": ("lr",)}
    for axes, (title, prefix) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for name in (name for name in names if name.startswith(prefix)):
            points = np.array([(row["epoch"], row[name]) for row in history if name in row], np.float64)
            axes.plot(*points.T, marker=".", label=name.removeprefix("loss/"))
        axes.set(title=title, xlabel="Epoch", ylim=0)
        if len(axes.lines) > 1:
            axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
