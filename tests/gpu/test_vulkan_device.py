"""The host side of Vulkan, on the GPUs that the shim plays, under the validation layer."""

import os
import subprocess
import sys

import pytest

from colibri_py import _native
from tests.gpu.tools import missing_tool, require_program
from tests.gpu.vulkan_shim import ROOT, build_shim, shim_environment
from tests.support.backends import needs_gpu

pytestmark = needs_gpu("vulkan")

VALIDATION = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
}
# VkShaderFloatControlsIndependence
FLOATS_APART, ALL_APART, NONE_APART = range(3)


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    """`play(scene, *arguments, **settings)` runs a function of vulkan_scenes.py under the shim."""
    if not any(device.kind == "software" for device in _native.vulkan_devices()):
        missing_tool("lavapipe is not installed")
    require_program("c++")
    folder = build_shim(tmp_path_factory.mktemp("vulkan_shim"))

    def play(scene, *arguments, validates=True, **settings):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("VULKAN_SHIM", "VK_LAYER_SETTINGS", *VALIDATION))
        }
        layers = VALIDATION if validates else {}
        script = f"from tests.gpu.vulkan_scenes import *; {scene}(*{arguments})"
        process = subprocess.run(
            [sys.executable, "-c", f"{script}; assert is_validated() == {validates}"],
            cwd=ROOT,
            env=inherited | shim_environment(folder, **settings) | layers,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert (process.returncode, process.stdout) == (0, ""), process.stdout + process.stderr

    return play


def test_a_card(play):
    play("everyday", "discrete", card=True)


def test_an_integrated_gpu(play):
    play("everyday", "integrated", integrated=True)


@pytest.mark.parametrize("is_pinned", [True, False], ids=["pinned", "refused"])
def test_an_upload_comes_between_the_work_around_it(play, is_pinned):
    play("uploads", is_pinned, card=True, refuses_pinning=not is_pinned)


def test_reader_threads_store_into_a_card(play, tmp_path):
    play("threads_store_at_once", str(tmp_path / "weights"), card=True)


def test_a_card_is_filled_to_its_budget(play):
    play("memory_runs_out", 96, 128, card=True, heap_mib=128)


def test_an_integrated_gpu_fills_both_heaps(play):
    play("memory_runs_out", 192, 128, integrated=True, heap_mib=128)


def test_a_launch_is_cut_for_the_watchdog_and_for_the_limit_on_groups(play):
    play("launches_are_cut", slowness=10**6, most_groups=7)


@pytest.mark.parametrize(("most_pushed", "is_pushed"), [(128, True), (16, False)])
def test_arguments_are_pushed_if_they_fit(play, most_pushed, is_pushed):
    play("arguments_arrive", is_pushed, card=True, most_pushed=most_pushed)


def test_a_model_mixes_pushed_arguments_and_others(play, tiny_granite):
    """Vulkan 1.3 promises 128 bytes, which are too few for a product's."""
    play("a_model_pushes_some", str(tiny_granite), integrated=True, most_pushed=128)


def test_a_lost_device_stays_lost_and_a_new_one_starts(play):
    play("the_device_is_lost", card=True)


def test_an_unfit_device_names_what_it_lacks(play):
    play("it_is_unfit", unfit=True)


@pytest.mark.parametrize(
    ("independence", "flushes_floats", "keeps_halves"),
    [(ALL_APART, 1, 1), (FLOATS_APART, 1, 0), (NONE_APART, 0, 0)],
)
def test_denormals_are_set_as_far_as_the_gpu_can(play, independence, flushes_floats, keeps_halves):
    # The layer is below the shim, and knows that lavapipe has no such modes.
    play("denormals", flushes_floats, keeps_halves, denormals=independence, validates=False)


def test_pipelines_are_kept_unless_their_file_is_damaged(play, tmp_path):
    folder = tmp_path / "not yet there"
    play("cache", str(folder), False)
    (file,) = folder.iterdir()
    whole = file.read_bytes()
    file.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    play("cache", str(folder), False)
    play("cache", str(folder), True)
    play("cache", str(file / "no folder can be here"), False)


def test_a_rehearsal_runs_nothing_and_its_kernels_are_compiled_with_the_next(play):
    play("kernels_are_foreseen")


def test_a_kernel_that_does_not_compile_fails_only_when_it_is_needed(play):
    play("a_foreseen_kernel_is_refused", 96, refused_threads=96)


def test_the_checks_give_the_driver_many_kernels_at_once(play):
    play("checks_are_compiled_ahead")


def test_a_forked_child_leaves_the_gpu_alone(play):
    play("a_child_leaves_the_gpu_alone", card=True)
