"""Which backend is taken, on a machine whose GPU is pretended."""

import pytest

from colibri_py.errors import DeviceError, InputError
from colibri_py.memory.footprint import Footprint
from colibri_py.options import PREFER_METAL, Settings
from colibri_py.selfcheck.difference import Check
from tests.engine.pretend_gpu import PretendCard, PretendGpu
from tests.engine.running import fixed_bytes, load_engine
from tests.support.building import from_files
from tests.support.tiny_models import write_k3


class PickyGpu(PretendGpu):
    def compile(self, recording):
        raise InputError("need narrower heads")


def no_device(name, exact):
    raise DeviceError("there is no device")


@pytest.fixture
def start(tiny_k3, monkeypatch):
    def start(
        backend, *, gpu=PretendGpu, emulated=False, passed=True, worst_error=0.0, exact=False
    ):
        check = Check("add", 0, 0, worst_error, 0.1, not worst_error, None if passed else 0)
        monkeypatch.setattr("colibri_py._native.built_gpu_backends", lambda: ["metal"])
        monkeypatch.setattr("colibri_py._native.metal_is_emulated", lambda: emulated)
        monkeypatch.setattr("colibri_py.engine.selection.gpu_backend", gpu)
        monkeypatch.setattr("colibri_py.selfcheck.compare.compare_kernels", lambda *_: [check])
        return load_engine(tiny_k3, Settings(backend, exact=exact, threads=1, ctx=16))

    return start


@pytest.mark.parametrize(
    ("worst_error", "remark"), [(0, "the same bits"), (2e-7, "2.0e-07, but not bit for bit")]
)
def test_auto_takes_a_gpu_that_passes_and_says_if_its_bits_are_equal(start, worst_error, remark):
    engine = start("auto", worst_error=worst_error)
    assert engine.backend_name == "metal"
    assert remark in engine.summary


def test_exact_arithmetic_without_the_cpus_bits_gets_a_warning(start, caplog):
    start("auto", worst_error=2e-7)
    start("auto", exact=True)
    assert not caplog.messages
    assert start("auto", worst_error=2e-7, exact=True).backend_name == "metal"
    assert "does not have the CPU's bits, first at add" in caplog.text


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"gpu": no_device}, "there is no device"),
        ({"emulated": True}, "only emulated"),
        ({"passed": False, "worst_error": 0.5}, "failed its self-check"),
        ({"gpu": lambda name, exact: PretendGpu(name, free=1000)}, "are free"),
        ({"gpu": PickyGpu}, "narrower heads"),
    ],
)
def test_auto_says_why_it_took_the_cpu(start, caplog, machine, reason):
    engine = start("auto", **machine)
    assert engine.backend_name == "cpu"
    assert reason in engine.summary.partition("not on metal: ")[2]
    assert not caplog.messages


def test_a_card_that_would_read_its_trunk_from_disk_is_taken_only_by_name(
    start, tiny_k3, monkeypatch
):
    needs = Footprint(*from_files(tiny_k3), 4, context=16)

    def small_card(name, exact):
        return PretendCard(name, free=int(1.4 * fixed_bytes(needs, 16)))  # of which a plan gets 68%

    assert "streamed from RAM" in start("auto", gpu=small_card).summary
    monkeypatch.setattr("colibri_py.memory.budget.available_memory", lambda: 0)
    assert "does not fit on the card" in start("auto", gpu=small_card).summary
    assert "layers (" in start("metal", gpu=small_card).summary


def test_a_named_backend_is_taken_or_is_an_error(start):
    assert start("metal", emulated=True, passed=False).backend_name == "metal"
    assert start("cpu").backend_name == "cpu"
    with pytest.raises(DeviceError, match="no device"):
        start("metal", gpu=no_device)


def test_preferring_metal_takes_the_emulator_too_or_warns(start, caplog):
    assert start(PREFER_METAL, emulated=True).backend_name == "metal"
    assert not caplog.messages
    assert start(PREFER_METAL, gpu=no_device).backend_name == "cpu"
    assert caplog.messages == ["running on the CPU, not on metal: there is no device"]


def test_a_build_without_cuda_says_so_beside_an_nvidia_driver(start, caplog, monkeypatch):
    monkeypatch.setattr("colibri_py.engine.selection.has_nvidia_driver", lambda: True)
    monkeypatch.setattr("colibri_py._native.why_no_cuda", lambda: "no nvcc was found")
    start("cpu")
    assert not caplog.messages
    start("auto", emulated=True)
    (message,) = caplog.messages
    assert "no nvcc was found" in message and "COLIBRI_CUDA=ON" in message


def test_heads_too_wide_for_a_gpu_are_left_to_the_cpu(start, tmp_path):
    folder = write_k3(tmp_path, layers=2, linear_attn_config={"head_dim": 160, "num_heads": 1})
    start("cpu")  # which sets up the machine
    engine = load_engine(folder, Settings("auto", threads=1, ctx=16))
    assert engine.backend_name == "cpu"
    assert "128" in engine.summary.partition("not on metal: ")[2]
