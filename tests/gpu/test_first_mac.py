"""What a real Mac would do to the host, as the stand-in plays it: see `standin/machine.h`."""

import json

import numpy as np
import pytest

import colibri_py
from colibri_py import ops
from colibri_py._native import PageType
from colibri_py.engine import tiles
from colibri_py.errors import DeviceError
from colibri_py.memory.footprint import Footprint
from colibri_py.ops import Format
from colibri_py.options import Settings
from colibri_py.runtime.backend import gpu_backend
from colibri_py.runtime.machine import available_memory
from colibri_py.selfcheck import batched, chains
from colibri_py.selfcheck.compare import self_check
from tests.cli.command import as_json, colibri, succeed
from tests.engine.running import assert_same_bits, load, load_engine, prefill_then_decode, prompt
from tests.gpu.test_commands import kernels_in_the_source
from tests.ops.bounds import normal
from tests.ops.matrices import random_weights
from tests.support.backends import each_gpu, kernels_left_out, needs_standin, require_both_tiles
from tests.support.building import from_files

GIB = 1 << 30
VALIDATING = {"MTL_SHADER_VALIDATION": "1"}


@pytest.fixture
def mac(monkeypatch):
    def mac(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"COLIBRI_STANDIN_{name.upper()}", str(value))

    return mac


@needs_standin
def test_files_that_macos_would_drop_count_as_available(mac):
    mac(memory_gb=64)
    assert available_memory() == pytest.approx(58 * GIB, rel=0.01)


@needs_standin
@pytest.mark.parametrize(("memory_gb", "limit_mb"), [(64, 49_152), (128, 110_100), (512, 475_136)])
def test_a_plan_fills_the_working_set_and_no_more(
    golden, mac, brief_measuring, memory_gb, limit_mb
):
    mac(memory_gb=memory_gb, wired_limit_mb=limit_mb, hollow=1)
    report = as_json("plan", golden / "kimi-k3-real", "--backend", "metal")
    plan = report["plan"]
    beside = plan["trunk_bytes"] + plan["first_state_bytes"] + plan["first_scratch_bytes"]
    assert 0.9 < plan["held_expert_bytes"] / ((limit_mb << 20) - beside) <= 1
    assert (report["wired_limit"] is None) == (memory_gb == 512)


@needs_standin
def test_the_advised_wired_limit_gives_what_it_promises(tiny_k3, mac, brief_measuring, monkeypatch):
    monkeypatch.setattr("colibri_py.memory.footprint.resident_size", lambda _: 1000 * GIB)
    mac(memory_gb=64, hollow=1)
    arguments = "plan", tiny_k3, "--backend", "metal", "--ctx", 64
    before = as_json(*arguments)
    advice = before["wired_limit"]
    assert f"sudo sysctl iogpu.wired_limit_mb={advice['mb']}" in succeed(*arguments).stdout
    within = as_json(*arguments, "--ram", 60)["plan"]["held_expert_bytes"]
    assert within == pytest.approx(before["plan"]["held_expert_bytes"], rel=0.01)

    mac(wired_limit_mb=advice["mb"])
    after = as_json(*arguments)
    gain = after["plan"]["held_expert_bytes"] - before["plan"]["held_expert_bytes"]
    assert (gain, after["wired_limit"]) == (pytest.approx(advice["gain_bytes"], rel=0.02), None)


@needs_standin
def test_a_system_without_residency_sets_gives_the_same_bits(tiny_granite, mac):
    mac(macos=14)
    engine = load_engine(tiny_granite, Settings("metal", 32, exact=True, expert_cache=0))
    assert engine.backend.facts()["residency sets"] == "no"
    assert_same_bits(*(prefill_then_decode(e, prompt(7)) for e in (engine, load(tiny_granite))))


@needs_standin
@pytest.mark.parametrize(("exact", "most_rows"), [(True, 32), (False, 128)])
def test_attention_at_a_growing_depth_is_never_killed(mac, exact, most_rows):
    """The emulator counts the work itself, and plays a GPU far slower than the first guess."""
    mac(step_seconds=2e-7)
    rng, backend = np.random.default_rng(0), gpu_backend("metal", exact=exact)
    page_type = PageType.FLOAT32 if exact else PageType.HALF
    for rows, depth in (1, 128), (4, 128), (32, 128), (32, 256), (most_rows, 1024):
        q, cache = normal(rng, rows, 32, 16), normal(rng, 1, 1, depth, 32)
        before = backend.counters()
        batched.attention(q, cache, [depth - rows], scale=0.2, page_type=page_type, backend=backend)
    spent = {name: total - before.get(name, 0) for name, total in backend.counters().items()}
    assert spent["gpu_busy_ns"] > 0.5e9  # which the watchdog would not allow at once
    assert backend.counters()["watchdog_kills"] == 0


@needs_standin
@pytest.mark.parametrize("expert_cache", [None, 0.0003])
@pytest.mark.parametrize("family", ["tiny_k3", "tiny_granite"])
def test_a_killed_pass_is_tried_again_on_the_gpu(
    request, mac, monkeypatch, caplog, family, expert_cache
):
    folder, options = request.getfixturevalue(family), {"exact": True, "bits": 8, "chunk": 8}
    sampling = {"max_tokens": 4, "temperature": 1, "seed": 1}
    expected = colibri_py.load(folder, backend="cpu", **options).generate(prompt(20), **sampling)

    def slow_down(fraction):
        if fraction > 0.5 and not caplog.messages:
            mac(kill_seconds=0)

    with colibri_py.load(folder, backend="metal", expert_cache=expert_cache, **options) as model:
        monkeypatch.setattr(caplog.handler, "filter", lambda _: mac(kill_seconds=0.5) or True)
        assert model.generate(prompt(20), progress=slow_down, **sampling).ids == expected.ids
        assert " on Metal" in model.summary
        assert model._engine.counters()["watchdog_kills"] == len(caplog.messages) == 1
    assert "smaller portions" in caplog.messages[0]


@needs_standin
def test_a_kill_while_starting_is_tried_again(tiny_granite, mac, monkeypatch, caplog, tmp_path):
    mac(kill_seconds=0)
    monkeypatch.setattr(caplog.handler, "filter", lambda _: mac(kill_seconds=0.5) or True)
    with colibri_py.load(tiny_granite, backend="metal", cache_dir=tmp_path) as model:
        assert " on Metal" in model.summary
    assert ["smaller portions" in each for each in caplog.messages] == [True]


@needs_standin
def test_a_gpu_that_is_killed_every_time_gives_way_to_the_cpu(tiny_granite, mac, caplog):
    with colibri_py.load(tiny_granite, backend="metal", exact=True, bits=32) as model:
        mac(kill_seconds=0)
        assert_same_bits(
            model.logits(prompt(5)), load(tiny_granite).forward(prompt(5), all_logits=True)
        )
    assert ["smaller portions" in each for each in caplog.messages] == [True] * 3 + [False]


@each_gpu
@pytest.mark.parametrize("format", [Format.Q4, Format.FP8, Format.BF16])
def test_the_tile_changes_no_bit(gpu, format):
    rng, backend = np.random.default_rng(0), gpu_backend(gpu)
    require_both_tiles(backend)
    inputs = normal(rng, 135, 288), random_weights(rng, format, 131, 288)
    assert_same_bits(*(chains.steady_product(*inputs, tile, backend=backend) for tile in (0, 1)))
    counters = backend.counters()
    assert counters["cb_matrix_product"] == counters["cb_small_matrix_product"] == 1


@each_gpu
def test_the_faster_tile_is_timed_once_and_remembered(gpu, tmp_path, monkeypatch):
    def start():
        backend = gpu_backend(gpu)
        tiles.choose_tile(backend, tmp_path)
        return backend.tile_side, backend.counters()["kernel_launches"] > 0

    require_both_tiles(gpu_backend(gpu))
    with monkeypatch.context() as patch:
        patch.setattr(tiles, "time_tiles", lambda _: {128: 2.0, 64: 1.0})
        start()
    assert start() == (64, False)
    (note,) = tmp_path.glob("tiles/*")
    note.write_text('{"side": 3')
    side, was_timed = start()
    assert was_timed and start() == (side, False)


@needs_standin
def test_under_shader_validation_other_kernels_stand_in(tiny_k3, tmp_path):
    file = tmp_path / "report.json"
    succeed("verify", tiny_k3, "--backend", "metal", "--report", file, env=VALIDATING, apart=True)
    report = json.loads(file.read_text())
    left_out = {name for name, fact in report["limits"].items() if fact.startswith("left out")}
    large = {"cb_double_product", "cb_matrix_product"}
    assert left_out == {"cb_matrix_attend", *large, *(f"{name}_of_blocks" for name in large)}
    assert report["by_kernel"].keys() == kernels_in_the_source() - left_out
    assert report["machine"]["switches"] == list(VALIDATING)
    assert str(tiny_k3.parent) not in file.read_text()


@needs_standin
def test_a_report_is_written_when_metal_does_not_start(tmp_path):
    file, no_device = tmp_path / "report.json", {"COLIBRI_STANDIN_NO_DEVICE": "1"}
    process = colibri("verify", "--backend", "metal", "--report", file, env=no_device, apart=True)
    report = json.loads(file.read_text())
    assert (process.returncode, report["passed"]) == (1, False)
    assert "no Metal device" in report["error"]


@each_gpu
def test_the_self_check_launches_every_kernel_in_the_models_formats(gpu, tiny_k3, monkeypatch):
    formats = Footprint(*from_files(tiny_k3), 4, 64).layouts.formats
    assert {Format.MXFP4, Format.Q4, Format.Q8} < formats
    tried = set()
    matmul = ops.matmul
    monkeypatch.setattr(ops, "matmul", lambda x, w, **k: tried.add(w.format) or matmul(x, w, **k))
    backend = gpu_backend(gpu)
    assert "passed" in self_check(backend, formats)
    assert tried == formats
    unused = kernels_in_the_source() - kernels_left_out(backend) - backend.counters().keys()
    assert {name for name in unused if not name.endswith("_of_blocks")} == {"cb_rotate"}


@needs_standin
@pytest.mark.parametrize("format", [Format.Q6_K, Format.IQ2_XS])
def test_the_self_check_finds_a_broken_kernel_of_blocks(mac, format):
    mac(broken_kernel="cb_small_matrix_product_of_blocks")
    with pytest.raises(DeviceError, match=f"self-check at matmul {format.name}"):
        self_check(gpu_backend("metal"), [format])


@needs_standin
@pytest.mark.parametrize("kernel", ["cb_small_matrix_product", "cb_matrix_attend"])
def test_the_self_check_finds_a_broken_kernel(mac, kernel):
    mac(broken_kernel=kernel)
    with pytest.raises(DeviceError, match=r"self-check at (matmul|attention)"):
        self_check(gpu_backend("metal"), [])
