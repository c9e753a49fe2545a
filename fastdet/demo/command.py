"""Run the kernels on a scene, on each device present; check the results against the reference, and time both."""

import argparse
import statistics
import sys
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import fastdet
from fastdet import _C, scenes
from fastdet.backends import BACKENDS, why_no_kernels
from fastdet.demo.cases import Case, all_cases, simota_cases

TIMING_SECONDS = 0.1  # for each function on each device
MAX_IMAGES = 8  # with --all, whose twins are slow
_CPU = torch.device("cpu")


def run_timed(function: Callable[..., Any], case: Case, device: torch.device) -> tuple[Any, float]:
    """Give the last result, on the CPU, and the median seconds of a call."""
    tensors = tree_map_only(Tensor, lambda tensor: tensor.to(device), tuple(case.tensors))
    on_gpu = device.type == "cuda"
    if on_gpu:  # the first call loads the kernels
        function(*tensors)
        torch.cuda.synchronize(device)
    times: list[float] = []
    while not times or sum(times) < TIMING_SECONDS:
        start = time.perf_counter()
        result = function(*tensors)
        if on_gpu:
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return tree_map_only(Tensor, Tensor.cpu, result), statistics.median(times)


def compare(case: Case, devices: list[torch.device]) -> list[str]:
    """Print a line for each device, and name the failures. The twin's result on the CPU is the right one."""
    expected, twin_on_cpu = run_timed(case.twin, case, _CPU)
    failures = []
    for device in devices:
        label = f"{device!s:6} {case.title:36}"
        try:
            result, ours = run_timed(case.op, case, device)
            near_ties = case.check(result, expected)
            theirs = twin_on_cpu if device == _CPU else run_timed(case.twin, case, device)[1]
        except (AssertionError, RuntimeError) as error:
            verdict = "WRONG" if isinstance(error, AssertionError) else "FAILED"
            print(f"{label} {verdict}: {' '.join(str(error).split())}", flush=True)
            failures.append(f"{case.title} on {device}")
            continue
        verdict = f"equals the reference but for {near_ties} near-ties" if near_ties else "equals the reference"
        times = f"{ours * 1e3:8.3f} ms against {theirs * 1e3:6.1f} ms: {theirs / ours:.1f}x faster"
        print(f"{label} {verdict}; {times}", flush=True)
    return failures


def find_devices() -> tuple[list[torch.device], list[str]]:
    """Print what is present. Give the devices that run kernels, and why each other GPU does not."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [torch.device("cuda", index) for index in range(gpu_count)]
    names = ", ".join(f"{torch.cuda.get_device_name(gpu)} ({gpu})" for gpu in gpus)
    print(f"built for: {_C.built_for}")
    print(f"running on: {BACKENDS['cpu'].name} with {torch.get_num_threads()} threads; {names or 'no GPU'}")
    reasons = {gpu: why_no_kernels(gpu) for gpu in gpus}
    unused = [f"{gpu} runs the reference, not the kernels: {reason}" for gpu, reason in reasons.items() if reason]
    if not gpus and _has_nvidia_gpu():
        unused.append(
            f"this machine has an NVIDIA GPU that torch {torch.__version__} cannot use; install a build of torch for "
            "the driver's CUDA version, or set CUDA_VISIBLE_DEVICES= to check the CPU alone"
        )
    return [_CPU, *(gpu for gpu in gpus if not reasons[gpu])], unused


def _has_nvidia_gpu() -> bool:
    """By the driver's own count, which works with any build of torch and heeds CUDA_VISIBLE_DEVICES."""
    try:
        return torch.cuda._device_count_nvml() > 0
    except OSError:  # no driver
        return False


def first_images(scene: scenes.Scene, count: int) -> scenes.Scene:
    """A scene of one image may lack the batch dimension; the result has it."""
    index = slice(count) if scene.pred_cls.dim() == 3 else None
    return scene._replace(**{name: field[index] for name, field in scene._asdict().items() if name != "anchors"})


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m fastdet.demo", description=__doc__)
    arrays = ", ".join(scenes.NPZ_ARRAYS)
    parser.add_argument("scene", nargs="?", type=Path, help=f"an .npz with {arrays} (default: a generated scene)")
    parser.add_argument(
        "--all",
        action="store_true",
        help=f"check every op, not only SimOTA, on the first {MAX_IMAGES} images; and fail if a GPU runs no kernels",
    )
    options = parser.parse_args(argv)
    try:
        scene = scenes.load(options.scene) if options.scene else scenes.generate()
        fastdet.simota_assign(*scene)  # names any array of the wrong shape
        if options.all and not scene.pred_cls.numel():
            raise ValueError("it holds no predictions, so there is nothing to check")
    except (OSError, TypeError, ValueError, zipfile.BadZipFile) as error:
        parser.error(f"cannot use {options.scene}: {error}")
    if options.all:
        scene = first_images(scene, MAX_IMAGES)

    devices, unused = find_devices()
    *batch, anchors, classes = scene.pred_cls.shape
    boxes = int((scene.gt_labels >= 0).sum())
    sizes = f"{batch[0] if batch else 1} images, {anchors} anchors, {classes} classes, {boxes} boxes"
    print(f"{options.scene or 'generated scene'}: {sizes}")
    outcomes = [compare(case, devices) for case in (all_cases if options.all else simota_cases)(scene)]
    failures = [failure for outcome in outcomes for failure in outcome]
    checks = len(outcomes) * len(devices)
    print(f"{checks - len(failures)} of {checks} checks passed")
    for problem in *(f"failed: {failure}" for failure in failures), *unused:
        print(problem)
    sys.exit(int(bool(failures or (options.all and unused))))
