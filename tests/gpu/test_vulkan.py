"""The SPIR-V of this build, and what `verify` finds with Vulkan beside the other backends."""

import os
import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import colibri_py
from colibri_py import _native
from colibri_py.runtime.backend import gpu_backend
from tests.cli.command import colibri, succeed
from tests.gpu.spirv_modules import LIBRARY, built_modules, instructions, with_opcode_replaced
from tests.gpu.test_commands import kernels_in_the_source
from tests.gpu.tools import missing_tool, require_program
from tests.gpu.vulkan_shim import build_shim, shim_environment
from tests.support.backends import needs_gpu, needs_standin

STORE, INTEGER_MULTIPLY, FLOAT_MULTIPLY, FLOAT_ADD = 62, 132, 133, 129  # opcodes
NON_PRIVATE = 0x20  # a memory operand
SHORT = "--exact", "--bits", 4, "--ctx", 24
LOST_AT = 400  # submissions: after loading, and before the reply ends
WITH_A_GPU_IN_DEV = """
from colibri_py.cli import main
from colibri_py.runtime import vulkan
vulkan.has_gpu_driver = lambda: True
main()
"""


@pytest.fixture
def planted(tmp_path):
    """Gives the variables under which a command runs a copy of colibri with one kernel changed."""

    def planted(kernel, old_opcode, new_opcode):
        library = whole = LIBRARY.read_bytes()
        for module in built_modules():
            if module.kernel == kernel:
                changed = with_opcode_replaced(module.code, old_opcode, new_opcode)
                library = library.replace(module.code, changed)
        assert library != whole
        package = tmp_path / "colibri_py"
        package.mkdir()
        (package / LIBRARY.name).write_bytes(library)
        for entry in Path(colibri_py.__file__).parent.iterdir():
            if entry.name != LIBRARY.name:
                (package / entry.name).symlink_to(entry)
        return {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}

    return planted


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    if not any(device.kind == "software" for device in _native.vulkan_devices()):
        missing_tool("lavapipe is not installed")
    return partial(shim_environment, build_shim(tmp_path_factory.mktemp("vulkan_shim")))


def table_of(text):
    return {row: cells for row, *cells in (re.split("  +", line) for line in text.splitlines())}


@pytest.mark.slow
def test_every_module_passes_spirv_val():
    """It must be recent enough to know cooperative matrices."""
    if reason := _native.why_no_vulkan():
        pytest.skip(reason)
    command = (
        require_program("spirv-val"),
        "--target-env",
        "vulkan1.3",
        "--scalar-block-layout",
        "-",
    )

    def complaint(code):
        done = subprocess.run(command, input=code, capture_output=True)
        return done.returncode and (done.stdout + done.stderr).decode()

    modules = list(built_modules())
    assert {module.kernel for module in modules} == kernels_in_the_source() | {"cb_probe"}
    assert {module.variant for module in modules} == {0, 1, 2}
    assert {module[:2]: text for module in modules if (text := complaint(module.code))} == {}
    scale = next(module.code for module in modules if module.kernel == "cb_scale")
    assert complaint(with_opcode_replaced(scale, FLOAT_MULTIPLY, INTEGER_MULTIPLY))


def test_a_kernel_that_shares_device_memory_marks_its_accesses():
    """Lavapipe cannot show their lack. A GPU may then read what it had cached before a barrier."""
    if reason := _native.why_no_vulkan():
        pytest.skip(reason)
    shared = {}
    for module in built_modules():
        stores = [words for opcode, words in instructions(module.code) if opcode == STORE]
        flags = [words[2] for words in stores if len(words) > 3]  # those with an alignment
        shared.setdefault(module.kernel, set()).update(bool(each & NON_PRIVATE) for each in flags)
    assert shared["cb_route"] == shared["cb_rotate"] == {True}
    assert shared["cb_rms_norm"] == {False}


@needs_gpu("vulkan")
@pytest.mark.skipif("VK_LAYER_SETTINGS_PATH" not in os.environ, reason="as .ci/run sets it")
def test_a_message_of_the_validation_layer_ends_the_run(tiny_k3, planted):
    invalid = planted("cb_embed", FLOAT_MULTIPLY, INTEGER_MULTIPLY)
    process = colibri("run", tiny_k3, "--ids", 1, *SHORT, "--backend", "vulkan", env=invalid)
    assert process.returncode == -signal.SIGTRAP
    assert "IMul" in process.stdout


@needs_gpu("vulkan")
@pytest.mark.skipif("LP_NATIVE_VECTOR_WIDTH" not in os.environ, reason="as .ci/run sets it")
def test_lavapipe_has_the_subgroups_that_were_asked_for():
    lanes = int(os.environ["LP_NATIVE_VECTOR_WIDTH"]) // 32
    assert gpu_backend("vulkan", gpu="llvmpipe").facts()["subgroup_size"] == str(lanes)


@needs_gpu("vulkan")
@pytest.mark.skipif("LP_NATIVE_VECTOR_WIDTH" not in os.environ, reason="as .ci/run sets it")
def test_a_device_with_smaller_subgroups_than_it_reports_is_refused(tiny_k3):
    """At this width lavapipe reports 32 lanes, and runs 16."""
    arguments = "run", tiny_k3, "--ids", 1, *SHORT, "--gpu", "llvmpipe"
    process = colibri(*arguments, env={"LP_NATIVE_VECTOR_WIDTH": "1024"})
    assert process.returncode != 0
    assert "its subgroups do not have the 32 neighbouring threads" in process.stderr


@needs_gpu("vulkan")
@needs_standin
def test_the_cpu_vulkan_and_metal_agree(tiny_k3):
    text = succeed("verify", tiny_k3, "--all", *SHORT, apart=True).stdout
    table = table_of(text)
    backends = table["Error against tolerance"]

    assert {"CPU", "Metal", "Vulkan 0"} <= set(backends)
    for row in *(f"layer.{index}" for index in range(5)), "logits", "free-running logits":
        assert table[row] == ["equal"] * len(backends)
    assert text.splitlines()[-1].startswith("PASSED on CPU, Metal, ")


@needs_gpu("vulkan")
def test_an_error_in_one_kernel_is_located(tiny_k3, planted):
    """Only layers 3 and 4 have attention over a cache."""
    wrong = planted("cb_attend", FLOAT_MULTIPLY, FLOAT_ADD)
    process = colibri("verify", tiny_k3, "--all", *SHORT, env=wrong)
    table, verdict = table_of(process.stdout), process.stdout.splitlines()[-1]
    failed = {
        (row, backend.split()[0])
        for row, cells in table.items()
        for backend, cell in zip(table["Error against tolerance"], cells, strict=False)
        if cell.startswith("FAIL")
    }

    assert process.returncode == 1
    assert failed == {("layer.3", "Vulkan"), ("layer.4", "Vulkan")}
    assert verdict.startswith("FAILED: layer.3.att diverges first")
    assert re.search(r"Vulkan \d parts from the reference, CPU", verdict)


@needs_gpu("vulkan")
def test_a_lost_card_ends_with_the_text_of_the_cpu(tiny_k3, shim):
    arguments = "run", tiny_k3, "--ids", "1 2 3", "-n", 20, "--temp", 0, *SHORT, "--expert-cache", 0
    expected = succeed(*arguments, "--backend", "cpu").stdout
    process = succeed(*arguments, "--backend", "vulkan", env=shim(card=1, lost_at=LOST_AT))

    assert process.stdout == expected != ""
    assert "kimi_k3 on Vulkan" in process.stderr
    assert process.stderr.count("carrying on with the CPU") == 1


@needs_gpu("vulkan")
def test_auto_takes_an_integrated_gpu_after_its_self_check(tiny_granite, shim):
    arguments = "run", tiny_granite, "--ids", "1 2 3", "-n", 4, "--temp", 0, *SHORT
    process = subprocess.run(
        [sys.executable, "-c", WITH_A_GPU_IN_DEV, *map(str, arguments)],
        env=os.environ | shim(integrated=1) | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )

    assert re.search("on Vulkan.*self-check passed with the same bits", process.stderr)
    assert process.stdout == succeed(*arguments, "--backend", "cpu").stdout != ""
