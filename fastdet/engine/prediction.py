"""The `predict` command."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fastdet.contract.common import check_choice
from fastdet.data.sources import Sources, frame_count, frame_readers, list_files
from fastdet.engine.files import check_writable, mark_if_new
from fastdet.engine.predictor import Prediction, Predictor
from fastdet.engine.progress import tracked
from fastdet.engine.weights import Weights
from fastdet.engine.writers import WRITERS


def predict(source: Sources, weights: Weights, **options: Any) -> list[Prediction]:
    """Give all of `predictions` at once."""
    return list(predictions(source, weights, **options))


def predictions(
    source: Sources,
    weights: Weights,
    *,
    out: str | Path | None = None,
    save: Sequence[str] = ("images", "json"),
    overwrite: bool = False,
    score: float | None = None,
    **options: Any,
) -> Iterator[Prediction]:
    """Detect objects in images and videos.

    An unreadable file is named, and the rest go on. Other options are `Predictor`'s.

    Args:
        source: Images, folders, quoted globs or videos.
        out: The folder to save in; the command makes a new one in runs/.
        save: What to save: images (drawn pictures and videos), json, txt (YOLO labels).
        overwrite: Replace what an earlier run saved there, of these kinds.
        score: The lowest score to keep; by default 0.25, or the weights' own if that is higher.
    """
    files, kinds = list_files(source), list(dict.fromkeys([save] if isinstance(save, str) else save))
    for kind in kinds:
        check_choice("save", kind, WRITERS)
    folder, outputs = Path(out or "").expanduser(), [WRITERS[kind] for kind in kinds if out is not None]
    check_writable(
        (folder / name for _, names in outputs for name in names),
        overwrite=overwrite,
        inputs=(file.path for file in files),
    )
    predictor = Predictor(weights, score=score, **options)
    if score is None:
        predictor.options["score_threshold"] = max(predictor.options["score_threshold"], 0.25)
    if outputs:
        mark_if_new(folder)
    with contextlib.ExitStack() as stack:
        writers = [
            stack.enter_context(writer(folder / names[0], predictor.description.class_names))
            for writer, names in outputs
        ]
        for frame, prediction in tracked(
            predictor.detect(frame_readers(files)), sum(map(frame_count, files)), "Predicting"
        ):
            for write in writers:
                write(frame, prediction)
            yield prediction
