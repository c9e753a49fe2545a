"""The `fastdet` command."""

import functools
import inspect
import itertools
import json
import logging
import os
import sys
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

# The extra that brings each module.
_EXTRAS = dict.fromkeys(
    (
        "cv2",
        "docstring_parser",
        "hotcoco",
        "jsonargparse",
        "matplotlib",
        "PIL",
        "rich",
        "safetensors",
        "tensorboard",
        "timm",
        "yaml",
    ),
    "train",
)
_EXTRAS |= dict.fromkeys(("onnx", "onnxruntime", "onnxscript"), "export")

# The API also takes objects. Here an option is plain data, so that a config can name nothing to import.
_PLAIN_TYPES: dict[str, dict[str, Any]] = {
    **{name: {"type": str} for name in ("data", "weights", "results", "out", "split", "device")},
    **{name: {"type": str, "nargs": "+"} for name in ("save", "names", "classes")},
    "ssd": {"type": bool},
    "source": {"type": str, "nargs": "+"},
}


def main(arguments: Sequence[str] | None = None) -> int:
    logging.basicConfig(format="%(name)s: %(message)s")
    try:
        return _run(arguments)
    except ModuleNotFoundError as error:
        if not (extra := _EXTRAS.get(str(error.name).partition(".")[0])):
            raise
        problem = f'{error.name} is missing; in fastdet\'s checkout, run: pip install ".[{extra}]"'
    except (ValueError, OSError, FloatingPointError) as error:
        problem = str(error)
    except KeyboardInterrupt:
        return 130
    print(f"fastdet: error: {problem}", file=sys.stderr)
    return 1


def _run(arguments: Sequence[str] | None) -> int:
    from jsonargparse import ArgumentParser, DefaultHelpFormatter

    from fastdet import engine

    class PlainHelp(DefaultHelpFormatter):
        def _get_help_string(self, action: Any) -> str:
            return str(action.help)  # without Python's types, and the nulls that stand for "not given"

    _accept_plain_yaml()
    parser = ArgumentParser(
        prog="fastdet", description="Train, run, score and export object detectors.", formatter_class=PlainHelp
    )
    subcommands = parser.add_subcommands(dest="command")
    commands: dict[str, tuple[Callable[..., Any], Callable[[dict[str, Any]], int]]] = {
        "train": (engine.train, _train),
        "check": (engine.check, _check),
        "assign": (engine.assign, _assign),
        "predict": (engine.predictions, _predict),
        "eval": (engine.evaluate, _evaluate),
        "export": (engine.export, _export),
    }
    for name, (function, _) in commands.items():
        command = _parser_for(function, engine.Recipe if name == "train" else engine.Predictor.__init__)
        if name in ("eval", "check"):
            command.add_argument("--json", action="store_true", help="Print one JSON object in place of the tables.")
        subcommands.add_subcommand(name, command, help=command.description)
    parsed = parser.parse_args(arguments)
    options = {
        name: value
        for name, value in parsed[parsed.command].as_dict().items()
        if name != "config" and value is not None
    }
    return commands[parsed.command][1](options)


@functools.cache
def _accept_plain_yaml() -> None:
    """In a config, one value may stand for a list of one, and a number for its text."""
    import yaml
    from jsonargparse import get_loader, set_loader

    def as_typed(value: Any, settings: dict[str, Any]) -> Any:
        if value is None or settings.get("type") is not str:
            return value
        if "nargs" in settings:
            return [as_typed(item, {"type": str}) for item in (value if isinstance(value, list) else [value])]
        return str(value) if isinstance(value, int | float) else value

    usual = get_loader("yaml")

    def load(text: str) -> Any:
        content = usual(text)
        if not isinstance(content, dict):
            return content
        return {name: as_typed(value, _PLAIN_TYPES.get(name, {})) for name, value in content.items()}

    set_loader("yaml", load, exceptions=(yaml.YAMLError,))


def _parser_for(function: Callable[..., Any], shared: Callable[..., Any]) -> Any:
    """An option for each of the function's parameters, and for each of `shared`'s if it passes on **options."""
    import docstring_parser
    from jsonargparse import ArgumentParser

    from fastdet.engine import Predictor  # it explains the options that all commands share

    docs = [docstring_parser.parse(inspect.getdoc(source) or "") for source in (Predictor.__init__, shared, function)]
    helps = {parameter.arg_name: parameter.description or "" for doc in docs for parameter in doc.params}
    own, hints = (
        dict(inspect.signature(function).parameters),
        typing.get_type_hints(shared) | typing.get_type_hints(function),
    )
    passed_on = inspect.signature(shared).parameters if own.pop("options", None) else {}

    parser = ArgumentParser(description=docs[-1].short_description)
    parser.add_argument("--config", action="config", help="A YAML file of these options. Those after it override it.")
    for name, parameter in (
        own | {name: value for name, value in passed_on.items() if name not in {"self", *own}}
    ).items():
        settings = _PLAIN_TYPES.get(name, {"action": "store_true"} if hints[name] is bool else {"type": hints[name]})
        flag, has_default = f"--{name.replace('_', '-')}", parameter.default is not parameter.empty
        is_required = name == "weights" and not has_default
        if name in ("source", "data"):
            settings = settings | {"nargs": "?"} if has_default else settings
            parser.add_argument(name, **settings, help=helps[name])
            continue
        shown = " ".join(parameter.default) if isinstance(parameter.default, tuple) else parameter.default
        default = "" if not has_default or shown in (None, False) else f" By default {shown}."
        parser.add_argument(flag, **settings, default=None, required=is_required, help=helps[name] + default)
    return parser


def _new_run(command: str) -> str:
    from fastdet.data.sources import RUNS

    paths = (Path(RUNS, command if number == 1 else f"{command}-{number}") for number in itertools.count(1))
    return str(next(path for path in paths if not path.exists()))


def _train(options: dict[str, Any]) -> int:
    from fastdet.engine import train

    if "out" not in options and (options.get("resume") or "WORLD_SIZE" in os.environ):
        raise ValueError("give the run's folder as --out")  # each rank would make its own
    options.setdefault("out", _new_run("train"))
    run = train(**options)
    if os.environ.get("RANK", "0") == "0":
        print(f"Saved {run.last}, and {run.best}" + ("" if run.best_ap is None else f" with AP {run.best_ap:.3f}"))
    return 0


def _check(options: dict[str, Any]) -> int:
    from fastdet.engine import check
    from fastdet.engine.tables import print_report

    report = check(options["data"])
    if options.get("json"):
        print(json.dumps(report.as_json()))
    else:
        print_report(report)
    return int(any(problem.is_error for problem in report.problems))


def _assign(options: dict[str, Any]) -> int:
    from fastdet.engine import assign
    from fastdet.engine.tables import print_assignment

    options.setdefault("out", _new_run("assign"))
    print_assignment(assign(**options))
    print(f"Saved in {options['out']}")
    return 0


def _predict(options: dict[str, Any]) -> int:
    from fastdet.engine import predictions

    options.setdefault("out", _new_run("predict"))
    found = read = unreadable = 0
    for prediction in predictions(**options):
        found += len(prediction.scores)
        read += not prediction.error
        unreadable += bool(prediction.error)
    print(
        f"{found} detections in {read} images, saved in {options['out']}"
        + (f"; {unreadable} files were unreadable" if unreadable else "")
    )
    return 0 if read else 1


def _evaluate(options: dict[str, Any]) -> int:
    from fastdet.engine import evaluate
    from fastdet.engine.tables import print_evaluation

    as_json = options.pop("json", False)
    options.setdefault("out", _new_run("eval"))
    evaluation = evaluate(**options)
    if as_json:
        print(json.dumps(evaluation.as_json()))
    else:
        print_evaluation(evaluation)
    print(f"Saved in {options['out']}", file=sys.stderr)
    return 0


def _export(options: dict[str, Any]) -> int:
    from fastdet.engine import export

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    print(f"Saved {export(**options)}")
    return 0
