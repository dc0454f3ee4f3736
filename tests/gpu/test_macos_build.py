"""All native code that a Mac builds compiles for one, against the macOS headers that zig ships."""

import importlib
import subprocess
import sys
import sysconfig

import pytest

from tests.arm.sources import ROOT, Unit, cpu_units
from tests.gpu.tools import missing_tool

pytestmark = pytest.mark.slow

# A Mac builds nothing of the first two folders, and of the others what `cpu_units` lists.
LEFT_OUT = [ROOT / "csrc" / folder for folder in ("gpu/cuda", "gpu/vulkan", "cpu", "core")]
# Every Mac has dot products, so a file that several sets share has one text there. It is compiled
# with the last of them, and tests/arm compiles it with each.
UNITS = list({unit.source: unit for unit in cpu_units()}.values()) + [
    Unit(path)
    for path in sorted((ROOT / "csrc").rglob("*"))
    if path.suffix in (".cpp", ".mm") and not any(map(path.is_relative_to, LEFT_OUT))
]
# CMake compiles these ten at a time, which spares most of the time that standard headers take.
JOINED = [unit for unit in UNITS if unit.source.parent.parent.name == "csrc"]
BATCHES = [JOINED[first : first + 10] for first in range(0, len(JOINED), 10)]
BATCHES += [[unit] for unit in UNITS if unit not in JOINED]
OPTIONS = (
    *("-target", "aarch64-macos.13.0", "-std=c++20", "-O0", "-g0"),
    *("-Wall", "-Wextra", "-Werror", "-ffp-contract=off", "-DCOLIBRI_HAS_METAL"),
    *("-I", ROOT / "csrc", "-I", ROOT),
)
OBJECTIVE_CPP_OPTIONS = ("-fobjc-arc", "-I", ROOT / "tests/gpu/standin/include")
ARM64_MACH_O = bytes.fromhex("cffaedfe 0c000001")  # the magic number, then the CPU type


def require_package(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        missing_tool(f"the {name} package is not installed")


def zig_options(unit):
    """Zig takes the features of -march only as additions to a processor."""
    architectures = [option for option in unit.options if option.startswith("-march=")]
    features = [feature for option in architectures for feature in option.split("+")[1:]]
    others = [option for option in unit.options if option not in architectures]
    return ["+".join(["-mcpu=apple_m1", *features]), *others]


def compile_for_macos(unit, output):
    require_package("ziglang")
    command = [sys.executable, "-m", "ziglang", "c++", *OPTIONS, *zig_options(unit)]
    # This machine's Python headers stand in for a Mac's: both describe a 64-bit POSIX system.
    command += ["-isystem", sysconfig.get_path("include")]
    command += ["-isystem", require_package("nanobind").include_dir()]
    if unit.source.suffix == ".mm":
        command += OBJECTIVE_CPP_OPTIONS
    command += ["-c", unit.source, "-o", output]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("batch", BATCHES, ids=lambda batch: str(batch[0]))
def test_the_sources_compile(batch, tmp_path):
    joined = tmp_path / batch[0].source.name
    joined.write_text("".join(f'#include "{unit.source}"\n' for unit in batch))
    run = compile_for_macos(batch[0]._replace(source=joined), tmp_path / "object.o")
    assert run.returncode == 0, run.stderr
    assert (tmp_path / "object.o").read_bytes().startswith(ARM64_MACH_O)


def test_the_metal_host_and_the_neon_kernels_are_among_the_sources():
    assert {unit.source.parent.name for unit in UNITS} >= {
        "metal",
        "arm",
        "neon",
        "dotprod",
        "i8mm",
    }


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
    run = compile_for_macos(Unit(source), tmp_path / "object.o")
    assert run.returncode != 0
    assert reason in run.stderr
