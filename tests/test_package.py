"""The installed extension, and what importing it does."""

import hashlib
import os
import platform
import re
import subprocess
import sys

import pytest

from fastdet.backends import extension
from tests.emulator.build import CSRC


def run_python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


def test_the_extension_was_built_from_these_sources():
    sources = sorted(path for path in CSRC.rglob("*") if path.suffix in {".h", ".cpp", ".cu", ".txt"})
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    assert extension.source_hash == digest, "csrc/ has changed; run `pip install .` again"


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="reads x86 ELF")
def test_wide_instructions_stay_in_their_own_namespace():
    # A function that two instruction sets share would be merged by the linker, and crash an older processor.
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", extension.__file__], text=True)
    functions = re.findall(r"^[0-9a-f]+ <(\S+)>:\n(.*?)\n\n", listing, flags=re.MULTILINE | re.DOTALL)
    for pattern, owners in (r"\tv\w+ .*%[xyz]mm", "avx2|avx512"), (r"%zmm|%k[0-7]", "avx512"):
        users = [name for name, code in functions if re.search(pattern, code)]
        assert users
        assert [name for name in users if not re.search(owners, name)] == []


def test_importing_loads_no_more_than_torch_and_fastdet_isa_chooses_the_kernels():
    code = """if True:
        import sys, torch
        before = set(sys.modules)
        import fastdet
        new = {name.partition(".")[0] for name in set(sys.modules) - before} - set(sys.stdlib_module_names)
        print(fastdet.active_backends()["cpu"], *sorted(new - {"torch"}))"""
    assert run_python(code, FASTDET_ISA="baseline").stdout.split() == ["baseline", "fastdet"]


def test_an_instruction_set_that_cannot_run_is_refused():
    assert (
        "FASTDET_ISA is 'mmx', but this processor runs only" in run_python("import fastdet", FASTDET_ISA="mmx").stderr
    )
