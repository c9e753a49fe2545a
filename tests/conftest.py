import functools
import os
import sys
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

from fastdet import backends
from tests.emulator import build

# The fixtures only choose a back end, so hypothesis may share one between examples.
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.register_profile("brief", settings.get_profile("quick"), max_examples=15)
settings.register_profile("long", settings.get_profile("quick"), max_examples=3000, derandomize=False)
settings.load_profile("quick")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores

CPU_BACKENDS = {backend.name: backend for backend in backends.extension.cpu_backends}


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = metafunc.config.getoption("backend") or [*CPU_BACKENDS, "emulator", "cuda"]
        metafunc.parametrize("backend", names, indirect=True, ids=lambda name: name.rpartition("/")[2])


class Poisoned:
    """A back end whose workspace starts as noise, so that reading what it never wrote shows."""

    def __init__(self, backend):
        self.backend = backend
        self.name = backend.name

    def __getattr__(self, kernel):
        def run(device, stream, threads, allocate, *fields):
            getattr(self.backend, kernel)(device, stream, threads, lambda size: allocate(size).fill_(0x5A), *fields)

        return run


class Backend(NamedTuple):
    device: str
    runs_cuda_sources: bool

    def __call__(self, op, *arguments, **options):
        """Call an op with CPU tensors, and get CPU tensors back."""
        result = op(*map(self.place, arguments), **{name: self.place(value) for name, value in options.items()})
        return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, result)

    def place(self, value):
        if isinstance(value, list):
            return [self.place(item) for item in value]
        if not isinstance(value, torch.Tensor) or self.device == "cpu":
            return value
        if value.requires_grad:
            return value.to(self.device)
        # Tensor.to would make a slice contiguous.
        storage = value.new_empty(0).set_(value.untyped_storage()).to(self.device)
        return storage.as_strided(value.shape, value.stride(), value.storage_offset())


@functools.cache
def kernels_named(name):
    return CPU_BACKENDS.get(name) or build.load(build.emulator() if name == "emulator" else name)


@pytest.fixture
def use_kernels(monkeypatch):
    """Swap a device type's kernels for this test; None leaves it without any."""

    def use(device, kernels):
        if kernels is None:
            monkeypatch.delitem(backends.BACKENDS, device)
        else:
            monkeypatch.setitem(backends.BACKENDS, device, kernels)
        backends.launcher.cache_clear()

    yield use
    backends.launcher.cache_clear()


@pytest.fixture
def backend(request, use_kernels):
    name = request.param
    if name == "cuda" and not (torch.cuda.is_available() and "cuda" in backends.BACKENDS):
        pytest.skip("needs a GPU, and a build with nvcc")
    if name == "emulator" and sys.platform != "linux":
        pytest.skip("the emulator runs on Linux")
    device = "cuda" if name == "cuda" else "cpu"
    kernels = backends.BACKENDS["cuda"] if name == "cuda" else kernels_named(name)
    use_kernels(device, Poisoned(kernels))
    # This fills torch.empty with NaN or the largest integer, so that an unwritten output shows.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield Backend(device, runs_cuda_sources=kernels.name == "cuda")
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
