"""All native code that a Mac builds compiles for one, against the macOS headers that zig ships."""

import importlib
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.gpu.tools import missing_tool

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]
NOT_ON_A_MAC = (ROOT / "csrc/gpu/cuda", ROOT / "csrc/cpu/kernels/avx2")
SOURCES = sorted(
    path
    for path in (ROOT / "csrc").rglob("*")
    if path.suffix in (".cpp", ".mm") and not any(map(path.is_relative_to, NOT_ON_A_MAC))
)
OPTIONS = (
    *("-target", "aarch64-macos.13.0", "-mcpu=apple_m1", "-std=c++20", "-O0", "-g0"),
    *("-Wall", "-Wextra", "-Werror", "-ffp-contract=off"),
    *("-DCOLIBRI_HAS_METAL", "-DCOLIBRI_ISA=portable", '-DCOLIBRI_ISA_NAME="portable"'),
    *("-I", ROOT / "csrc", "-I", ROOT),
)
OBJECTIVE_CPP_OPTIONS = ("-fobjc-arc", "-I", ROOT / "tests/gpu/standin/include")
ARM64_MACH_O = bytes.fromhex("cffaedfe 0c000001")  # the magic number, then the CPU type


def require_package(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        missing_tool(f"the {name} package is not installed")


def compile_for_macos(source, output):
    require_package("ziglang")
    command = [sys.executable, "-m", "ziglang", "c++", *OPTIONS]
    # This machine's Python headers stand in for a Mac's: both describe a 64-bit POSIX system.
    command += ["-isystem", sysconfig.get_path("include")]
    command += ["-isystem", require_package("nanobind").include_dir()]
    if source.suffix == ".mm":
        command += OBJECTIVE_CPP_OPTIONS
    return subprocess.run([*command, "-c", source, "-o", output], capture_output=True, text=True)


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_a_source_compiles(source, tmp_path):
    run = compile_for_macos(source, tmp_path / "object.o")
    assert run.returncode == 0, run.stderr
    assert (tmp_path / "object.o").read_bytes().startswith(ARM64_MACH_O)


def test_the_metal_host_is_among_the_sources():
    assert any(source.suffix == ".mm" for source in SOURCES)


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("posix_fadvise(0, 0, 0, 0);", "undeclared identifier 'posix_fadvise'"),
        ("fcntl(0, F_SETFL, O_DIRECT);", "undeclared identifier 'O_DIRECT'"),
        ("int unused = F_NOCACHE;", "unused variable 'unused'"),
    ],
)
def test_a_linux_call_or_a_warning_is_rejected(tmp_path, statement, reason):
    source = tmp_path / "planted.cpp"
    source.write_text(f"#include <fcntl.h>\nvoid planted() {{ {statement} }}\n")
    run = compile_for_macos(source, tmp_path / "object.o")
    assert run.returncode != 0
    assert reason in run.stderr
