"""Runs the ops' tests on sanitized builds, and shows that planted faults are caught."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

from tests.emulator import build

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizers")

OP_TESTS = ["tests/ops", "tests/test_cases.py", "tests/test_contract.py", "-k", "not test_reference and not names_the"]
ONE_TEST = ["tests/ops/test_assigners.py::test_a_crowd_of_boxes", "-k", "simota"]


def run_tests(library, sanitizer, tests):
    environment = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    if sanitizer:
        # The C++ runtime must be there when a sanitizer starts, or throwing an exception aborts.
        runtimes = {"address": "asan", "thread": "tsan"}[sanitizer], "stdc++"
        environment |= {
            "LD_PRELOAD": " ".join(map(build.runtime_of, runtimes)),
            "ASAN_OPTIONS": "detect_leaks=0",
            "TSAN_OPTIONS": "halt_on_error=1 ignore_noninstrumented_modules=1",
        }
    # Older ThreadSanitizers cannot start under a new kernel's address randomisation.
    launcher = ["setarch", platform.machine(), "-R"] if sanitizer == "thread" else []
    options = ["-xq", "--capture=sys", "-m", "not slow", "--hypothesis-profile=brief", "-p", "no:cacheprovider"]
    return subprocess.run(
        [*launcher, sys.executable, "-m", "pytest", *options, f"--backend={library}", *tests],
        cwd=build.ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_cuda_kernels_are_clean(sanitizer):
    run = run_tests(build.emulator(sanitizer), sanitizer, OP_TESTS)
    assert run.returncode == 0, run.stdout


def test_cpu_kernels_are_clean():
    run = run_tests(
        build.cpu_kernels("address", "-march=native"),
        "address",
        ["tests/data/test_painting.py", "tests/models/test_winograd.py", "tests/models/test_pooling.py", *OP_TESTS],
    )
    assert run.returncode == 0, run.stdout


MERGE_BARRIER = "selection.h", "sync_block();  // the ranks are merged", ""
FAULTS = {
    "barrier, by shuffling alone": (*MERGE_BARRIER, None, "FAILED|Fatal Python error"),
    "barrier": (*MERGE_BARRIER, "thread", "ThreadSanitizer: data race"),
    "warp barrier": ("simota_box.cu", "sync_warp();  // the queue is written", "", "thread", "data race"),
    "atomic": ("device.h", "return atomicAdd(to, value);", "return (*to += value) - value;", "thread", "data race"),
    "bounds check": ("results.h", "if (slot.index >= anchors) return;", "", "address", "heap-buffer-overflow"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_removed_safeguard_is_caught(fault, tmp_path):
    name, original, replacement, sanitizer, reports = FAULTS[fault]
    source = shutil.copytree(build.CSRC, tmp_path / "csrc") / "cuda" / name
    assert source.read_text().count(original) == 1
    source.write_text(source.read_text().replace(original, replacement))
    run = run_tests(build.emulator(sanitizer, tmp_path / "csrc"), sanitizer, ONE_TEST)
    assert run.returncode != 0
    assert any(report in run.stdout for report in reports.split("|")), run.stdout
