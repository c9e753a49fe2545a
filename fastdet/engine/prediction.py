"""The `predict` command."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fastdet.contract.common import check_choice
from fastdet.data.sources import Sources, frame_count, frame_readers, list_files
from fastdet.engine.outputs import output_folder
from fastdet.engine.predictor import Prediction, Predictor
from fastdet.engine.progress import tracked
from fastdet.engine.weights import Weights
from fastdet.engine.writers import WRITERS, Write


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
    **options: Any,
) -> Iterator[Prediction]:
    """Detect objects in images and videos.

    An unreadable file is named, and the rest go on. Other options are `Predictor`'s.

    Args:
        source: Images, folders, quoted globs or videos.
        out: The folder to save in; the command makes a new one in runs/.
        save: What to save: images (drawn pictures and videos), json, txt (YOLO labels).
        overwrite: Replace what an earlier run saved there, of these kinds.
    """
    files, kinds = list_files(source), list(dict.fromkeys([save] if isinstance(save, str) else save))
    for kind in kinds:
        check_choice("save", kind, WRITERS)
    chosen = [WRITERS[kind] for kind in kinds]
    names, inputs = [name for writer in chosen for name in writer.names], (file.path for file in files)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(output_folder(out if chosen else None, names, overwrite=overwrite, inputs=inputs))
        predictor, writers = Predictor(weights, **options), list[Write]()
        if folder:
            for writer, file in itertools.product(chosen, files):
                folder.check_free(writer.names_for(folder.path, file))
            folder.begin()
            writers = [stack.enter_context(writer.open(folder, predictor.description.class_names)) for writer in chosen]
        for frame, prediction in tracked(
            predictor.detect(frame_readers(files)), sum(map(frame_count, files)), "Predicting"
        ):
            for write in writers:
                write(frame, prediction)
            yield prediction
