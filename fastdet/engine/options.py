"""A command's options, from its function's signature and docstring, and from a config file."""

import argparse
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import docstring_parser
import yaml
from jsonargparse import ArgumentParser, DefaultHelpFormatter

from fastdet.engine.predictor import Predictor

# The API also takes objects. Here an option is plain data, so that a config can name nothing to import.
_PLAIN_TYPES: dict[str, dict[str, Any]] = {
    **{name: {"type": str} for name in ("data", "weights", "results", "out", "split", "device")},
    **{name: {"type": str, "nargs": "+"} for name in ("save", "names", "classes")},
    "ssd": {"type": bool},
    "source": {"type": str, "nargs": "+"},
}


class PlainHelp(DefaultHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        return str(action.help)  # without Python's types, and the nulls that stand for "not given"


def read_config(arguments: Sequence[str]) -> dict[str, Any]:
    """Give the options in the file that --config names, if any."""
    finder = argparse.ArgumentParser(prog="fastdet", add_help=False)
    finder.add_argument("--config", type=Path)
    if (path := finder.parse_known_args(arguments)[0].config) is None:
        return {}
    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold options as `name: value`")
    options = {str(name).lower().replace("-", "_"): value for name, value in content.items() if value is not None}
    return {name: _as_typed(value, _PLAIN_TYPES.get(name, {})) for name, value in options.items()}


def _as_typed(value: Any, settings: Mapping[str, Any]) -> Any:
    """One value may stand for a list of one, and a number for its text."""
    if "nargs" in settings:
        return [_as_typed(item, {"type": str}) for item in (value if isinstance(value, list) else [value])]
    return str(value) if settings.get("type") is str and isinstance(value, int | float) else value


def parser_for(
    function: Callable[..., Any], shared: Callable[..., Any], config: Mapping[str, Any], *, with_json: bool
) -> ArgumentParser:
    """An option for each of the function's parameters, and for each of `shared`'s if it passes on **options."""
    # Predictor explains the options that all commands have.
    docs = [docstring_parser.parse(inspect.getdoc(source) or "") for source in (Predictor.__init__, shared, function)]
    helps = {parameter.arg_name: parameter.description or "" for doc in docs for parameter in doc.params}
    parameters = dict(inspect.signature(function).parameters)
    hints = typing.get_type_hints(shared) | typing.get_type_hints(function)
    if parameters.pop("options", None):
        passed_on = inspect.signature(shared).parameters
        parameters |= {name: passed_on[name] for name in passed_on if name not in {"self", *parameters}}
    if unknown := config.keys() - {*parameters, *["json"] * with_json}:
        raise ValueError(f"the config has {', '.join(sorted(unknown))}, but the options are {', '.join(parameters)}")

    parser = ArgumentParser(description=docs[-1].short_description)
    parser.add_argument("--config", metavar="FILE", help="A YAML file of these options. The command line overrides it.")
    for name, parameter in parameters.items():
        settings = _PLAIN_TYPES.get(name, {"action": "store_true"} if hints[name] is bool else {"type": hints[name]})
        has_default = parameter.default is not parameter.empty
        is_needed = not has_default and name not in config
        shown = " ".join(parameter.default) if isinstance(parameter.default, tuple) else parameter.default
        text = helps[name] + (f" By default {shown}." if has_default and shown not in (None, False) else "")
        if name not in ("source", "data"):
            settings = settings | {"required": is_needed and name == "weights", "default": None}
            name = f"--{name.replace('_', '-')}"
        elif not is_needed:
            settings = settings | {"nargs": "*" if "nargs" in settings else "?"}
        parser.add_argument(name, **settings, help=text)
    if with_json:
        parser.add_argument(
            "--json", action="store_true", default=None, help="Print one JSON object in place of tables."
        )
    return parser
