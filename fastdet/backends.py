"""Which compiled kernels serve which device, and how to launch them."""

import functools
import os
import warnings
from collections.abc import Callable

import torch

try:
    import fastdet._C as extension
except ModuleNotFoundError as error:
    raise ImportError("fastdet's extension is not built; run `pip install .` in its checkout") from error


def _cpu_backend() -> extension.Backend:
    available = {backend.name: backend for backend in extension.cpu_backends}
    name = os.environ.get("FASTDET_ISA", "").lower() or next(iter(available))
    if name not in available:
        raise ImportError(f"FASTDET_ISA is {name!r}, but this processor runs only {', '.join(available)}")
    return available[name]


_CPU = torch.device("cpu")
BACKENDS = {"cpu": _cpu_backend()}  # by device type
if extension.cuda_backend and torch.version.cuda:  # ROCm's devices are called "cuda" too
    BACKENDS["cuda"] = extension.cuda_backend


def active_backends() -> dict[str, str]:
    """Name the kernels that each device type uses, such as `{"cpu": "avx2", "cuda": "cuda"}`.

    Any other device runs `fastdet.reference`.
    """
    return {device_type: backend.name for device_type, backend in BACKENDS.items()}


@functools.cache
def warn_of_reference(device_type: str) -> None:
    if device_type == "cuda" and torch.version.cuda:
        reason = "it was built without nvcc; put nvcc on PATH, or set CUDA_HOME, and install it again"
    else:
        reason = f"it has no kernels for {'ROCm' if device_type == 'cuda' else device_type}"
    warnings.warn(f"fastdet runs its slower PyTorch reference on this device: {reason}", stacklevel=2)


@functools.cache
def launcher(device: torch.device, kernel: str) -> Callable[..., None] | None:
    """Give the device's kernel as a function of its fields in csrc/core/backend.h, or None."""
    if device.type not in BACKENDS:
        warn_of_reference(device.type)
        return None
    run = getattr(BACKENDS[device.type], kernel)
    allocate = functools.partial(torch.empty, dtype=torch.uint8, device=device)
    if device.type == "cpu":
        return lambda *fields: run(0, 0, torch.get_num_threads(), allocate, *fields)
    index = device.index
    # The raw handle, as torch's own compiler takes it: a Stream object costs microseconds.
    return lambda *fields: run(index, torch._C._cuda_getCurrentRawStream(index), 1, allocate, *fields)


def launch_on_cpu(kernel: str, *fields: object) -> None:
    """Run one of the kernels that only the CPU has."""
    launch = launcher(_CPU, kernel)
    assert launch, "the CPU always has kernels"
    launch(*fields)
