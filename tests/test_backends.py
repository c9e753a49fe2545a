"""GPUs on which the kernels cannot load."""

import types

import pytest
import torch

import fastdet
from fastdet import backends, losses
from fastdet.engine.compiling import CompiledLoss
from fastdet.ops.library import needs_twins_gradient
from tests import stub_driver
from tests.test_package import run_python

NO_CODE = "cudaErrorNoKernelImageForDevice"
NAMES = {(9, 0): "H100", (7, 0): "V100"}


def forget():
    for cached in backends.launcher, backends.warn_of_reference, backends._why_gpu_cannot_load:
        cached.cache_clear()


@pytest.fixture
def gpus(monkeypatch):
    """Pretend that there are an H100, two V100s that the build has no code for, and another H100."""
    machine = types.SimpleNamespace(kinds=[(9, 0), (7, 0), (7, 0), (9, 0)], errors={(7, 0): NO_CODE}, probed=[])

    def load_error(index):
        machine.probed.append(index)
        return machine.errors.get(machine.kinds[index])

    for name, function in {
        "is_available": lambda: bool(machine.kinds),
        "is_initialized": lambda: True,
        "device_count": lambda: len(machine.kinds),
        "current_device": lambda: len(machine.kinds) - 1,
        "get_device_capability": lambda index: machine.kinds[index],
        "get_device_name": lambda index: NAMES[machine.kinds[index]],
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(backends.extension, "cuda_load_error", load_error, raising=False)
    monkeypatch.setattr(backends.extension, "cuda_versions", lambda: (13000, 12040), raising=False)
    monkeypatch.setitem(backends.BACKENDS, "cuda", types.SimpleNamespace(name="cuda", nms=None))
    forget()
    yield machine
    forget()


def test_each_gpu_gets_its_kernels_or_the_twins_with_one_warning(gpus):
    devices = [torch.device("cuda", index) for index in range(4)]
    with pytest.warns(UserWarning, match=f"V100 .{NO_CODE}.*this GPU is 7.0.*install fastdet again") as caught:
        has_kernels = [backends.launcher(device, "nms") is not None for device in devices]
    assert has_kernels == [True, False, False, True]
    assert len(caught) == 1
    with torch.no_grad():
        by_twin = [needs_twins_gradient(types.SimpleNamespace(device=device)) for device in devices]
    assert by_twin == [False, True, True, False]
    assert gpus.probed == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("kinds", "served", "probed"),
    [
        ([(9, 0), (7, 0), (7, 0), (9, 0)], ["cuda:0", "cuda:3"], [3, 1]),
        ([(9, 0)] * 8, ["cuda"], [7]),
        ([(7, 0)], [], [0]),
        ([], [], []),
    ],
)
def test_active_backends_lists_the_gpus_that_load_and_touches_one_of_a_kind(gpus, kinds, served, probed):
    gpus.kinds = kinds
    assert list(fastdet.active_backends()) == ["cpu", *served]
    assert gpus.probed == probed


@pytest.mark.parametrize(("kind", "is_recorded"), [((9, 0), True), ((7, 0), False)])
def test_a_step_is_recorded_if_the_current_gpu_loads_the_kernels(gpus, monkeypatch, kind, is_recorded):
    gpus.kinds[-1] = kind
    monkeypatch.setattr("torch._inductor.compile", lambda graph, inputs, options: options)
    loss = CompiledLoss(torch.nn.Identity(), torch.device("cuda"))  # without a number, as `train` has it by default
    assert loss._compile_graph(torch.fx.symbolic_trace(torch.nn.ReLU()), []) == {"triton.cudagraphs": is_recorded}
    assert gpus.probed == [3]


def test_a_passing_error_is_raised_and_not_remembered(gpus):
    gpus.errors[9, 0] = "cudaErrorMemoryAllocation"
    with pytest.raises(RuntimeError, match="cuda:0: cudaErrorMemoryAllocation"):
        backends.launcher(torch.device("cuda", 0), "nms")
    del gpus.errors[9, 0]
    assert backends.launcher(torch.device("cuda", 0), "nms")


def test_a_forked_child_does_not_probe(gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    assert list(fastdet.active_backends()) == ["cpu"]
    backends.why_no_kernels(torch.device("cuda", 1))
    assert gpus.probed == []


@pytest.mark.filterwarnings("ignore:fastdet runs")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_focal_loss_has_gradients_without_kernels(use_kernels, is_compiled):
    logits, labels = torch.randn(5, 3, requires_grad=True), torch.tensor([0, -1, 2, 1, -1])
    expected = torch.autograd.grad(losses.focal_loss(logits, labels).sum(), logits)
    use_kernels("cpu", None)
    loss = torch.compile(losses.focal_loss, backend="aot_eager", fullgraph=True, disable=not is_compiled)
    torch.testing.assert_close(torch.autograd.grad(loss(logits, labels).sum(), logits), expected)


def test_the_real_runtime_on_an_old_driver(require, tmp_path):
    require(backends.extension.cuda_backend, "needs a build with nvcc")
    # torch's own CUDA is replaced, as if it were built for that driver.
    code = """if True:
        import pathlib, torch
        driver_is_loaded = lambda: "libcuda.so" in pathlib.Path("/proc/self/maps").read_text()
        before = driver_is_loaded()
        torch.version.cuda = "11.8"
        from fastdet import backends
        assert driver_is_loaded() == before and not torch.cuda.is_initialized()
        torch.cuda.is_initialized = lambda: True
        torch.cuda.get_device_capability, torch.cuda.get_device_name = lambda _: (8, 7), lambda _: "Orin"
        assert backends.launcher(torch.device("cuda", 0), "nms") is None"""
    stub_driver.build(tmp_path, 11080)
    run = run_python(code, LD_LIBRARY_PATH=str(tmp_path))
    assert run.returncode == 0, run.stderr
    for part in "Orin (cudaErrorInsufficientDriver)", "driver runs up to CUDA 11.8", "update the NVIDIA driver":
        assert part in run.stderr
