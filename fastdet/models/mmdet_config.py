"""Reads the config that an MMDetection checkpoint holds as Python source, without running it."""

import ast
import contextlib
import re
from typing import Any

MOST_CHARACTERS = 2**20
MOST_VALUES = 2**18  # names that repeat names could otherwise make billions

Config = dict[str, Any]


def read_config(source: str) -> Config:
    """Give the top-level names' values, with lists for tuples. What is not plain data stays as its source text.

    Older checkpoints hold a config after those that it inherits from, so a later dict updates an earlier one.
    """
    if len(source) > MOST_CHARACTERS:
        raise ValueError(f"its config has {len(source)} characters, and the limit is {MOST_CHARACTERS}")
    # Between the files of an older config stand their paths, which need not be valid Python.
    lines = (line for line in source.splitlines() if not line.endswith(".py"))
    reader = _Reader()
    try:
        for statement in ast.parse("\n".join(lines)).body:
            reader.read(statement)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"its config cannot be read: {error}") from error
    return reader.config


class _Reader:
    def __init__(self) -> None:
        self.config: Config = {}
        self.copied_values = 0

    def read(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name(name)], node):
                self.config[name] = _merged(self.config.get(name), self._value(node))
            case ast.Assign([changed]) | ast.Expr(ast.Call(ast.Attribute(changed))):
                while isinstance(changed, ast.Attribute | ast.Subscript):
                    changed = changed.value
                if isinstance(changed, ast.Name):  # only running it would tell what this holds now
                    self.config.pop(changed.id, None)

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Call(ast.Name("dict"), [], keywords):
                return self._dict([(keyword.arg, keyword.value) for keyword in keywords])
            case ast.Dict(keys, values):
                names = [None if key is None else str(self._value(key)) for key in keys]
                return self._dict(list(zip(names, values, strict=True)))
            case ast.List(items) | ast.Tuple(items):
                return [self._value(item) for item in items]
            case ast.Name(name) if name in self.config:
                return self._copy(self.config[name])
            case ast.Constant(str(text)):
                return re.sub(r"^(mmdet|mmcv|torch)\.(\w+\.)*", "", text)  # a type may name its registry or module
            case ast.Constant() | ast.UnaryOp():
                with contextlib.suppress(ValueError):
                    return ast.literal_eval(node)
        return ast.unparse(node)

    def _dict(self, entries: list[tuple[str | None, ast.expr]]) -> Config:
        """An entry without a key is unpacked, as in `**img_norm_cfg`."""
        found: Config = {}
        for key, node in entries:
            value = self._value(node)
            found |= section(value) if key is None else {key: value}
        return found

    def _copy(self, value: Any) -> Any:
        self.copied_values += 1 + len(value) // 100 if isinstance(value, str) else 1
        if self.copied_values > MOST_VALUES:
            raise ValueError(f"its names expand to more than {MOST_VALUES} values")
        if isinstance(value, dict):
            return {key: self._copy(own) for key, own in value.items()}
        return [self._copy(own) for own in value] if isinstance(value, list) else value


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)) or new.get("_delete_"):
        return new
    old.update({key: _merged(old.get(key), value) for key, value in new.items()})
    return old


def section(value: Any, *path: str) -> Config:
    """Give the dict at that path, or an empty one wherever the config has anything else."""
    for key in path:
        value = section(value).get(key)
    return value if isinstance(value, dict) else {}


def numbers(where: str, value: Any, count: int) -> list[float]:
    """One number may stand for all."""
    values = value if isinstance(value, list) else [value]
    if len(values) not in (1, count) or not all(isinstance(own, int | float) and abs(own) < 1e9 for own in values):
        raise ValueError(f"its config's {where} is {value!r:.100} but must be {count} number{'s' * (count > 1)}")
    return list(map(float, values)) * (count // len(values))


def check_settings(where: str, found: Any, expected: Any) -> None:
    """A config may leave out any of what is expected, but must not say otherwise."""
    if isinstance(found, dict) and isinstance(expected, dict):
        for key in filter(found.__contains__, expected):
            check_settings(f"{where}.{key}", found[key], expected[key])
    elif found != expected:
        raise ValueError(f"fastdet lacks this variant: its {where} is {found!r:.200}, not {expected!r}")
