"""Options and fixtures that the tests and the benchmarks share."""

import os
from pathlib import Path

import pytest
import torch

from fastdet import active_backends, scenes


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        help="test only this back end: an instruction set, emulator, cuda, or the path of a test build",
    )
    parser.addoption("--threads", type=int, default=1, help="CPU threads for every contender in the benchmarks")
    parser.addoption("--save-results", action="store_true", help="keep the benchmarks' times in benchmarks/results.csv")
    parser.addoption("--learning", action="store_true", help="also run the benchmarks that overfit each model")
    parser.addoption("--require-all", action="store_true", help="fail, rather than skip, without the data or a peer")
    parser.addoption("--results-file", type=Path, help="keep the benchmarks' times in this file, as each is taken")
    parser.addoption("--shard", default="1/1", metavar="K/N", help="run only every Nth test, from the Kth on")
    parser.addoption("--rehearse", action="store_true", help="run what is meant for a GPU on the CPU, at tiny sizes")


@pytest.hookimpl(trylast=True)  # after -k and -m
def pytest_collection_modifyitems(config, items):
    first, stride = map(int, config.getoption("shard").split("/"))
    items[:] = items[first - 1 :: stride]


@pytest.fixture(scope="session")
def is_rehearsal(pytestconfig):
    return pytestconfig.getoption("rehearse")


@pytest.fixture(scope="session")
def gpu(is_rehearsal):
    """The device for a test that only a GPU makes worthwhile."""
    if is_rehearsal:
        return "cpu"
    if not (torch.cuda.is_available() and "cuda" in active_backends()):
        pytest.skip("needs a GPU, and a build with nvcc")
    return "cuda"


@pytest.fixture(scope="session")
def require(pytestconfig):
    def require(found, reason):
        if not found:
            (pytest.fail if pytestconfig.getoption("require_all") else pytest.skip)(reason)

    return require


@pytest.fixture(scope="session")
def real_data(require, pytestconfig):
    """`real_data(name)` gives the path of a file or folder."""
    folder = Path(os.environ.get("FASTDET_DATA", pytestconfig.rootpath.parent / "shared" / "data"))

    def find(name):
        require((folder / name).exists(), f"{folder / name} is missing; set FASTDET_DATA to the folder of real data")
        return folder / name

    return find


@pytest.fixture(scope="session")
def head_outputs(real_data):
    """The path of YOLOX-Nano's outputs on eight real images."""
    return real_data("yolox_nano/head_outputs.npz")


@pytest.fixture(scope="session")
def nano_weights(real_data):
    return real_data("yolox_nano/yolox_nano.pth")


@pytest.fixture(scope="session")
def real_scene(head_outputs):
    return scenes.load(head_outputs)
