"""The emulator runs right kernels rightly and catches planted faults, under both sanitizers."""

import os
import platform
import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.gpu.emulator.compile_library import HERE, TRANSLATOR, compile_library, compiler

SANITIZERS = "address,undefined"
START = np.arange(128.0).reshape(2, 64)  # [group, thread]
both_orders = pytest.mark.parametrize("order", ["forward", "reversed"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the emulator needs Linux on x86-64")
    command = compiler(SANITIZERS)
    if shutil.which(command[0]) is None:
        required = os.environ.get("COLIBRI_REQUIRE_GPU_TOOLS") == "1"
        (pytest.fail if required else pytest.skip)(f"{command[0]} is not installed")
    folder = tmp_path_factory.mktemp("emulator")
    emulator, kernels, program = folder / "emulator.so", folder / "kernels.so", folder / "run"
    command.append("-std=c++20")
    subprocess.run(
        [*command, "-shared", "-fPIC", HERE / "emulator.cpp", "-o", emulator], check=True
    )
    compile_library(HERE / "planted/kernels.metal", kernels, emulator, SANITIZERS)
    subprocess.run(
        [*command, HERE / "planted/run.cpp", kernels, emulator, "-o", program], check=True
    )

    def run(kernel, order="forward"):
        # Without the settings of a sanitizer that this process may itself be running under.
        environment = {"ASAN_OPTIONS": "detect_leaks=0"}
        return subprocess.run(
            [program, kernel, order], capture_output=True, text=True, timeout=60, env=environment
        )

    return run


@pytest.fixture(scope="module")
def translator():
    return runpy.run_path(str(TRANSLATOR))


def values(result):
    assert (result.returncode, result.stderr) == (0, "")
    return np.array(result.stdout.split(), dtype=float).reshape(START.shape)


@both_orders
def test_a_barrier_shares_threadgroup_memory(run, order):
    np.testing.assert_array_equal(values(run("cb_mirror", order)), START[:, ::-1])


@both_orders
def test_shuffles_read_the_right_lanes(run, order):
    lanes = np.arange(32)
    below = np.where(lanes < 2, lanes, lanes - 2)
    expected = START.copy()
    expected[:, :32] = START[:, lanes ^ 5] + 100 * START[:, below] + 10000 * START[:, [7]]
    np.testing.assert_array_equal(values(run("cb_shuffles", order)), expected)


@both_orders
def test_simdgroup_matrices_multiply(run, order):
    matrices = START.reshape(2, 8, 8)
    expected = matrices @ matrices.swapaxes(1, 2) + 1
    np.testing.assert_array_equal(values(run("cb_matrix_square", order)), expected.reshape(2, 64))


def test_floats_flush_and_halves_round_once(run):
    flushed, subnormal, fused = values(run("cb_rounding"))[0, :3]
    assert flushed == 0
    assert subnormal == 3 * 2.0**-24
    assert fused == 2050  # 2049 + 2^-24, which by way of a float would tie and go to 2048


@pytest.mark.parametrize(("order", "early"), [("forward", 0), ("reversed", 1)])
def test_a_missing_barrier_reads_nan_in_every_group(run, order, early):
    simdgroups = values(run("cb_missing_barrier", order)).reshape(2, 2, 32)
    assert np.isnan(simdgroups[:, early]).all()
    assert not np.isnan(simdgroups[:, 1 - early]).any()


def test_reversing_shows_a_dependence_on_order(run):
    assert values(run("cb_last_writer_wins", "forward"))[0, 0] == 127
    assert values(run("cb_last_writer_wins", "reversed"))[0, 0] == 0


@both_orders
@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        ("cb_divergent_shuffle", "but earlier threads reached the shuffle"),
        ("cb_return_before_shuffle", "thread 40 returned"),
        ("cb_return_before_barrier", "reached the barrier"),
        ("cb_missing_lane", "reads lane 32"),
        ("cb_matrix_of_each_lane", "different addresses"),
        ("cb_threadgroup_overflow", "global-buffer-overflow|insufficient space"),
        ("cb_misaligned_vector", "misaligned address"),
    ],
)
def test_a_fault_is_reported_with_its_place(run, kernel, words, order):
    result = run(kernel, order)
    assert result.returncode != 0
    assert re.search(words, result.stderr)
    assert "kernels.metal:" in result.stderr


def test_flattening_includes_a_file_once_and_keeps_line_numbers(translator, tmp_path):
    (tmp_path / "part.h").write_text("shared\n")
    (tmp_path / "root.metal").write_text('#include "part.h"\n#include "part.h"\nlast\n')
    lines = translator["flatten"](tmp_path / "root.metal").splitlines()
    assert lines.count("shared") == 1
    assert lines[lines.index("shared") - 1] == '#line 1 "part.h"'
    assert lines[-2:] == ['#line 3 "root.metal"', "last"]


@pytest.mark.parametrize(
    ("parameter", "body", "words"),
    [
        ("uint id [[thread_position_in_grid]]", "", "cannot translate the parameter"),
        ("device float* out [[buffer(1)]]", "threadgroup float sum;", "declare threadgroup"),
        ("device float* out [[buffer(1)]]", "", r"buffer\(0\) must be"),
    ],
)
def test_the_translator_refuses_what_it_would_get_wrong(translator, parameter, body, words):
    with pytest.raises(translator["TranslationError"], match=f"cb_bad: {words}"):
        translator["to_cuda"](f"kernel void cb_bad({parameter}) {{\n  {body}\n}}\n")
