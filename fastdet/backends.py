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

_REBUILD = "install fastdet again on this machine (pip install --no-cache-dir --force-reinstall --no-deps)"
_OLD_DRIVER = f"update the NVIDIA driver, or set CUDA_HOME to a toolkit that is no newer than it and {_REBUILD}"
_NO_CODE = f"with a toolkit that knows this GPU, and TORCH_CUDA_ARCH_LIST unset, {_REBUILD}"
# The errors that mean that this build will never run on a GPU. Any other, such as a lack of memory, may pass.
_CURES = {
    "cudaErrorInsufficientDriver": _OLD_DRIVER,
    "cudaErrorCallRequiresNewerDriver": _OLD_DRIVER,
    "cudaErrorUnsupportedPtxVersion": _OLD_DRIVER,
    "cudaErrorNoKernelImageForDevice": _NO_CODE,
    "cudaErrorInvalidKernelImage": _NO_CODE,
    "cudaErrorInvalidDeviceFunction": _NO_CODE,
    "cudaErrorInvalidPtx": _NO_CODE,
    "cudaErrorJitCompilerNotFound": _NO_CODE,
    "cudaErrorJitCompilationDisabled": _NO_CODE,
}


def active_backends() -> dict[str, str]:
    """Name the kernels that each device type uses, such as `{"cpu": "avx2", "cuda": "cuda"}`.

    Any other device runs `fastdet.reference`. If only some GPUs can load the kernels, those are listed one by one,
    as "cuda:1". To find that out, this initialises CUDA, on one GPU of each kind.
    """
    active = {"cpu": BACKENDS["cpu"].name}
    # A forked child cannot use its parent's CUDA.
    if "cuda" not in BACKENDS or torch.cuda._is_in_bad_fork() or not torch.cuda.is_available():
        return active
    kinds = [torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())]
    # A probe leaves a context on its GPU, so the current one stands for its kind.
    current = torch.cuda.current_device()
    probed = {kind: current if kind == kinds[current] else kinds.index(kind) for kind in kinds}
    served = [f"cuda:{index}" for index, kind in enumerate(kinds) if not _why_gpu_cannot_load(probed[kind])]
    return active | dict.fromkeys(["cuda"] if len(served) == len(kinds) else served, BACKENDS["cuda"].name)


def why_no_kernels(device: torch.device) -> str | None:
    """Say why the device runs the reference, and what to do about it; or None if it runs the kernels."""
    if device.type in BACKENDS:
        # Until torch has initialised CUDA, a CUDA tensor is a fake one, and there may be no GPU to ask.
        if device.type != "cuda" or not torch.cuda.is_initialized():
            return None
        return _why_gpu_cannot_load(torch.cuda.current_device() if device.index is None else device.index)
    if device.type == "cuda" and torch.version.cuda:
        return f"it was built without nvcc; put nvcc on PATH, or set CUDA_HOME, and {_REBUILD}"
    return f"it has no kernels for {'ROCm' if device.type == 'cuda' else device.type}"


@functools.cache
def _why_gpu_cannot_load(index: int) -> str | None:
    if not (error := extension.cuda_load_error(index)):
        return None
    if error not in _CURES:
        raise RuntimeError(f"fastdet: CUDA error while loading the kernels on cuda:{index}: {error}")
    runtime, driver = (f"{version // 1000}.{version % 1000 // 10}" for version in extension.cuda_versions())
    major, minor = torch.cuda.get_device_capability(index)
    return (
        f"its kernels do not load on the {torch.cuda.get_device_name(index)} ({error}). They were built with CUDA "
        f"{runtime} for {extension.built_for}; this GPU is {major}.{minor}, and its driver runs up to CUDA {driver}. "
        f"To use them, {_CURES[error]}"
    )


@functools.cache
def warn_of_reference(reason: str) -> None:
    warnings.warn(f"fastdet runs its slower PyTorch reference on this device: {reason}", stacklevel=2)


@functools.cache
def launcher(device: torch.device, kernel: str) -> Callable[..., None] | None:
    """Give the kernel for a tensor's device, as a function of its fields in csrc/core/backend.h, or None."""
    if reason := why_no_kernels(device):
        warn_of_reference(reason)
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
