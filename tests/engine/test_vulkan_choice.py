"""Which Vulkan device is taken, on a machine whose devices are pretended."""

from functools import partial

import pytest

import colibri_py
from colibri_py import _native, ops
from colibri_py.errors import DeviceError, InputError
from colibri_py.options import Settings
from colibri_py.selfcheck.difference import Check
from tests.cli.command import as_json, assert_fails, colibri
from tests.engine.pretend_vulkan import DEVICES, pretend_vulkan
from tests.engine.running import load_engine


@pytest.fixture
def machine(monkeypatch):
    return partial(pretend_vulkan, monkeypatch)


@pytest.fixture
def start(tiny_granite, monkeypatch):
    def start(backend="auto", *, failing_checks=0, **options):
        bad_rows = iter([0] * failing_checks)
        monkeypatch.setattr(
            "colibri_py.selfcheck.compare.compare_kernels",
            lambda *_: [Check("add", 0, 0, 0, 0.1, True, next(bad_rows, None))],
        )
        return load_engine(tiny_granite, Settings(backend, exact=True, ctx=16, **options))

    return start


def names(starts):
    return [name for name, _ in starts]


def test_auto_tries_each_real_gpu_in_turn_and_never_software(machine, start, caplog):
    starts = machine(*DEVICES, built=("metal", "cuda", "vulkan"), dead=("metal", "cuda", "large"))
    engine = start(failing_checks=1)
    assert names(starts) == ["metal", "cuda", "large", "small", "integrated"]
    assert engine.backend_name == "vulkan"
    assert "not on vulkan 2 (Intel Arc A380): it failed its self-check" in engine.summary

    assert start(failing_checks=2).backend_name == "cpu"
    assert "software" not in names(starts)
    assert not caplog.messages


def test_cuda_comes_before_vulkan(machine, start):
    starts = machine("large", built=("cuda", "vulkan"))
    assert (start().backend_name, names(starts)) == ("cuda", ["cuda"])


def test_a_machine_without_a_gpu_loads_no_driver(machine, start, monkeypatch, caplog):
    machine()
    monkeypatch.setattr("colibri_py.runtime.vulkan.has_gpu_driver", lambda: False)
    monkeypatch.setattr(_native, "vulkan_devices", lambda: pytest.fail("they were listed"))
    assert "not on vulkan: this machine has no GPU" in start().summary
    assert not caplog.messages


def test_software_is_taken_only_by_name_and_last(machine, start, caplog):
    starts = machine("software", "old")
    assert "GTX 660, cannot run colibri: it lacks shaderFloat16" in start().summary
    assert start("prefer-vulkan").backend_name == "cpu"
    assert len(caplog.messages) == 1 and "running on the CPU" in caplog.messages[0]
    assert (start("vulkan").backend_name, names(starts)) == ("vulkan", ["software"])

    starts = machine("software", "integrated")
    start("vulkan")
    assert names(starts) == ["integrated"]


def test_vulkan_can_be_preferred_or_kept_off(machine, start):
    machine("large", built=("cuda", "vulkan"))
    assert start("prefer-vulkan").backend_name == "vulkan"
    assert start("without-vulkan").backend_name == "cuda"
    starts = machine("large")
    assert (start("without-vulkan").backend_name, starts) == ("cpu", [])


@pytest.mark.parametrize(
    ("gpu", "name"), [(0, "software"), ("1", "integrated"), ("arc", "small"), ("7900", "large")]
)
def test_a_gpu_is_picked_by_number_or_name(machine, tiny_granite, tmp_path, gpu, name):
    starts = machine(*DEVICES, built=("cuda", "vulkan"))
    colibri_py.load(tiny_granite, gpu=gpu, exact=True, cache_dir=tmp_path).close()
    ops.gpu_backend("vulkan", gpu=gpu)
    assert starts == [(name, tmp_path / "pipelines"), (name, None)]


@pytest.mark.parametrize(
    ("gpu", "cause"),
    [
        ("7", "none of Vulkan's devices: 0 is llvmpipe (software, 64.0 GB); 1 is AMD Radeon 780M"),
        ("radeon", "several of Vulkan's devices: 0 is"),
        ("GTX", "it lacks shaderFloat16"),
        ("", "gpu must be a number or part of a name"),
    ],
)
def test_a_gpu_that_cannot_be_picked_is_an_error(machine, tiny_granite, gpu, cause):
    machine(*DEVICES)
    assert_fails(colibri("run", tiny_granite, "hi", "--gpu", gpu), cause)


def test_only_vulkan_picks_a_gpu(machine, start, caplog):
    machine("large", built=("cuda", "vulkan"))
    assert start("cuda", gpu=1).backend_name == "cuda"
    assert "gpu has no effect on the cuda backend" in caplog.text
    with pytest.raises(InputError, match="need the vulkan backend"):
        ops.gpu_backend("cuda", gpu=1)
    machine()
    with pytest.raises(DeviceError, match="Vulkan finds no GPU"):
        start("vulkan")


def test_a_plan_for_shared_memory_has_no_advice_for_a_mac(
    machine, tiny_granite, monkeypatch, brief_measuring
):
    machine("integrated")
    monkeypatch.setattr("colibri_py.runtime.backend.Backend.gpu_room", lambda _: 10**9)
    for reading in "available_memory", "total_memory":
        monkeypatch.setattr(f"colibri_py.memory.budget.{reading}", lambda: 64 * 10**9)
    report = as_json("plan", tiny_granite, "--backend", "vulkan", "--exact", "--expert-cache", 0)
    assert (report["backend"], report["wired_limit"]) == ("vulkan", None)
