import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from colibri_py.runtime.backend import Backend
from tests.arm.remote import RemoteBackend, keep_arguments
from tests.arm.sources import FLAGS, ROOT, Unit, cpu_units
from tests.gpu.tools import missing_tool, require_program

# Clang, as on a Mac, with the options of CMakeLists.txt.
OPTIONS = (
    *("--target=aarch64-linux-gnu", "-std=c++20", "-O2", "-Wall", "-Wextra", "-Werror"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    *("-I", ROOT / "csrc", "-I", ROOT),
)


def run_compiler(*arguments):
    command = [require_program("clang++-19"), *OPTIONS, *arguments]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    return run.stdout.strip()


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    require_program("ld.lld-19")
    if not Path(run_compiler("-print-file-name=libstdc++.a")).is_absolute():
        missing_tool("libstdc++-12-dev-arm64-cross is not installed")
    folder = tmp_path_factory.mktemp("arm")
    units = [Unit(ROOT / "tests/arm/driver.cpp"), *cpu_units()]
    objects = [folder / f"{number}.o" for number in range(len(units))]

    def precompile(instruction_set):
        """Most of a file's time would go on the standard headers."""
        header = "kernels/kernels.h" if instruction_set else "instruction_sets.h"
        unit = Unit(ROOT / "csrc/cpu" / header, instruction_set)
        output = folder / f"{instruction_set}.pch"
        as_header = ("-fpch-instantiate-templates", "-x", "c++-header")
        run_compiler(*unit.options, *as_header, unit.source, "-o", output)

    def compile_unit(unit, output):
        header = folder / f"{unit.instruction_set}.pch"
        run_compiler(*unit.options, "-include-pch", header, "-c", unit.source, "-o", output)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(precompile, [None, *FLAGS]))
        list(pool.map(compile_unit, units, objects))
    run_compiler("-static", "-fuse-ld=lld-19", "-pthread", *objects, "-o", folder / "driver")
    return folder / "driver"


@pytest.fixture(scope="session")
def emulate(request):
    """Gives the command that runs the driver on one of qemu's processors."""
    qemu = require_program("qemu-aarch64")
    driver = request.getfixturevalue("driver")
    return lambda processor: [qemu, "-cpu", processor, driver]


@pytest.fixture
def start_remote(emulate, monkeypatch):
    keep_arguments(monkeypatch)
    with ExitStack() as stack:

        def start(processor, instruction_set, *, exact):
            arithmetic = "exact" if exact else "fast"
            remote = RemoteBackend([*emulate(processor), instruction_set, arithmetic, "2"])
            stack.callback(remote.close)
            return remote

        yield start


@pytest.fixture
def arm_backend(start_remote):
    def make(processor, instruction_set, *, exact):
        return Backend("cpu", start_remote(processor, instruction_set, exact=exact), exact=exact)

    return make
