"""From an option's text, typed or in a config, to a value of the option's own type."""

import collections.abc
import contextlib
import re
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastdet.data.yaml_text import read_yaml

_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_DESCRIPTIONS = {str: "text", Path: "text", int: "a whole number", float: "a number", bool: "true or false"}


def read_options(path: Path, kinds: Mapping[str, Any]) -> dict[str, Any]:
    """Give the options that a config sets. One that `kinds` lacks stays text."""
    content = read_yaml(path) or {}
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold options as `name: value`")
    options = {}
    for written, value in content.items():
        if (name := written.lower().replace("-", "_")) in options:
            raise ValueError(f"{path} gives {name} twice; keep one")
        if value is not None:
            try:
                options[name] = converted(value, kinds[name]) if name in kinds else value
            except ValueError as error:
                raise ValueError(f"{path}: {written}: {error}") from error
    return options


def converted(value: Any, kind: Any) -> Any:
    """Of a union, the first type that fits is taken."""
    is_union = typing.get_origin(kind) in (types.UnionType, typing.Union)
    choices = [choice for choice in (typing.get_args(kind) if is_union else [kind]) if choice is not types.NoneType]
    for choice in choices:
        with contextlib.suppress(ValueError, KeyError):
            return _as_type(value, choice)
    expected = ", or ".join(dict.fromkeys(map(_described, choices)))
    advice = "; put a null that is text in quotes" if isinstance(value, list) and None in value else ""
    raise ValueError(f"{value!r:.100} is not {expected}{advice}")


def _as_type(value: Any, kind: Any) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple:
        return tuple(converted(item, part) for item, part in zip(_items(value), parts, strict=True))
    if origin is collections.abc.Sequence:
        is_one_text = parts[0] is str and isinstance(value, str)  # which may hold commas and spaces
        return [converted(item, parts[0]) for item in ([value] if is_one_text else _items(value))]
    if not isinstance(value, str):
        raise ValueError("one value is needed")
    if kind is bool:
        return _TRUTH[value.strip().lower()]
    if kind is int:
        return int(value.removesuffix(".0"))
    return float(value) if kind is float else value


def _items(value: Any) -> list[Any]:
    """A list, or text such as [1,2], (1, 2) or 1,2."""
    if isinstance(value, list):
        return value
    if not isinstance(value, str):
        raise ValueError("a list is needed")
    return re.sub(r"^[\[(](.*)[\])]$", r"\1", value.strip()).replace(",", " ").split()


def _described(kind: Any) -> str:
    if not (parts := typing.get_args(kind)):
        return _DESCRIPTIONS[kind]
    return f"{'a pair' if typing.get_origin(kind) is tuple else 'a list'}, each {_described(parts[0])}"
