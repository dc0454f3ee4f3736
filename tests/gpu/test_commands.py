"""The commands on each GPU backend, as processes."""

import json
import re
from functools import partial
from pathlib import Path

import pytest
from click.testing import CliRunner

from colibri_py import _native
from colibri_py.cli import main
from colibri_py.options import Settings
from colibri_py.runtime.backend import gpu_backend
from tests.cli import command
from tests.cli.command import EXACT, assert_fails
from tests.engine.running import load_engine
from tests.support.backends import WHY_MISSING, each_gpu, kernels_left_out, needs_gpu, needs_standin

# What a process finds of a GPU depends on how it started.
as_json, colibri, succeed = (
    partial(run, apart=True) for run in (command.as_json, command.colibri, command.succeed)
)

GREEDY = ("--temp", 0, "--ctx", 512, *EXACT)
FALLBACK_WARNING = "carrying on with the CPU"
LONG_PROMPT = "A prompt of well over forty-five tokens, so that the prefill has many rows to do."
# Upstream's comparisons of Metal with the CPU. Its id, 151657, is beyond the tiny vocabulary.
COMPARISONS = {
    "hello": ("hello", "--raw", "-n", 20),
    "long prompt": (LONG_PROMPT, "--raw", "-n", 20),
    "stock market": ("The stock market crashed", "--raw", "-n", 50),
    "chat": ("Explain quantum computing", "--think", "off", "-n", 20),
    "ids": ("--ids", 151, "-n", 20),
}


def kernels_in_the_source():
    files = (Path(__file__).parents[2] / "metal").glob("*.metal")
    source = "\n".join(path.read_text(encoding="utf-8") for path in files)
    return set(re.findall(r"^kernel void\s+(\w+)", source, re.MULTILINE))


@each_gpu
@pytest.mark.parametrize("name", COMPARISONS)
def test_greedy_text_is_that_of_the_cpu(tiny_k3, gpu, name):
    arguments = "run", tiny_k3, *COMPARISONS[name], *GREEDY
    process = succeed(*arguments, "--backend", gpu)

    assert process.stdout == succeed(*arguments, "--backend", "cpu").stdout != ""
    assert f"kimi_k3 on {gpu}" in process.stderr.lower()
    assert FALLBACK_WARNING not in process.stderr


@each_gpu
def test_verify_runs_every_kernel_and_the_miniature(gpu, tmp_path):
    arguments = ["verify", "--backend", gpu, "--json", "--report", str(tmp_path / "report.json")]
    result = CliRunner().invoke(main, arguments)
    report, written = json.loads(result.stdout), json.loads((tmp_path / "report.json").read_text())

    backend = gpu_backend(gpu)
    kernels = kernels_in_the_source() - kernels_left_out(backend)
    has_two_tiles = "cb_matrix_product" in kernels
    assert written["by_kernel"].keys() == kernels
    # Vulkan builds a pipeline only when it is needed, so it knows nothing of a kernel beforehand.
    assert written["limits"].keys() >= ({"subgroup_size"} if gpu == "vulkan" else kernels)
    assert all(each["least_seconds"] > 0 for each in written["by_kernel"].values())
    assert (
        len([speed for speed in written["speeds"] if speed["seconds"] > 0])
        == 12 + 2 * has_two_tiles
    )
    assert (report["first_divergence"], report["error"]) == (None, None)
    assert (result.exit_code, report["backend"]) == (0, gpu)
    assert set(report["kernels_launched"]) == kernels
    assert "layer.92.hidden" in [check["name"] for check in report["model"]["checks"]]


@each_gpu
def test_verify_finds_equal_bits_in_a_model(tiny_k3, gpu):
    report = as_json("verify", tiny_k3, "--backend", gpu, "--exact")
    assert (report["passed"], report["bits_equal"], report["backend"]) == (True, True, gpu)


@needs_gpu("metal")
def test_compile_only_compiles_every_kernel():
    assert set(as_json("verify", "--compile-only")["kernels_compiled"]) == kernels_in_the_source()


def fault_after_loading(folder, command_buffers):
    """Loading submits work too, and a backend that fails there has not started."""
    backend = gpu_backend("metal", exact=True)
    load_engine(folder, Settings(bits=32, exact=True, ctx=512), backend=backend).close()
    loading = backend.counters()["command_buffers"]
    return {"COLIBRI_STANDIN_FAIL_AFTER": str(loading + command_buffers)}


@needs_standin
@pytest.mark.parametrize("cache", [(), ("--expert-cache", 0)], ids=["resident", "streamed"])
@pytest.mark.parametrize("command_buffers", [2, 30], ids=["early", "late"])
def test_a_gpu_fault_ends_with_the_text_of_the_cpu(tiny_k3, cache, command_buffers):
    arguments = "run", tiny_k3, *COMPARISONS["hello"], *GREEDY, *cache
    fault = fault_after_loading(tiny_k3, command_buffers)
    process = succeed(*arguments, "--backend", "metal", env=fault)

    assert process.stdout == succeed(*arguments, "--backend", "cpu").stdout != ""
    assert process.stderr.count(FALLBACK_WARNING) == 1


@needs_standin
def test_a_gpu_fault_fails_verify(tiny_k3):
    fault = fault_after_loading(tiny_k3, 20)
    process = colibri("verify", tiny_k3, "--backend", "metal", env=fault)
    assert process.returncode == 1
    assert process.stdout.splitlines()[-1].startswith("FAILED")


@needs_standin
def test_the_standin_is_taken_only_by_name_and_says_that_it_is_emulated(tiny_k3):
    arguments = "run", tiny_k3, "--ids", 1, "-n", 1, *GREEDY
    assert re.search(r" on Metal.*emulated", succeed(*arguments, "--backend", "metal").stderr)
    assert " on Metal" not in succeed(*arguments).stderr
    assert as_json("verify", tiny_k3)["backend"] != "metal"


@pytest.mark.skipif(
    "cuda" not in _native.built_gpu_backends() or "cuda" not in WHY_MISSING,
    reason="needs a build with the cuda backend on a machine where it does not start",
)
def test_a_cuda_build_without_a_driver_runs_on_the_cpu(tiny_k3):
    arguments = "run", tiny_k3, "--ids", 1, "-n", 1, *GREEDY
    assert " on CPU" in succeed(*arguments).stderr
    assert_fails(colibri(*arguments, "--backend", "cuda"), "CUDA")
    assert_fails(colibri("verify", "--backend", "cuda"), "CUDA")
