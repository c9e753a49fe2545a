"""Builds fastdet for the GPU that is there, without a network, and proves that this build is what runs."""

import hashlib
import shutil
import sys
from pathlib import Path

from check_gpu import ROOT
from check_gpu.offline import BUILD_WHEELS, RUN_WHEELS
from check_gpu.steps import Outcome, Runner, Step, Verdict

FIND_GPU = """
import torch
assert torch.version.cuda and torch.cuda.is_available(), f"torch {torch.__version__} sees no NVIDIA GPU"
major, minor = torch.cuda.get_device_capability()
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, compute capability {major}.{minor}")
"""
# Where its kernels cannot run, fastdet falls back on the twins, and these would pass every comparison.
PROVE_KERNELS = """
import sys, torch, fastdet
assert fastdet._C.__file__.startswith(sys.argv[1]), f"{fastdet._C.__file__} hides the new build; delete it"
fastdet.box_iou(*torch.rand(2, 3, 4, device="cuda")).cpu()
assert fastdet.active_backends().get("cuda") == "cuda", "fastdet has no CUDA kernels that run here; is nvcc on PATH?"
"""


def build(runner: Runner, folder: Path) -> str | None:
    """Fill `folder`/site, unless it is up to date. Give the GPU's description, or None after a failure."""
    if not runner.run(find_gpu := Step("gpu", [sys.executable, "-c", FIND_GPU])):
        return None
    gpu = next(line for line in runner.log_of(find_gpu).splitlines() if "compute capability" in line)
    stamp, digest = folder / "stamp", _digest_of_inputs(gpu)
    if stamp.exists() and stamp.read_text() == digest:
        runner.record(Outcome("build", Verdict.PASSED, remark="that of an earlier call is up to date"))
    elif not _install(runner, folder, architecture=gpu.split()[-1]):
        return None
    if not runner.run(Step("cuda-build", [sys.executable, "-c", PROVE_KERNELS, str(folder / "site")])):
        stamp.unlink(missing_ok=True)
        return None
    stamp.write_text(digest)
    return gpu


def _digest_of_inputs(gpu: str) -> str:
    """The Python sources are not among them, since the steps import those from the checkout."""
    files = [ROOT / "setup.py", *(ROOT / "csrc").rglob("*"), *BUILD_WHEELS.glob("*"), *RUN_WHEELS.glob("*")]
    digest = hashlib.sha256(f"{gpu} {sys.version}".encode())
    for path in sorted(filter(Path.is_file, files)):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()


def _install(runner: Runner, folder: Path, architecture: str) -> bool:
    if not any(RUN_WHEELS.glob("*.whl")):
        problem = f"{RUN_WHEELS} has no wheels; run `scripts/check-gpu --prepare` where there is a network"
        runner.record(Outcome("build", Verdict.FAILED, problems=[problem]))
        return False
    if folder.exists():
        shutil.rmtree(folder)

    def pip(target: str, *what: Path) -> list[str]:
        options = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--no-cache-dir"]
        return [sys.executable, "-m", "pip", "install", *options, "--target", str(folder / target), *map(str, what)]

    for_building = {"PYTHONPATH": str(folder / "tools"), "TORCH_CUDA_ARCH_LIST": architecture}
    return runner.run(
        Step("build-tools", pip("tools", *BUILD_WHEELS.glob("*.whl"))),
        Step("peers", pip("site", *RUN_WHEELS.glob("*.whl"))),
    ) and runner.run(Step("build", pip("site", ROOT), for_building))
