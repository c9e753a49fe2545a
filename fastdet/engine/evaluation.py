"""The `eval` command."""

import functools
import itertools
import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdet.contract.split import BY_POSITION, RecordedSplit
from fastdet.data.coco_results import read_results, results_json
from fastdet.data.dataset import Dataset, Results, frame_of
from fastdet.data.labelled import LabelledData
from fastdet.data.reading import read_data
from fastdet.data.sources import File, Frame
from fastdet.engine.lettering import KEY_FILE
from fastdet.engine.limits import check_max_detections
from fastdet.engine.outputs import OutputFolder, output_folder
from fastdet.engine.predictor import Predictor
from fastdet.engine.progress import tracked
from fastdet.engine.scoring import Evaluation, score
from fastdet.engine.weights import Weights
from fastdet.models.catalogue import entry_of, is_on_a_pyramid
from fastdet.models.detector import Description, class_key

_PLOT_FILES = "precision_recall.png", "confusion.png", KEY_FILE


def evaluate(
    data: str | Path,
    weights: Weights | None = None,
    *,
    results: str | Path | None = None,
    split: str | None = None,
    format: str | None = None,
    max_detections: int = 100,
    out: str | Path | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Evaluation:
    """Score a detector, or a file of its results, by COCO's metrics.

    Other options are `Predictor`'s.

    Args:
        data: A folder or file of labels, in any format that fastdet reads.
        format: coco, yolo, voc, labelme or cvat, where DATA has several; or yolo-box, yolo-polygon or yolo-pose.
        results: A COCO results file to score, in place of running any weights.
        split: Which split of a folder to use; by default val, or else what the weights were not trained on; or all.
        max_detections: The most that count for each image and class; a two-stage model keeps no more in an image.
        out: The folder for the metrics, the plots and the results file; the command makes a new one in runs/.
        overwrite: Replace what an earlier run left in the folder.
        score: The lowest score to keep; by default the weights' own, which is low, as AP needs.
    """
    if (weights is None) == (results is None):
        raise ValueError("give either weights to run, or a results file to score")
    if results is not None and options:
        raise ValueError(f"a results file is scored as it is, so {', '.join(options)} would have no effect")
    check_max_detections(max_detections)
    labelled = read_data(data, format)
    predictor = None if weights is None else Predictor(weights, max_detections=max_detections, **options)
    record = _record(predictor.description, labelled, is_renamed="names" in options) if predictor else None
    dataset = labelled.for_scoring(split, record, has_weights=predictor is not None)
    if not dataset.image_ids or not dataset.class_ids:
        raise ValueError(f"{dataset.source} lists no {'categories' if dataset.image_ids else 'images'}")
    names = ["metrics.json", *_PLOT_FILES, *["results.json"] * (results is None)]
    inputs = [dataset.source, *([Path(results)] if results else [])]
    with output_folder(out, names, overwrite=overwrite, inputs=inputs) as folder:
        found = (
            read_results(str(results), dataset)
            if predictor is None
            else _detect(dataset, predictor, range(len(dataset.image_ids)), max_detections, options)
        )
        evaluation = score(dataset, found, max_detections)
        if folder:
            _save(evaluation, folder, results_json(found, dataset) if results is None else None)
    return evaluation


def _record(description: Description, data: LabelledData, *, is_renamed: bool) -> RecordedSplit:
    """Weights of format version 1 have their data's classes, so with other classes they never saw this data."""
    has_same_classes = any(list(description.class_names) == own.class_names for own in data.splits.values())
    return None if description.split == BY_POSITION and not (has_same_classes or is_renamed) else description.split


def detect_all(dataset: Dataset, weights: Weights, images: range, limit: int, options: dict[str, Any]) -> Results:
    return _detect(dataset, Predictor(weights, max_detections=limit, **options), images, limit, options)


def _detect(dataset: Dataset, predictor: Predictor, images: range, limit: int, options: dict[str, Any]) -> Results:
    paths = dataset.image_paths()
    if options.get("score") is None:
        predictor.options["score_threshold"] = predictor.description.score_threshold
    # The limit is for each class, so an image may need more. With two stages, each costs a pass of a head.
    if not entry_of(predictor.description.model).is_two_stage:
        predictor.options["max_detections"] = min(10 * max(limit, 100), predictor.most_detections)
    label_of, log = _match_classes(predictor.description, dataset), logging.getLogger("fastdet")
    if "score" not in options and (threshold := predictor.options["score_threshold"]) > 0.05:
        log.warning(
            "the weights keep only scores from %g, which lowers AP; it is usually measured from 0.01", threshold
        )

    def read(index: int) -> Frame:
        return Frame(File(Path(paths[index]), ""), dataset.read_image(index, paths[index]))

    clip = is_on_a_pyramid(predictor.description.model)  # as their authors score them; YOLOX does not
    stream = predictor.detect((functools.partial(read, index) for index in images), clip=clip)
    parts, resized = [], []
    for index, (_, found) in zip(images, tracked(stream, len(images), "Evaluating"), strict=True):
        # The labels may be for a larger or smaller copy of the image.
        scale = frame_of(dataset.sizes[index], found.width, found.height) / (found.width, found.height)
        if np.any(scale != 1):
            resized.append(paths[index])
        low, high = np.split(found.boxes.double().numpy(), 2, axis=1)
        labels = label_of[found.labels.numpy()]
        columns = (
            np.full(len(labels), index),
            labels,
            np.hstack([low * scale, (high - low) * scale]).round(3),
            found.scores.double().numpy().round(6),
        )
        sides = np.round(np.multiply(scale, (found.width, found.height))).astype(int).tolist()
        known = itertools.compress(found.masks or (), labels >= 0)
        masks = None if found.masks is None else [mask.resized(*sides).rle() for mask in known]
        parts.append(Results._make([*(column[labels >= 0] for column in columns), masks]))
    if resized:
        log.warning(
            "%d images, such as %s, are not of the size that their labels declare; their boxes are taken to go by that",
            len(resized),
            resized[0],
        )
    return Results.joined(parts)


def _match_classes(description: Description, dataset: Dataset) -> NDArray[np.int64]:
    """Give each of the weights' classes its label in the data, or -1."""
    names, used = description.class_names, np.unique(dataset.objects.label).tolist()
    # Of classes with one name, that with objects counts.
    labels = {class_key(dataset.class_names[label]): label for label in [*range(len(dataset.class_names)), *used]}
    label_of = np.array([labels.get(class_key(name), -1) for name in names])
    is_numbered_otherwise = description.is_unnamed and len(names) == len(dataset.class_names) and label_of.min() < 0
    if list(names) == dataset.class_names or is_numbered_otherwise:
        return np.arange(len(names))
    if label_of.max() < 0:
        raise ValueError(
            f"the weights' classes ({', '.join(names):.200}) are none of those in {dataset.source} "
            f"({', '.join(dataset.class_names):.200}); name them with --names"
        )
    if missed := [dataset.class_names[label] for label in sorted(set(used) - set(label_of.tolist()))]:
        logging.getLogger("fastdet").warning("the weights have no class named %.500s; each scores 0", ", ".join(missed))
    return label_of


def _save(evaluation: Evaluation, folder: OutputFolder, results: str | None) -> None:
    from fastdet.engine import plots  # matplotlib is slow to import

    folder.begin()
    with folder.writing("metrics.json") as draft:
        draft.write_text(json.dumps(evaluation.as_json(), indent=2))
    if results is not None:
        with folder.writing("results.json") as draft:
            draft.write_text(results)
    with folder.leaving_to_others(*_PLOT_FILES):
        plots.plot_precision_recall(evaluation, folder.path / _PLOT_FILES[0])
        plots.plot_confusion(evaluation, folder.path / _PLOT_FILES[1])
