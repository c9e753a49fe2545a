"""Putting replacements in, and taking them out again."""

import contextlib
import importlib
import inspect
import multiprocessing
from collections import Counter
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, NamedTuple, cast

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
        self.swaps: dict[str, tuple[FunctionType, FunctionType]] = {}
        for path, replacement in replacements.items():
            self._swap(path.replace(":", "."), undecorated(find(path)), replacement)
        _inherited_by_workers()[f"fastdet.{name}"] = _PatchOnArrival(name)

    def _swap(self, full_name: str, function: FunctionType, replacement: Callable[..., Any]) -> None:
        """Change the function's code, not its name's binding: whoever imported it by name follows too."""
        stock = FunctionType(function.__code__, function.__globals__)
        _copy_code(function, stock)
        signature = inspect.signature(function)

        def call(*args: Any, **kwargs: Any) -> Any:
            result = NotImplemented
            if not (torch._C._is_tracing() or torch.compiler.is_exporting()):  # an export must stay portable
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                with contextlib.suppress(ValueError):
                    result = replacement(**bound.arguments, stock=stock)
            (self.fallbacks if result is NotImplemented else self.calls)[full_name] += 1
            return stock(*args, **kwargs) if result is NotImplemented else result

        def trampoline(*args: Any, _fastdet_call: Callable[..., Any] = call, **kwargs: Any) -> Any:
            return _fastdet_call(*args, **kwargs)  # it runs in the framework's globals, so it uses none

        _copy_code(cast(FunctionType, trampoline), function)
        vars(function)["__signature__"] = signature
        self.swaps[full_name] = function, stock

    def remove(self) -> None:
        for function, stock in self.swaps.values():
            _copy_code(stock, function)
            del vars(function)["__signature__"]
        del _inherited_by_workers()[f"fastdet.{self.name}"], _INSTALLED[self.name]


_INSTALLED: dict[str, _Installation] = {}


def _copy_code(source: FunctionType, target: FunctionType) -> None:
    for part in "__code__", "__defaults__", "__kwdefaults__":
        setattr(target, part, getattr(source, part))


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
