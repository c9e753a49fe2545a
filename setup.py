"""Finds the compilers, and hands csrc/ to CMake."""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path(__file__).resolve().parent / "csrc"
# Code for x.y also runs on x.z from y up, but not on a Jetson. Any other GPU has its driver compile the PTX of an
# architecture no newer than itself, so the oldest one's is there for all, and the newest one's for those to come.
DEFAULT_ARCHITECTURES = ("7.5", "8.0", "8.6", "9.0", "10.0", "12.0")
OLDEST_CUDA = 12
TOOLKITS = Path("/usr/local")  # where NVIDIA's installers put each version
COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute
CUDA_ALLOWED = os.environ.get("FASTDET_CUDA") != "0" and sys.platform == "linux"


def source_hash() -> str:
    """Lets the tests notice an extension that is older than csrc/."""
    sources = sorted(path for path in CSRC.rglob("*") if path.suffix in {".h", ".cpp", ".cu", ".txt"})
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


class Machine(NamedTuple):
    """What the NVIDIA driver says."""

    cuda: int | None = None  # the newest major version that it runs; None without a driver
    gpus: tuple[str, ...] = ()  # their compute capabilities, such as "8.6"


def ask_driver(library: str = "libcuda.so.1") -> Machine:
    try:
        driver = ctypes.CDLL(library)
    except OSError:
        return Machine()
    version, count, device, major, minor = (ctypes.c_int() for _ in range(5))
    if driver.cuDriverGetVersion(ctypes.byref(version)):  # the toolkit's stub, which is only for linking
        return Machine()
    gpus = []
    if not (driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))):
        for index in range(count.value):
            if not (
                driver.cuDeviceGet(ctypes.byref(device), index)
                or driver.cuDeviceGetAttribute(ctypes.byref(major), COMPUTE_CAPABILITY_MAJOR, device)
                or driver.cuDeviceGetAttribute(ctypes.byref(minor), COMPUTE_CAPABILITY_MINOR, device)
            ):
                gpus.append(f"{major.value}.{minor.value}")
    return Machine(version.value // 1000, tuple(gpus))


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout


def major_version(nvcc: str) -> int:
    return int(re.findall(r"release (\d+)\.", output_of(nvcc, "--version"))[0])


def known_architectures(nvcc: str) -> list[str]:
    """Oldest first."""
    codes = re.findall(r"\bsm_(\d+)(\d)\b", output_of(nvcc, "--list-gpu-code"))
    return sorted((f"{major}.{minor}" for major, minor in codes), key=float)


def why_unfit(nvcc: str, machine: Machine) -> str | None:
    """Say why this compiler's kernels could not run on this machine."""
    version = major_version(nvcc)
    if version < OLDEST_CUDA:
        return f"{nvcc} is older than CUDA {OLDEST_CUDA}"
    if machine.cuda and version > machine.cuda:
        return f"{nvcc} is of CUDA {version}, but the driver runs only CUDA {machine.cuda}"
    oldest = known_architectures(nvcc)[0]
    if too_old := [gpu for gpu in machine.gpus if float(gpu) < float(oldest)]:
        return f"{nvcc} compiles for GPUs from {oldest} up, but one here is {too_old[0]}"
    return None


def find_nvcc(machine: Machine) -> str | None:
    """CUDA_HOME is obeyed. Otherwise, a compiler that fits the machine goes before one that does not."""

    def compilers_in(*homes: object) -> list[str]:
        return [nvcc for home in homes if home and (nvcc := shutil.which(f"{home}/bin/nvcc"))]

    if chosen := compilers_in(os.environ.get("CUDA_HOME")):
        return chosen[0]
    found = [*filter(None, [shutil.which("nvcc")]), *compilers_in(*(f"{folder}/nvidia/cu13" for folder in sys.path))]
    # Toolkits that are not on PATH count only for a machine with a driver.
    others = compilers_in(*sorted(TOOLKITS.glob("cuda-*"), reverse=True)) if machine.cuda else []
    fitting = (nvcc for nvcc in found + others if not why_unfit(nvcc, machine))
    return next(fitting, found[0] if found else None)


def architectures(nvcc: str, machine: Machine) -> list[str]:
    if asked := os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split():
        if not all(re.fullmatch(r"\d+\.\d[af]?(\+PTX)?", name) for name in asked):
            sys.exit(f"TORCH_CUDA_ARCH_LIST is {asked}; give numbers, such as '8.6;9.0+PTX'")
        return asked
    names = [name for name in known_architectures(nvcc) if name in (*DEFAULT_ARCHITECTURES, *machine.gpus)]
    return [f"{name}+PTX" if name in (names[0], names[-1]) else name for name in names]


def cuda_settings(nvcc: str, machine: Machine) -> dict[str, object]:
    if major_version(nvcc) < OLDEST_CUDA:
        sys.exit(f"{why_unfit(nvcc, machine)}; set CUDA_HOME to a newer toolkit, or FASTDET_CUDA=0 to do without")
    if reason := why_unfit(nvcc, machine):  # not an error: the build may be for another machine
        warnings.warn(
            f"{reason}. That GPU will run fastdet's slower reference; to avoid it, set CUDA_HOME to an older toolkit",
            stacklevel=1,
        )
    names = architectures(nvcc, machine)
    targets = []
    for name in names:
        number = name.removesuffix("+PTX").replace(".", "")
        targets.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if name.endswith("+PTX"):
            targets.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    # nvcc may be a wrapper script, so ask it where it lives. Its wheel has lib/ but names lib64/.
    plan = output_of(nvcc, "--dryrun", "any.o")
    folders = re.findall(r'-L([^"\s]+)', plan) + [f"{top}/lib" for top in re.findall(r"TOP=(.+)", plan)]
    runtimes = (Path(folder, "libcudart_static.a") for folder in folders)
    return {
        "NVCC": nvcc,
        "NVCC_TARGETS": ";".join(targets),
        "CUDA_TARGET_NAMES": " ".join(names),
        "CUDART_STATIC": next(filter(Path.exists, runtimes), "cudart_static"),
    }


def package_folder(name: str) -> Path:
    spec = find_spec(name)
    if spec is None or spec.origin is None:
        sys.exit(f"building needs {name}; see build-system.requires in pyproject.toml")
    return Path(spec.origin).parent


class CMakeBuild(build_ext):  # type: ignore[misc]
    def build_extension(self, extension: Extension) -> None:
        machine = ask_driver() if CUDA_ALLOWED else Machine()
        nvcc = find_nvcc(machine) if CUDA_ALLOWED else None
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(extension.name)).resolve().parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": package_folder("pybind11") / "share/cmake/pybind11",
            "XSIMD_INCLUDE_DIR": package_folder("pythran"),
            "SOURCE_HASH": source_hash(),
            **(cuda_settings(nvcc, machine) if nvcc else {}),
        }
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        # --fresh: the cache of an earlier install points into a build environment that is gone.
        subprocess.run(["cmake", "--fresh", "-GNinja", "-S", str(CSRC), "-B", self.build_temp, *defines], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


def needs_toolkit(machine: Machine) -> bool:
    """NVIDIA's wheels have an nvcc only from CUDA 13."""
    return (machine.cuda or 0) >= 13 and not find_nvcc(machine)


if __name__ == "__main__":
    setup(
        ext_modules=[Extension("fastdet._C", sources=[])],
        cmdclass={"build_ext": CMakeBuild},
        setup_requires=["cuda-toolkit[nvcc,cccl]==13.0.*"] if CUDA_ALLOWED and needs_toolkit(ask_driver()) else [],
    )
