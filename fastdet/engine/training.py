"""The `train` command."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastdet.data.batches import Sources
from fastdet.data.dataset import Dataset
from fastdet.data.loading import reporting_lost_workers
from fastdet.data.pixel_range import choose_pixel_range
from fastdet.engine import ranks, sizing
from fastdet.engine.default_size import size_defaults
from fastdet.engine.epochs import Loop
from fastdet.engine.learner import Learner, fastest_precision
from fastdet.engine.novelty import novelty_of, sample_of
from fastdet.engine.opening import Start, advice_on_random_weights, opening_lines
from fastdet.engine.recipe import Recipe, choose_recipe
from fastdet.engine.run_data import check_masks, labels_digest, read_run_data
from fastdet.engine.run_folder import History, RunFolder, State, best_of
from fastdet.engine.runners import choose_device, tuning_convolutions
from fastdet.engine.validation import validate
from fastdet.engine.weights import adjusted, load, save
from fastdet.models import Detector, official
from fastdet.models.catalogue import adapt, build, entry_of

AUTOMATIC_CACHE_BYTES = 2**30
_BUILD_OPTIONS = "backbone", "activation", "normalised"
_INPUTS = "data", "format", "model", *_BUILD_OPTIONS, "weights"  # the stored options that are not the recipe's


class TrainedRun(NamedTuple):
    best: Path  # the weights with the best AP
    last: Path
    best_ap: float | None
    history: History  # a row of metrics.csv for each epoch


class _Execution(NamedTuple):
    """The options that a run does not store, and that may change when it is resumed."""

    workers: int | None
    cache: bool | None
    compile: bool


def train(
    data: str | Path | None = None,
    *,
    out: str | Path,
    format: str | None = None,
    model: str | None = None,
    backbone: str | None = None,
    activation: str | None = None,
    normalised: bool | None = None,
    weights: str | Path | None = None,
    resume: bool = False,
    device: str | None = None,
    devices: int | Sequence[int] | str = 1,
    workers: int | None = None,
    cache: bool | None = None,
    compile: bool = False,
    **options: Any,
) -> TrainedRun:
    """Train a detector on your own data.

    Other options are `Recipe`'s. Their defaults follow from the model and the size of the data and the run.

    Args:
        data: A folder or file of labels, in any format that fastdet reads.
        format: coco, yolo, voc, labelme or cvat, where DATA has several; or yolo-box, yolo-polygon or yolo-pose.
        out: The folder for the run, new or empty; the command makes a new one in runs/.
        model: By default that of the weights, or yolox-s.
        backbone: From retinanet to htc: resnet18, resnet34, resnet50 or resnet101; by default resnet50.
        weights: A .safetensors or .pth file to fine-tune, or coco for the official release.
        resume: Go on with the run in that folder, with its own settings.
        devices: How many GPUs to use, or which, as in 2,3; on the CPU, how many processes.
        workers: Processes that make batches for each device; by default one for each spare core, or none on the CPU.
        cache: true keeps the decoded images in memory; by default if they take under 1 GiB.
        compile: Run a one-stage model's step through torch.compile, with CUDA graphs on a GPU.
    """
    folder, places = RunFolder(Path(out).expanduser()), ranks.choose_devices(choose_device(device), devices)
    if (workers or 0) < 0:
        raise ValueError(f"workers is {workers} but must be 0 or more")
    paths = {"data": data, "weights": weights}
    given = {
        name: path if path == "coco" and name == "weights" else os.path.abspath(Path(path).expanduser())
        for name, path in paths.items()
        if path
    }
    options |= {"activation": activation, "normalised": normalised}
    given |= {
        name: value
        for name, value in ({"format": format, "model": model, "backbone": backbone} | options).items()
        if value is not None
    }
    work = functools.partial(_work, given, resume, folder, _Execution(workers, cache, compile))
    if len(places) > 1 and not ranks.is_launched():
        ranks.launch(work, places)
        state = folder.read_state()
        history, start_ap = (state.history, state.start_ap) if state else ([], None)
    else:
        with ranks.joined(places) as rank:
            history, start_ap = work(rank)
    best = best_of(history, start_ap)
    return TrainedRun(folder.best, folder.last, best[0] if best else None, history)


def _resumed(folder: RunFolder, given: dict[str, Any]) -> dict[str, Any]:
    """The data may have moved, and a smaller GPU may need more parts. Until an epoch is saved, anything may change."""
    stored = folder.read_config()
    for name, value in json.loads(json.dumps(given)).items():
        if name not in ("data", "format", "accumulate") and folder.state.exists() and stored.get(name) != value:
            raise ValueError(
                f"the run in {folder.path} has {name} {stored.get(name)}, not {value}; "
                f"to change it, start a new run from {folder.last}"
            )
    return stored | given


def _work(
    given: dict[str, Any], resume: bool, folder: RunFolder, execution: _Execution, rank: ranks.Rank
) -> tuple[History, float | None]:
    """Also give the starting weights' AP."""
    with folder.claimed(rank):
        if resume and folder.has_run():
            given = _resumed(folder, given)
        else:
            folder.check_empty()
        if "data" not in given:
            raise ValueError(
                f"{folder.path} has no run to resume; give the data" if resume else "give the data to train on"
            )
        loop, history = _prepare(given, folder, execution, rank)  # in a call of its own, to free the labels' text
        advice = advice_on_random_weights(given, loop.learner.detector.description.model, loop.sources.count)
        _warn(rank, advice)
        with contextlib.closing(loop.learner), tuning_convolutions(), reporting_lost_workers():
            loop.run(history)
    if (best := best_of(history, loop.start_ap)) and best[1] == 0:
        _warn(rank, f"no epoch reached the starting weights' AP of {best[0]:.3f}, so {folder.best} holds those")
    _warn(rank, advice)
    return history, loop.start_ap


def _warn(rank: ranks.Rank, message: str | None) -> None:
    if message and rank.number == 0:
        logging.getLogger("fastdet").warning("%s", message)


def _prepare(given: dict[str, Any], folder: RunFolder, execution: _Execution, rank: ranks.Rank) -> tuple[Loop, History]:
    state = folder.read_state()
    start = _starting_weights(given) if given.get("weights") and not state else None
    earlier = start.description.split if start else None
    training, validation, split = read_run_data(given, state, folder.path, earlier, quiet=rank.number != 0)
    model = given.get("model", start.description.model if start else "yolox-s")
    if execution.compile and entry_of(model).is_two_stage:
        raise ValueError(
            f"{model} has two stages, whose seeded sampling of RoIs torch cannot compile; train it without --compile"
        )
    if has_masks := entry_of(model).has_masks:
        check_masks(model, training, validation, given["data"])
    digest = labels_digest(training, validation, has_masks)

    sized, size_reason = ({}, "as given") if "size" in given else size_defaults(training, entry_of(model), start)
    defaults = {**entry_of(model).recipe, **sized, "precision": fastest_precision(rank.device)}
    options = {name: value for name, value in given.items() if name not in _INPUTS}
    counts = len(training.image_ids), len(validation.image_ids)
    choose = functools.partial(
        choose_recipe, images=counts[0], val_images=counts[1], is_fine_tuning=start is not None, ranks=rank.total
    )
    recipe = choose(options, defaults)

    detector = _detector(model, given, start, state, training, recipe)
    known = Start(adapt(start, detector)) if start else Start()
    if not state:
        _set_pixel_range(detector, training, rank)
        detector.description = dataclasses.replace(detector.description, split=split)
    # A model that extends the weights' own has parts that know nothing yet.
    if start and start.description.model == model and any(known.is_known):
        novelty = novelty_of(training, known.is_known, validate(detector, sample_of(training), rank)[1])
        known = known._replace(novelty=novelty, ap=validate(detector, validation, rank)[0]["AP"])
        recipe = choose(options, defaults, novelty=novelty.amount)
    start_ap = state.start_ap if state else known.ap
    learner = Learner(detector, recipe, rank.device, compile=execution.compile)
    if (cache := execution.cache) is None:
        cache = counts[0] * recipe.sides[0] * recipe.sides[1] * 3 <= AUTOMATIC_CACHE_BYTES
    if (has_stuff := learner.detector.description.options.get("semantic") == "stuff") and not training.stuff_maps:
        raise FileNotFoundError(f"the run in {folder.path} began with stuff maps, and {given['data']} has none")
    pixel_range = detector.description.preprocessing.pixel_range
    sources = Sources(training, recipe.sides, cache=cache, masks=has_masks, stuff=has_stuff, pixel_range=pixel_range)
    # A resumed run has both of these.
    if not given.keys() & {"batch", "accumulate"} and (free := sizing.free_memory(rank.device)) is not None:
        accumulate = sizing.fitting_accumulate(learner, sources, rank, free)
        recipe = learner.recipe = dataclasses.replace(recipe, accumulate=accumulate)
    workers = sizing.default_workers(recipe, rank) if execution.workers is None else execution.workers
    if state:
        learner.restore(state.tensors)
    rank.gather(None)  # every rank has seen the folder as it was
    if rank.number == 0:
        chosen = {"model": model} | {name: detector.description.options.get(name) for name in _BUILD_OPTIONS}
        folder.begin(
            {
                "data": given["data"],
                "format": given.get("format"),
                **chosen,
                "weights": given.get("weights"),
                **dataclasses.asdict(recipe),
            }
        )
        if state:  # a kill may have come between the state and these
            folder.write_results(learner.average, state.history, start_ap=start_ap, with_curves=True)
        elif start_ap is not None:
            save(learner.average, folder.best)
        lines = opening_lines(given, detector.description, recipe, size_reason, known, rank)
        lines += [f"Resuming after epoch {len(state.history)}"] if state else []
        print(*lines, sep="\n", file=sys.stderr, flush=True)
    return Loop(learner, sources, validation, folder, rank, workers, digest, start_ap), state.history if state else []


def _starting_weights(given: dict[str, Any]) -> Detector:
    weights, model = given["weights"], given.get("model")
    extended = entry_of(model).extends if model else ()
    start = load(
        weights,
        model=next((own for own in extended if own in official.FILES), model) if weights == "coco" else None,
        activation=given.get("activation"),
        normalised=given.get("normalised"),
    )
    if start.description.model not in extended:
        adjusted(start.description, model, None)  # which refuses another model
    return start


def _detector(
    model: str, given: dict[str, Any], start: Detector | None, state: State | None, training: Dataset, recipe: Recipe
) -> Detector:
    backbone = given.get("backbone")
    if start and backbone not in (None, own := start.description.options.get("backbone", backbone)):
        raise ValueError(f"backbone is {backbone}, but that of the weights is {own}")
    options = state.description.options if state else start.description.options if start else {}
    if not start and not state and "pretrained" in entry_of(model).options:
        options = {"pretrained": True}
    options = options | {name: given[name] for name in _BUILD_OPTIONS if name in given}
    if not state and "semantic" in entry_of(model).options and options.get("semantic") != "none":
        options["semantic"] = "stuff" if training.stuff_maps else "masks"
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(recipe.seed)
        detector = build(model, class_names=training.class_names, **options)
    preprocessing = (start or detector).description.preprocessing
    preprocessing = dataclasses.replace(preprocessing, size=recipe.sides, fill=preprocessing.grey, turns=False)
    detector.description = (
        state.description if state else dataclasses.replace(detector.description, preprocessing=preprocessing)
    )
    return detector


def _set_pixel_range(detector: Detector, training: Dataset, rank: ranks.Rank) -> None:
    """Every rank draws the same sample, and so chooses alike."""
    pixel_range, note = choose_pixel_range(training, detector.description.preprocessing.pixel_range)
    _warn(rank, note)
    preprocessing = dataclasses.replace(detector.description.preprocessing, pixel_range=pixel_range)
    detector.description = dataclasses.replace(detector.description, preprocessing=preprocessing)
