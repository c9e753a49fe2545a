"""Putting replacements in, and taking them out again."""

import importlib
import inspect
import multiprocessing
from collections import Counter
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from fastdet.contract.common import check_choice
from fastdet.integrations.recognition import find, undecorated

FRAMEWORKS = ("yolox", "mmdet", "ultralytics")


class Plan(NamedTuple):
    """What a framework's `plan()` gives.

    A replacement gets the function's arguments by name, and the function itself as `stock`. It leaves a call
    to that function by returning NotImplemented, or by the ValueError of an op that does not take such input.
    """

    version: str
    replacements: Mapping[str, Callable[..., Any]]  # by "module:attribute.path"


class Patch:
    """What `fastdet.patch` did. It holds until `undo()`, or the end of a `with` block."""

    def __init__(self, installation: "_Installation") -> None:
        self.version = installation.version  # as recognised
        self.replaced = tuple(installation.swaps)  # the functions' full names
        self.calls = installation.calls  # how often fastdet has served each
        self.fallbacks = installation.fallbacks  # and how often it left a call to the framework's own code
        self._installation = installation
        installation.holders.add(self)

    def undo(self) -> None:
        """Restore the framework, once every `patch` of it is undone."""
        holders = self._installation.holders
        if self in holders:
            holders.remove(self)
            if not holders:
                self._installation.remove()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"fastdet patch of {self.version}:" + "".join(f"\n  {name}" for name in self.replaced)


def patch(name: str) -> Patch:
    """Speed up "yolox", "mmdet" or "ultralytics", with the same results. docs/patch.md says what is replaced.

    It also reaches modules that are already imported, models that are already built, and worker processes.
    A version or fork that fastdet does not recognise raises UnknownVersionError, and nothing is changed.
    """
    check_choice("name", name, FRAMEWORKS)
    if name not in _INSTALLED:
        _INSTALLED[name] = _Installation(name)
    return Patch(_INSTALLED[name])


class _Installation:
    def __init__(self, name: str) -> None:
        self.name = name
        self.version, replacements = importlib.import_module(f"fastdet.integrations.{name}_patch").plan()
        self.holders: set[Patch] = set()
        self.calls: Counter[str] = Counter()
        self.fallbacks: Counter[str] = Counter()
        self.swaps = {
            path.replace(":", "."): _Swap(undecorated(find(path)), self._guarded(path.replace(":", "."), replacement))
            for path, replacement in replacements.items()
        }
        _inherited_by_workers()[f"fastdet.{name}"] = _PatchOnArrival(name)

    def _guarded(self, full_name: str, replacement: Callable[..., Any]) -> Callable[..., Any]:
        def call(**arguments: Any) -> Any:
            is_compiling = torch.compiler.is_compiling()
            if torch.compiler.is_exporting() or (not is_compiling and torch._C._is_tracing()):
                return NotImplemented  # an export must stay portable
            try:
                result = replacement(**arguments)
            except ValueError:
                result = NotImplemented
            if not is_compiling:  # a count that changes would recompile every call
                (self.fallbacks if result is NotImplemented else self.calls)[full_name] += 1
            return result

        return call

    def remove(self) -> None:
        for swap in self.swaps.values():
            swap.undo()
        del _inherited_by_workers()[f"fastdet.{self.name}"], _INSTALLED[self.name]


_INSTALLED: dict[str, _Installation] = {}


class _Swap:
    """Changes a function's code, not its name's binding: whoever imported it by name follows too.

    The new code has the same parameters, since torch.compile remembers those for each function.
    """

    def __init__(self, function: FunctionType, replacement: Callable[..., Any]) -> None:
        self.function, self.code = function, function.__code__
        self.hook = f"_fastdet_{function.__qualname__.replace('.', '_')}"
        parameters = inspect.signature(function).parameters.values()
        plain = [parameter.replace(default=parameter.empty, annotation=parameter.empty) for parameter in parameters]
        by_name = "".join(f"{parameter.name}={parameter.name}, " for parameter in plain)
        passed_on = ", ".join(f"{p.name}={p.name}" if p.kind is p.KEYWORD_ONLY else str(p) for p in plain)
        source = (
            f"def {function.__name__}{inspect.Signature(plain)}:\n"
            f"    _result = {self.hook}[0]({by_name}stock={self.hook}[1])\n"
            f"    return {self.hook}[1]({passed_on}) if _result is NotImplemented else _result"
        )
        function.__globals__[self.hook] = replacement, FunctionType(self.code, function.__globals__)
        module = compile(source, f"<fastdet's patch of {function.__qualname__}>", "exec")
        function.__code__ = next(part for part in module.co_consts if isinstance(part, CodeType))

    def undo(self) -> None:
        self.function.__code__ = self.code
        del self.function.__globals__[self.hook]


def _inherited_by_workers() -> dict[str, Any]:
    """multiprocessing pickles this into each process that it spawns; a forked one has the patch already."""
    config: dict[str, Any] = vars(multiprocessing.current_process())["_config"]
    return config


class _PatchOnArrival(NamedTuple):
    name: str

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _arrive, (self.name,)


def _arrive(name: str) -> _PatchOnArrival:
    patch(name)
    return _PatchOnArrival(name)
