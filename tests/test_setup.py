"""The build's choice of compiler and architectures, with stand-ins for nvcc and the driver."""

import sys

import pytest

import setup
from setup import Machine
from tests import stub_driver

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA is built only on Linux")

CODES = {
    "11.8": "35 50 60 70 75 80 86 87 89 90",
    "12.2": "50 60 70 72 75 80 86 87 89 90",
    "13.0": "75 80 86 87 88 89 90 100 110 103 120 121",
}


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """`toolkit(version)` installs one, off PATH, and gives its nvcc."""
    for name in "CUDA_HOME", "TORCH_CUDA_ARCH_LIST":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "cuda-13.0" / "bin"))
    monkeypatch.setattr(setup, "TOOLKITS", tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if not folder.endswith("-packages")])

    def install(version):
        nvcc = tmp_path / f"cuda-{version}" / "bin" / "nvcc"
        nvcc.parent.mkdir(parents=True)
        codes = " ".join(f"sm_{code}" for code in CODES[version].split())
        nvcc.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "release {version}," || echo {codes}\n')
        nvcc.chmod(0o755)
        return str(nvcc)

    return install


@pytest.mark.parametrize(
    ("version", "gpus", "expected"),
    [
        ("13.0", (), "7.5+PTX 8.0 8.6 9.0 10.0 12.0+PTX"),
        ("13.0", ("11.0",), "7.5+PTX 8.0 8.6 9.0 10.0 11.0 12.0+PTX"),
        ("13.0", ("8.9", "9.0", "8.9", "12.1"), "7.5+PTX 8.0 8.6 8.9 9.0 10.0 12.0 12.1+PTX"),
        ("12.2", ("8.7",), "7.5+PTX 8.0 8.6 8.7 9.0+PTX"),
        ("12.2", ("7.0",), "7.0+PTX 7.5 8.0 8.6 9.0+PTX"),
        ("12.2", ("12.0",), "7.5+PTX 8.0 8.6 9.0+PTX"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_default_architectures(toolkit, version, gpus, expected):
    assert setup.cuda_settings(toolkit(version), Machine(13, gpus))["CUDA_TARGET_NAMES"] == expected


def test_a_list_of_architectures_is_obeyed(toolkit, monkeypatch):
    nvcc = toolkit("13.0")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.6;9.0+PTX")
    assert setup.cuda_settings(nvcc, Machine(13, ("12.0",)))["NVCC_TARGETS"].split(";") == [
        "-gencode=arch=compute_86,code=sm_86",
        "-gencode=arch=compute_90,code=sm_90",
        "-gencode=arch=compute_90,code=compute_90",
    ]
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "Ampere")
    with pytest.raises(SystemExit, match="give numbers"):
        setup.cuda_settings(nvcc, Machine())


@pytest.mark.parametrize(
    ("machine", "cause"),
    [(Machine(12, ("8.0",)), "the driver runs only CUDA 12"), (Machine(13, ("7.0",)), "one here is 7.0")],
)
def test_a_compiler_that_is_too_new_is_avoided_or_named(toolkit, monkeypatch, machine, cause):
    on_path, _ = toolkit("13.0"), toolkit("11.8")
    assert setup.find_nvcc(machine) == on_path
    with pytest.warns(UserWarning, match=f"{cause}.*set CUDA_HOME"):
        setup.cuda_settings(on_path, machine)
    fitting = toolkit("12.2")
    assert setup.find_nvcc(machine) == fitting
    assert setup.find_nvcc(Machine(13, ("8.0",))) == on_path
    monkeypatch.setenv("CUDA_HOME", on_path.removesuffix("/bin/nvcc"))
    assert setup.find_nvcc(machine) == on_path


def test_a_compiler_that_is_too_old_is_refused(toolkit):
    with pytest.raises(SystemExit, match="older than CUDA 12; set CUDA_HOME"):
        setup.cuda_settings(toolkit("11.8"), Machine())


def test_a_toolkit_is_fetched_only_for_a_driver_that_runs_it(toolkit):
    assert [setup.needs_toolkit(Machine(cuda)) for cuda in (None, 12, 13)] == [False, False, True]
    toolkit("12.2")
    assert not setup.needs_toolkit(Machine(13))


def test_the_driver_is_asked_for_its_version_and_gpus(tmp_path):
    assert setup.ask_driver(str(tmp_path / "libcuda.so.1")) == Machine()
    assert setup.ask_driver(str(stub_driver.build(tmp_path, 12040))) == Machine(12, ("8.7", "11.0"))
