"""Finding and importing the peers."""

import contextlib
import functools
import importlib
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

# The YOLOXes that share their import name with pixeltable-yolox. scripts/install-peers provides the first.
YOLOX_FOLDERS = {
    "yolox-0.3.0": os.environ.get("FASTDET_YOLOX_030", f"{sys.prefix}/yolox-0.3.0"),
    "yolox-main": os.environ.get("FASTDET_YOLOX_MAIN"),
    "bytetrack": os.environ.get("FASTDET_BYTETRACK"),
}
YOLOXES = ["yolox", *YOLOX_FOLDERS]


def is_installed(name):
    if name in YOLOX_FOLDERS:
        return bool(YOLOX_FOLDERS[name]) and Path(YOLOX_FOLDERS[name]).exists()
    return bool(find_spec(name))


def peer(require, module):
    name = module.partition(".")[0]
    require(is_installed(name), f"{name} is not installed; run scripts/install-peers")
    os.environ.setdefault("YOLO_OFFLINE", "1")
    if name in ("mmdet", "mmcv"):
        prepare_mmdet()
    return importlib.import_module(module)


@functools.cache
def prepare_mmdet():
    from tests.peers import mmcv_shim

    mmcv_shim.install()
    importlib.import_module("mmdet.utils").register_all_modules()


@contextlib.contextmanager
def using(require, name):
    """Make a framework, or one of the YOLOXes, the one that is imported, and give its name for `patch`."""
    if name in ("yolox-main", "bytetrack") and not is_installed(name):
        pytest.skip(f"{name} is not on PyPI; docs/testing.md says how to test a checkout")
    require(is_installed(name), f"{name} is not installed; run scripts/install-peers")
    framework = "yolox" if name in YOLOX_FOLDERS else name
    with importing_yolox(name):
        peer(require, framework)
        yield framework


_YOLOX_MODULES = {name: {} for name in YOLOX_FOLDERS}


@contextlib.contextmanager
def importing_yolox(name):
    """Let `import yolox` find this one, and leave no trace under their shared name."""
    if name not in YOLOX_FOLDERS:
        yield
        return

    def swap_in(modules):
        present = {key: sys.modules.pop(key) for key in list(sys.modules) if key.partition(".")[0] == "yolox"}
        sys.modules.update(modules)
        return present

    usual = swap_in(_YOLOX_MODULES[name])
    try:
        with mock.patch.object(sys, "path", [YOLOX_FOLDERS[name], *sys.path]):
            yield
    finally:
        _YOLOX_MODULES[name] = swap_in(usual)
