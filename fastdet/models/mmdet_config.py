"""Reads the config that an MMDetection checkpoint holds as Python source, without running it."""

import ast
import contextlib
from typing import Any

MOST_CHARACTERS = 2**20


def read_config(source: str) -> dict[str, Any]:
    """Give the top-level names' values. What is not plain data stays as its source text.

    Older checkpoints hold a config after those that it inherits from, so a later dict updates an earlier one.
    """
    if len(source) > MOST_CHARACTERS:
        raise ValueError(f"its config has {len(source)} characters, and the limit is {MOST_CHARACTERS}")
    config: dict[str, Any] = {}
    for statement in _statements(source):
        match statement:
            case ast.Assign([ast.Name(name)], node):
                config[name] = _merged(config.get(name), _value(node))
    return config


def _statements(source: str) -> list[ast.stmt]:
    # Between the files of an older config stand their paths, which need not be valid Python.
    lines = (line for line in source.splitlines() if not line.endswith(".py"))
    try:
        return ast.parse("\n".join(lines)).body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"its config cannot be read: {error}") from error


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Call(ast.Name("dict"), [], keywords):
            return {keyword.arg: _value(keyword.value) for keyword in keywords}
        case ast.List(items) | ast.Tuple(items):
            return [_value(item) for item in items]
        case ast.Constant(str(text)):
            return text.removeprefix("mmdet.")  # a type may name its registry
    with contextlib.suppress(ValueError, TypeError):
        return ast.literal_eval(node)
    return ast.unparse(node)


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)) or new.get("_delete_"):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def check_settings(where: str, found: Any, expected: Any) -> None:
    """A config may leave out any of what is expected, but must not say otherwise."""
    if isinstance(found, dict) and isinstance(expected, dict):
        for key in filter(found.__contains__, expected):
            check_settings(f"{where}.{key}", found[key], expected[key])
    elif found != expected:
        raise ValueError(f"fastdet lacks this variant: its {where} is {found!r:.200}, not {expected!r}")
