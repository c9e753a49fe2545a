"""Tell whether a framework's code is the code that a patch stands in for."""

import ast
import hashlib
import importlib
import inspect
import operator
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

# "module:attribute.path" -> the fingerprint of its source
Fingerprints = Mapping[str, str]


class UnknownVersionError(RuntimeError):
    """The installed framework is a version or fork whose maths fastdet has not been checked against."""


class Stock:
    """Functions that a replacement stands in for, as they were when the framework was recognised."""

    def __init__(self, *paths: str) -> None:
        self._methods, self._functions = [], []
        for path in paths:
            module, _, attribute = path.partition(":")
            owner_name, _, name = attribute.rpartition(".")
            owner = find(f"{module}:{owner_name}") if owner_name else importlib.import_module(module)
            if owner_name and not isinstance(inspect.getattr_static(owner, name), staticmethod):
                self._methods.append((name, find(path)))
            else:
                self._functions.append((owner, name, find(path)))

    def serves(self, instance: object = None) -> bool:
        """False if a subclass, the instance or a later assignment has put other code in their place."""
        for name, method in self._methods:
            if getattr(type(instance), name, None) is not method or name in instance.__dict__:
                return False
        return all(getattr(owner, name) is function for owner, name, function in self._functions)


class StockLoss:
    """A loss module whose maths a kernel stands in for. If its source is not the one given, it serves for none."""

    def __init__(self, *paths: str, known: Fingerprints | None = None) -> None:
        known = known or {}
        is_known = all(fingerprint(path) == expected for path, expected in known.items())
        self._stock = Stock(*paths, *(path.removesuffix(".__wrapped__") for path in known)) if is_known else None

    def serves(self, module: Any, **settings: object) -> bool:
        """False too if one of its settings is another, or if a hook expects it to be called."""
        return (
            self._stock is not None
            and self._stock.serves(module)
            and not (module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
            and all(_is_same(getattr(module, name), value) for name, value in settings.items())
        )


def _is_same(actual: object, expected: object) -> bool:
    return actual is None if expected is None else actual == expected


def torchvision_nms_is_stock() -> bool:
    """Users put their own NMS in its place, for the frameworks to call."""
    ops = sys.modules.get("torchvision.ops")
    return ops is None or all(
        getattr(getattr(ops, name), "__globals__", None) is ops.boxes.__dict__ for name in ("nms", "batched_nms")
    )


def recognise(framework: str, versions: Mapping[str, Fingerprints]) -> str:
    """Name the version that is installed. Version numbers would not do: forks keep them."""
    importlib.import_module(framework)
    changed = {
        version: [path for path, expected in functions.items() if fingerprint(path) != expected]
        for version, functions in versions.items()
    }
    nearest = min(changed, key=lambda version: len(changed[version]) / len(versions[version]))
    if changed[nearest]:
        names = ", ".join(path.replace(":", ".") for path in changed[nearest])
        raise UnknownVersionError(
            f"fastdet does not recognise the {framework} in {importlib.import_module(framework).__file__}, and has "
            f"patched nothing. It differs from {nearest} in {names}. Install a version that fastdet knows "
            f"({'; '.join(versions)}), or call fastdet's ops from your own code"
        )
    return nearest


def find(path: str) -> Any:
    module, _, attribute = path.partition(":")
    return operator.attrgetter(attribute)(importlib.import_module(module))


def undecorated(function: FunctionType) -> FunctionType:
    """Look through no_grad and the like, but not through a user's wrapper, which may change the result."""
    while hasattr(function, "__wrapped__") and function.__globals__["__name__"].startswith(("torch.", "mmengine.")):
        function = function.__wrapped__
    return function


def fingerprint(path: str) -> str | None:
    """Hash a function's syntax, without its comments, layout, docstring and annotations. None if it has none."""
    try:
        source = inspect.getsource(undecorated(find(path)).__code__)
    except (AttributeError, OSError):
        return None
    except ModuleNotFoundError as error:
        if not path.startswith(f"{error.name}") or "." not in f"{error.name}":
            raise  # the framework lacks a dependency
        return None
    tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    return hashlib.sha256(repr(list(_outline(tree))).encode()).hexdigest()[:12]


def _outline(node: object) -> Iterator[object]:
    """Unlike ast.dump, this is the same in every version of Python."""
    if isinstance(node, list):
        for item in node:
            yield from _outline(item)
    elif not isinstance(node, ast.AST):
        yield node
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        yield type(node).__name__
        for name, value in ast.iter_fields(node):
            if name not in ("annotation", "returns") and value is not None and value != []:
                yield name
                yield from _outline(value)
        yield "end"
