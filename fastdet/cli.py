"""The `fastdet` command."""

import inspect
import itertools
import json
import logging
import sys
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

# The extra that brings each module.
_EXTRAS = dict.fromkeys(
    ("cv2", "docstring_parser", "hotcoco", "jsonargparse", "matplotlib", "rich", "safetensors", "timm", "yaml"), "train"
)
_EXTRAS |= dict.fromkeys(("onnx", "onnxruntime", "onnxscript"), "export")

# The API also takes objects. Here an option is plain data, so that a config can name nothing to import.
_PLAIN_TYPES: dict[str, dict[str, Any]] = {
    **{name: {"type": str} for name in ("data", "weights", "results", "out", "split", "device")},
    **{name: {"type": str, "nargs": "+"} for name in ("save", "names", "classes")},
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
    except (ValueError, OSError) as error:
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

    parser = ArgumentParser(
        prog="fastdet", description="Run, score and export object detectors.", formatter_class=PlainHelp
    )
    subcommands = parser.add_subcommands(dest="command")
    commands: dict[str, tuple[Callable[..., Any], Callable[[dict[str, Any]], int]]] = {
        "predict": (engine.predict, _predict),
        "eval": (engine.evaluate, _evaluate),
        "export": (engine.export, _export),
    }
    for name, (function, _) in commands.items():
        command = _parser_for(function, engine.Predictor.__init__)
        if name == "eval":
            command.add_argument("--json", action="store_true", help="Print one JSON object in place of the tables.")
        subcommands.add_subcommand(name, command, help=command.description)
    parsed = parser.parse_args(arguments)
    options = {
        name: value
        for name, value in parsed[parsed.command].as_dict().items()
        if name != "config" and value is not None
    }
    return commands[parsed.command][1](options)


def _parser_for(function: Callable[..., Any], shared: Callable[..., Any]) -> Any:
    """An option for each of the function's parameters, and for each of `shared`'s if it passes on **options."""
    import docstring_parser
    from jsonargparse import ArgumentParser

    docs = [docstring_parser.parse(inspect.getdoc(source) or "") for source in (shared, function)]
    helps = {parameter.arg_name: parameter.description or "" for doc in docs for parameter in doc.params}
    own, hints = (
        dict(inspect.signature(function).parameters),
        typing.get_type_hints(shared) | typing.get_type_hints(function),
    )
    passed_on = inspect.signature(shared).parameters if own.pop("options", None) else {}

    parser = ArgumentParser(description=docs[1].short_description)
    parser.add_argument("--config", action="config", help="A YAML file of these options. Those after it override it.")
    for name, parameter in (
        own | {name: value for name, value in passed_on.items() if name not in {"self", *own}}
    ).items():
        settings = {"action": "store_true"} if hints[name] is bool else _PLAIN_TYPES.get(name, {"type": hints[name]})
        flag, is_required = f"--{name.replace('_', '-')}", parameter.default is parameter.empty
        if name in ("source", "data"):
            parser.add_argument(name, **settings, help=helps[name])
            continue
        shown = " ".join(parameter.default) if isinstance(parameter.default, tuple) else parameter.default
        default = "" if is_required or shown in (None, False) else f" By default {shown}."
        parser.add_argument(flag, **settings, default=None, required=is_required, help=helps[name] + default)
    return parser


def _new_run(command: str) -> str:
    paths = (Path("runs", command if number == 1 else f"{command}-{number}") for number in itertools.count(1))
    return str(next(path for path in paths if not path.exists()))


def _predict(options: dict[str, Any]) -> int:
    from fastdet.engine import predict

    options.setdefault("out", _new_run("predict"))
    predictions = predict(**options)
    unreadable = sum(prediction.error is not None for prediction in predictions)
    found, read = sum(len(prediction.scores) for prediction in predictions), len(predictions) - unreadable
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
