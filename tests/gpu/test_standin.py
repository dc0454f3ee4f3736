"""The stand-in framework catches hosts that misuse Metal, and our host gets past it."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.tools import require_program

ROOT = Path(__file__).resolve().parents[2]
STANDIN = ROOT / "tests/gpu/standin"
CHECKS = STANDIN / "checks"
FLAGS = ["-std=c++20", "-fPIC", "-pthread", "-ffunction-sections"]
INCLUDES = [f"-I{ROOT / 'csrc'}", f"-I{STANDIN / 'include'}", f"-I{STANDIN / 'system'}"]

HOST_CASES = re.findall(r"^ +CASE\((\w+)\)", (CHECKS / "host.cpp").read_text(), re.MULTILINE)
PLANTED = {
    "read_before_wait": "failed: first_word(host.out) == 42",
    "no_use_resource": "cb_read_through touched memory that is not its own",
    "write_to_read_resource": "cb_write_through touched memory that is not its own",
    "write_to_const_binding": "cb_write_through touched memory that is not its own",
    "released_resource": "passed to useResource: was released",
    "unbound_index": "cb_add has nothing bound at index 1",
    "short_arguments": "cb_add needs 8 bytes at index 0, got 4",
    "long_arguments": "less than 4 KB",
    "misaligned_offset": "aligned to 4 at index 1",
    "misaligned_copy": "not in whole words",
    "index_31": "indices end at 30",
    "empty_buffer": "nil buffer",
    "oversized_buffer": "contents was sent to nil",
    "unknown_kernel": "nil function",
    "empty_grid": "empty grid",
    "too_many_threads": "maxTotalThreadsPerThreadgroup",
    "threads_not_asked_for": "maxTotalThreadsPerThreadgroup",
    "not_resident": "no residency set has wired",
    "set_not_committed": "no residency set has wired",
    "set_on_an_old_system": "macOS before 15",
    "beyond_the_working_set": "ErrorOutOfMemory",
    "too_long": "ErrorImpactingInteractivity",
    "two_encoders": "second encoder",
    "commit_while_encoding": "committed before endEncoding",
    "encoder_never_ended": "released without endEncoding",
    "encode_after_end": "used after endEncoding",
    "commit_twice": "committed twice",
    "wait_without_commit": "never committed",
    "full_queue": "queue is full",
    "no_pool": "autoreleased with no pool",
    "fast_math": "fast math",
    "source_outside_the_subset": "address space",
}

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"),
    reason="the stand-in runs on Linux on x86-64",
)


def compile_together(compiler, sources, unit):
    """One translation unit for all the sources, so that the standard headers are read once."""
    unit.write_text("".join(f'#include "{source}"\n' for source in sources))
    output = Path(f"{unit}.o")
    subprocess.run([*compiler, *FLAGS, *INCLUDES, "-c", unit, "-o", output], check=True)
    return output


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A folder with the stand-in's library, its tools, and the programs `planted` and `host`."""
    folder = tmp_path_factory.mktemp("standin")
    objc = [require_program("clang++-19"), "-fobjc-runtime=objfw", "-fobjc-arc"]
    cxx = [require_program("c++"), f'-DSTANDIN_PYTHON="{sys.executable}"', '-DSTANDIN_SANITIZE=""']
    (folder / "tests").symlink_to(ROOT / "tests")

    library = folder / "libcolibri_standin.so"
    plain = [*sorted(STANDIN.glob("*.cpp")), *sorted(ROOT.glob("tests/gpu/emulator/*.cpp"))]
    objects = [
        compile_together(cxx, plain, folder / "standin.cpp"),
        compile_together(objc, sorted(STANDIN.glob("*.mm")), folder / "standin.mm"),
    ]
    subprocess.run([*cxx, "-shared", *objects, "-ldl", "-o", library], check=True)

    kernels = folder / "kernels.cpp"
    embed = [sys.executable, ROOT / "cmake/translate_metal.py", "embed"]
    subprocess.run([*embed, CHECKS / "kernels.metal", kernels], check=True)
    host = [
        *sorted(ROOT.glob("csrc/gpu/metal/*.mm")),
        ROOT / "csrc/core/buffer.cpp",
        ROOT / "csrc/gpu/pacer.cpp",
    ]
    programs = {"planted": [CHECKS / "planted.mm"], "host": [*host, CHECKS / "host.cpp"]}
    for name, sources in programs.items():
        program = compile_together(objc, [kernels, *sources], folder / f"{name}.mm")
        # Dropping unused functions spares us the weight formats, which buffer.cpp refers to.
        link = [*cxx, "-pthread", "-Wl,--gc-sections", program, library]
        subprocess.run([*link, "-o", folder / name], check=True)
    return folder


def run(built, program, case, **variables):
    environment = {"PATH": os.environ["PATH"], "XDG_CACHE_HOME": str(built / "cache"), **variables}
    command = [built / program, case]
    return subprocess.run(
        command, env=environment, cwd=built, capture_output=True, text=True, timeout=120
    )


@pytest.mark.parametrize("case", ["correct", "correct_indirect", "correct_threads"])
def test_a_correct_host_passes(built, case):
    result = run(built, "planted", case)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(("case", "complaint"), PLANTED.items(), ids=PLANTED)
def test_a_planted_error_is_caught(built, case, complaint):
    result = run(built, "planted", case)
    assert result.returncode != 0
    assert complaint in result.stderr


@pytest.mark.parametrize("case", HOST_CASES)
def test_the_real_host(built, case):
    result = run(built, "host", case)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_library_is_compiled_once(built):
    assert run(built, "planted", "correct").returncode == 0
    assert run(built, "planted", "correct", PATH="").returncode == 0  # no compiler is in reach
    assert [file.suffix for file in (built / "cache/colibri/metal-standin").iterdir()] == [".so"]


def test_a_missing_compiler_is_named(built, tmp_path):
    result = run(built, "planted", "correct", PATH="", XDG_CACHE_HOME=str(tmp_path))
    assert result.returncode == 1
    assert "clang-19" in result.stderr
    assert "Traceback" not in result.stderr
    assert list((tmp_path / "colibri/metal-standin").iterdir()) == []
