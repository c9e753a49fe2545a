"""Finds the compilers, and hands csrc/ to CMake."""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path(__file__).resolve().parent / "csrc"
# Code for x.0 also runs on x.y; later generations compile the last one's PTX.
DEFAULT_ARCHITECTURES = ("7.5", "8.0", "9.0", "10.0", "12.0")
CUDA_ALLOWED = os.environ.get("FASTDET_CUDA") != "0" and sys.platform == "linux"


def source_hash() -> str:
    """Lets the tests notice an extension that is older than csrc/."""
    sources = sorted(path for path in CSRC.rglob("*") if path.suffix in {".h", ".cpp", ".cu", ".txt"})
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def find_nvcc() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), *(f"{folder}/nvidia/cu13" for folder in sys.path)]
    chosen, *from_wheels = (home and shutil.which(f"{home}/bin/nvcc") for home in homes)
    return chosen or shutil.which("nvcc") or next(filter(None, from_wheels), None)


def driver_runs_cuda_13() -> bool:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return False
    return version.value >= 13000


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout


def architectures(nvcc: str) -> list[str]:
    if asked := os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split():
        if not all(re.fullmatch(r"\d+\.\d[af]?(\+PTX)?", name) for name in asked):
            sys.exit(f"TORCH_CUDA_ARCH_LIST is {asked}; give numbers, such as '8.6;9.0+PTX'")
        return asked
    known = output_of(nvcc, "--list-gpu-code").split()
    *others, last = (name for name in DEFAULT_ARCHITECTURES if f"sm_{name.replace('.', '')}" in known)
    return [*others, f"{last}+PTX"]


def cuda_settings(nvcc: str) -> dict[str, object]:
    if not re.search(r"release 1[2-9]\.", output_of(nvcc, "--version")):
        sys.exit(f"{nvcc} is older than CUDA 12; set CUDA_HOME to a newer toolkit, or FASTDET_CUDA=0 to do without")
    names = architectures(nvcc)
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
        nvcc = find_nvcc() if CUDA_ALLOWED else None
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(extension.name)).resolve().parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": package_folder("pybind11") / "share/cmake/pybind11",
            "XSIMD_INCLUDE_DIR": package_folder("pythran"),
            "SOURCE_HASH": source_hash(),
            **(cuda_settings(nvcc) if nvcc else {}),
        }
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        # --fresh: the cache of an earlier install points into a build environment that is gone.
        subprocess.run(["cmake", "--fresh", "-GNinja", "-S", str(CSRC), "-B", self.build_temp, *defines], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


needs_toolkit = CUDA_ALLOWED and not find_nvcc() and driver_runs_cuda_13()
setup(
    ext_modules=[Extension("fastdet._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    setup_requires=["cuda-toolkit[nvcc,cccl]==13.0.*"] if needs_toolkit else [],
)
