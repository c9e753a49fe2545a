"""Compiles test builds of the kernels, as libraries that the installed extension can drive."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from fastdet.backends import extension

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CSRC = ROOT / "csrc"
CACHE = ROOT / "build" / "tests"
CXX = os.environ.get("CXX", "g++")

COMMON = ["-std=c++17", "-O2", "-g1", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
EMULATED = ["-DFASTDET_EMULATOR", "-DFASTDET_ISA=cuda", f"-I{HERE}", "-xc++"]
SANITIZERS = {
    None: [],
    "address": ["-O1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"],
    "thread": ["-O1", "-fsanitize=thread"],
}


def emulator(sanitizer=None, csrc=CSRC):
    """The CUDA sources, for the host."""
    flags = [*SANITIZERS[sanitizer], *EMULATED]
    jobs = [(source, flags) for source in [*sorted(csrc.glob("cuda/*.cu")), HERE / "export.cpp"]]
    return _library([*jobs, (HERE / "scheduler.cpp", ["-fcf-protection=none"])], csrc)


def emulated_maths():
    return ctypes.CDLL(str(_library([(HERE / "maths.cpp", EMULATED)], CSRC)))


def cpu_kernels(sanitizer, *target):
    xsimd = find_spec("pythran").submodule_search_locations[0]
    flags = [*SANITIZERS[sanitizer], "-DFASTDET_ISA=test", "-fopenmp", "-isystem", xsimd, *target]
    return _library([(source, flags) for source in [*sorted(CSRC.glob("cpu/*.cpp")), HERE / "export.cpp"]], CSRC)


def load(library):
    address_of = ctypes.CDLL(str(library)).fastdet_backend
    address_of.restype = ctypes.c_void_p
    return extension.Backend.at(address_of())


def runtime_of(name):
    return subprocess.check_output([CXX, f"-print-file-name=lib{name}.so"], text=True).strip()


def _library(jobs, csrc):
    headers = b"".join(path.read_bytes() for path in [*sorted(csrc.rglob("*.h")), *sorted(HERE.glob("*.h"))])

    def compile_one(job):
        source, flags = job
        flags = [*COMMON, "-DFASTDET_SEPARATE_BUFFERS", *flags]
        return _cached([*flags, f"-I{csrc}", "-c", source], headers + source.read_bytes() + repr(flags).encode(), ".o")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, jobs))
    flags = [flag for flag in jobs[0][1] if flag.startswith(("-fsanitize=", "-fopenmp"))]
    return _cached(["-shared", *flags, *objects], repr(objects).encode(), ".so")


def _cached(arguments, key, suffix):
    target = CACHE / (hashlib.sha256(CXX.encode() + key).hexdigest()[:20] + suffix)
    if not target.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:  # an interrupted build leaves nothing behind
            subprocess.run([CXX, *arguments, "-o", f"{folder}/out"], check=True)
            Path(folder, "out").replace(target)
    return target
