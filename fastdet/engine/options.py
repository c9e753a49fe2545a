"""A command's options, from its function's signature and docstring, and from a config file."""

import argparse
import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import docstring_parser

from fastdet.engine.option_values import converted, read_options
from fastdet.engine.predictor import Predictor
from fastdet.engine.versions import FORMAT_VERSION, VERSION_KEY, checked_version

# The API also takes objects. Here an option is plain data, so that a config can name nothing to import.
_PLAIN_TYPES: dict[str, Any] = {
    **dict.fromkeys(("data", "weights", "results", "out", "split", "device", "format"), str),
    **dict.fromkeys(("source", "save", "names", "classes"), Sequence[str]),
    **dict.fromkeys(("ssd", "fixed_statistics"), bool | None),  # they take a value, since their default may be true
}
_POSITIONAL = ("source", "data")
_INPUTS = (*_POSITIONAL, "weights")  # the commands choose all else that has no default


class Options:
    """One for each of the function's parameters, and for each of `shared`'s if it passes on **options."""

    def __init__(self, function: Callable[..., Any], shared: Callable[..., Any], *, with_json: bool) -> None:
        sources = (Predictor.__init__, shared, function)  # Predictor explains the options that all commands have
        docs = [docstring_parser.parse(inspect.getdoc(source) or "") for source in sources]
        self.summary = docs[-1].short_description
        self._helps = {parameter.arg_name: parameter.description or "" for doc in docs for parameter in doc.params}
        parameters = dict(inspect.signature(function).parameters)
        if parameters.pop("options", None):
            passed_on = inspect.signature(shared).parameters
            parameters |= {name: passed_on[name] for name in passed_on if name not in {"self", *parameters}}
        hints = typing.get_type_hints(shared) | typing.get_type_hints(function) | _PLAIN_TYPES
        self._kinds = {name: hints[name] for name in parameters}
        self._defaults = {name: own.default for name, own in parameters.items() if own.default is not own.empty}
        if with_json:
            self._kinds["json"], self._defaults["json"] = bool, False
            self._helps["json"] = "Print one JSON object in place of tables."

    def add_to(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--config", type=Path, metavar="FILE", help="A YAML file of these options. The command line overrides it."
        )
        for name, kind in self._kinds.items():
            settings: dict[str, Any]
            if kind == Sequence[str]:
                settings = {"nargs": "*" if name in _POSITIONAL else "+"}
            elif name in _POSITIONAL:
                settings = {"nargs": "?"}  # the config may give it
            elif kind is bool:
                settings = {"action": "store_true"}
            else:
                settings = {"type": functools.partial(_argument, kind=kind)}
            parser.add_argument(_flag(name), default=None, help=self._help(name), **settings)

    def chosen(self, parsed: argparse.Namespace, parser: argparse.ArgumentParser) -> dict[str, Any]:
        """Give those of the config and of the command line."""
        options = read_options(parsed.config.expanduser(), self._kinds) if parsed.config else {}
        if VERSION_KEY in options and getattr(parsed, "epochs", None):
            options.pop("patience", None)  # a run's own config has one that nobody asked for
        try:
            checked_version(options.pop(VERSION_KEY, FORMAT_VERSION))  # which a run's config.yaml states
        except ValueError as error:
            raise ValueError(f"cannot use {parsed.config}: {error}") from error
        if unknown := ", ".join(sorted(options.keys() - self._kinds.keys())):
            raise ValueError(f"the config has {unknown:.200}, but the options are {', '.join(self._kinds)}")
        options |= {name: value for name in self._kinds if (value := getattr(parsed, name)) not in (None, [])}
        required = (name for name in _INPUTS if name in self._kinds and name not in self._defaults)
        if missing := [_flag(name) for name in required if name not in options]:
            parser.error(f"the following arguments are required: {', '.join(missing)}")
        return options

    def _help(self, name: str) -> str:
        default = self._defaults.get(name)
        shown = " ".join(default) if isinstance(default, tuple) else default
        return (self._helps[name] + ("" if shown in (None, False) else f" By default {shown}.")).replace("%", "%%")


def _flag(name: str) -> str:
    return name if name in _POSITIONAL else f"--{name.replace('_', '-')}"


def _argument(text: str, kind: Any) -> Any:
    try:
        return converted(text, kind)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from error
