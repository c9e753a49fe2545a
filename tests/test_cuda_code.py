"""What nvcc makes of the kernels. .ci/run builds with options that refuse any register spill."""

import re
import shlex
import subprocess

import pytest

import setup
from tests.emulator.build import CSRC, ROOT

OPTIONS = (CSRC / "cuda" / "nvcc-options.txt").read_text().split()
# Without a rounding mode, the assembler or the driver may still fuse a product and a sum.
INEXACT = r"\b(?:(?:fma|mad)\.[\w.]*|(?:add|sub|mul)\.|\w+\.(?:[\w.]*\.)?(?:approx|full|ftz)\.[\w.]*)f(?:32|64)\b"

ONE_IOU = """
#include "core/iou.h"
using namespace fastdet;
__global__ void score(const Box<float>* boxes, float* result) {
  *result = overlap_score<IouKind::Iou>(shape_of<IouKind::Iou>(boxes[0]), shape_of<IouKind::Iou>(boxes[1]));
}"""
# Two blocks of 1,024 leave a thread 32 registers.
HOLDS_VALUES = """
__global__ void __launch_bounds__(1024, 2) reverse(volatile float* data) {
  float held[COUNT];
  _Pragma("unroll") for (int i = 0; i < COUNT; ++i) held[i] = data[i];
  _Pragma("unroll") for (int i = 0; i < COUNT; ++i) data[i] = held[COUNT - 1 - i];
}"""


@pytest.fixture
def nvcc(require, tmp_path, monkeypatch):
    compiler = setup.find_nvcc(setup.Machine())
    require(compiler, "needs nvcc")
    monkeypatch.delenv("NVCC_APPEND_FLAGS", raising=False)

    def compile_source(source, *options):
        (tmp_path / "kernel.cu").write_text(source)
        command = [compiler, "kernel.cu", f"-I{CSRC}", "-o", "out", *options]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        if run.returncode:
            raise RuntimeError(run.stderr)
        return (tmp_path / "out").read_bytes()

    return compile_source


def test_no_iou_is_fused_or_approximate(nvcc):
    ptx = nvcc('#include "cuda/iou.cu"', "-ptx", *OPTIONS).decode()
    # The kind is in the mangled name. CIoU, which is 3, has arctangents and promises no identical bits.
    kernels = [code for code in ptx.split(".entry ")[1:] if re.match(r"\w+_scoresI\w+IouKindE[0124]E", code)]
    assert len(kernels) == 4 * 2 * 2  # kinds, precisions, and aligned or pairwise
    for code in kernels:
        assert "div.rn.f" in code
        assert re.findall(INEXACT, code) == []


@pytest.mark.parametrize("option", ["--fmad=true", "--prec-div=false", "--ftz=true"])
def test_an_inexact_iou_would_be_seen(nvcc, option):
    others = [other for other in OPTIONS if other.partition("=")[0] != option.partition("=")[0]]
    assert re.findall(INEXACT, nvcc(ONE_IOU, "-ptx", *others, option).decode())


def test_the_build_in_ci_refuses_a_spill(nvcc):
    script = (ROOT / ".ci" / "run").read_text()
    (strict,) = re.findall(r'^NVCC_APPEND_FLAGS=(\S+) pip install "\.\[test\]"', script, flags=re.MULTILINE)
    options = "-cubin", "-arch=sm_80", *OPTIONS, *shlex.split(strict)
    assert nvcc(HOLDS_VALUES, "-DCOUNT=8", *options)
    with pytest.raises(RuntimeError, match="spilled"):
        nvcc(HOLDS_VALUES, "-DCOUNT=64", *options)
