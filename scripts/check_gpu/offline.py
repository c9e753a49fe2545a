"""What is carried to a GPU machine that has no network."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from check_gpu import ROOT

OFFLINE = ROOT / ".offline"
BUILD_WHEELS, RUN_WHEELS, DATA = OFFLINE / "build", OFFLINE / "run", OFFLINE / "data"
MOST_MIB = 56  # with the checkout, that stays under 64

# docs/testing.md lists what the machine must have itself.
FOR_BUILDING = ["pythran==0.18.1", "pybind11>=2.13", "setuptools>=77"]
FOR_THE_ENGINE = [
    "hotcoco>=1.3",
    "docstring-parser>=0.16",
    "lxml>=5",
    "msgspec>=0.19",
    "joblib>=1.3",
    "cloudpickle",
    "filelock>=3.30",
]
PEERS = ["mmdet==3.3.0", "mmcv-lite==2.1.0", "mmengine==0.10.7", "pixeltable-yolox==0.4.3", "ultralytics==8.4.190"]
FOR_THE_PEERS = [
    "addict",
    "loguru",
    "platformdirs",
    "pycocotools",
    "shapely",
    "termcolor",
    "terminaltables",
    "ultralytics-thop",
    "yapf",
]
CROWDED = "nuclei/annotations/instances_crowded.json"


def real_data() -> Path:
    return Path(os.environ.get("FASTDET_DATA", ROOT.parent / "shared" / "data")).resolve()


def prepare(python_version: str, machine: str) -> None:
    if not (real_data() / CROWDED).exists():
        sys.exit(f"{real_data() / CROWDED} is missing; set FASTDET_DATA to the folder of real data")
    if OFFLINE.exists():
        shutil.rmtree(OFFLINE)  # two versions of one wheel would stop the install
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    download += ["--python-version", python_version]
    download += [f"--platform={tag}_{machine}" for tag in ("manylinux2014", "manylinux_2_17", "manylinux_2_28")]
    for folder, names in (BUILD_WHEELS, FOR_BUILDING), (RUN_WHEELS, [*FOR_THE_ENGINE, *PEERS, *FOR_THE_PEERS]):
        if subprocess.run([*download, "--dest", str(folder), *names]).returncode:
            sys.exit(f"pip could not fetch the wheels for Python {python_version} on {machine}")
    _copy_data(real_data())
    mib = sum(path.stat().st_size for path in OFFLINE.rglob("*") if path.is_file()) / 2**20
    if mib > MOST_MIB:
        sys.exit(f"{OFFLINE} takes {mib:.0f} MiB, over its limit of {MOST_MIB}; carry less in {__file__}")
    print(f"{OFFLINE} takes {mib:.0f} MiB; copy it with the checkout")


def _copy_data(source: Path) -> None:
    crowded = json.loads((source / CROWDED).read_bytes())["images"]
    files = [source / CROWDED, *(source / "nuclei" / "images" / image["file_name"] for image in crowded)]
    files += [path for name in ("yolox_nano", "coco_photos") for path in (source / name).rglob("*") if path.is_file()]
    for path in files:
        copy = DATA / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)  # not its permissions: a read-only copy could not be replaced
