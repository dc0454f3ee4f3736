"""A GPU that fails while a model is in use."""

import gc
import weakref

import pytest

import colibri_py
from colibri_py.errors import ComputeError, DeviceError
from colibri_py.options import Settings
from tests.engine.pretend_gpu import PretendGpu
from tests.engine.running import assert_same_bits, load, load_engine, prompt

EXACT = {"bits": 8, "exact": True, "threads": 1, "ctx": 64, "chunk": 4}
SAMPLED = {"max_tokens": 12, "temperature": 1, "seed": 3}


@pytest.fixture
def gpu(monkeypatch):
    gpu = PretendGpu()
    monkeypatch.setattr("colibri_py.engine.selection.gpu_backend", lambda name, exact: gpu)
    return gpu


@pytest.mark.parametrize("expert_cache", [None, 0])
@pytest.mark.parametrize("share", [0, 0.1, 0.9], ids=["reset", "prefill", "decode"])
def test_the_reply_is_that_of_the_cpu(folder, gpu, caplog, expert_cache, share):
    with colibri_py.load(folder, backend="cpu", **EXACT) as model:
        expected = model.generate(prompt(10), **SAMPLED)
    options = {"expert_cache": expert_cache, "reuse": False, **EXACT}
    with colibri_py.load(folder, backend="cuda", **options) as model:
        gpu.runs_left = plenty = 10**9
        model.generate(prompt(10), **SAMPLED)
        assert "on pretend cuda" in model.summary
        gpu.runs_left = int(share * (plenty - gpu.runs_left))

        for _ in range(2):
            result = model.generate(prompt(10), **SAMPLED)
            assert (result.ids, result.text) == (expected.ids, expected.text)
            assert (result.stats.expert_misses > 0) == (expert_cache == 0)
        assert "on CPU" in model.summary
        assert model.summary.endswith("cuda failed: it fell off the bus")
    assert caplog.messages == ["cuda failed: it fell off the bus; carrying on with the CPU"]


def test_snapshots_that_were_on_the_gpu_are_lost_with_it(folder, gpu):
    longer = prompt(10) + prompt(3)
    expected = colibri_py.load(folder, backend="cpu", **EXACT).generate(longer, **SAMPLED)
    with colibri_py.load(folder, backend="cuda", **EXACT) as model:
        model.generate(prompt(10), **SAMPLED)
        gpu.runs_left = 0
        result = model.generate(longer, **SAMPLED)
        assert "on CPU" in model.summary
        assert (result.ids, result.stats.cached_tokens) == (expected.ids, 0)
        assert model.generate(longer, **SAMPLED).stats.cached_tokens == len(longer)


def test_after_a_failure_the_cpus_chunk_context_and_name_count(tiny_granite, monkeypatch):
    gpu = PretendGpu(exact=False)
    monkeypatch.setattr("colibri_py.engine.selection.gpu_backend", lambda name, exact: gpu)
    model = colibri_py.load(tiny_granite, backend="cuda")
    monkeypatch.setattr("colibri_py.runtime.backend.available_memory", lambda: 3_000_000)
    gpu.runs_left = 0
    stream = model.stream(prompt(1000), seed=1, max_tokens=1)
    stream.run_to_end()
    assert model._engine.chunk < 1000
    assert stream._reply.origin.steady_on == model._engine.backend.description != gpu.description
    with pytest.raises(colibri_py.InputError, match="since the CPU took over"):
        model.generate(prompt(model._engine.plan.context + 1))


def test_no_row_of_logits_is_lost_or_repeated(folder, gpu):
    def fail_half_way(fraction):
        if fraction > 0.5:
            gpu.runs_left = 0

    engine = load_engine(folder, Settings("cuda", **EXACT), fall_back=True)
    logits = engine.forward(prompt(14), all_logits=True, progress=fail_half_way)
    assert engine.backend_name == "cpu"
    assert_same_bits(logits, load(folder, bits=8).forward(prompt(14), all_logits=True))


def test_the_cpu_keeps_the_bits_that_the_gpu_had_room_for(tiny_k3):
    needed = load(tiny_k3, bits=8, expert_cache=0).held_bytes
    settings = Settings(exact=True, threads=1, ctx=16, vram=1.1 * needed / 1e9)
    gpu = PretendGpu()
    engine = load_engine(tiny_k3, settings, backend=gpu, fall_back=True)
    gpu.runs_left = 0
    assert_same_bits(engine.forward([1]), load(tiny_k3, bits=4).forward([1]))
    assert (engine.backend_name, engine.bits) == ("cpu", 4)


@pytest.mark.parametrize("expert_cache", [None, 0])
def test_the_gpu_is_freed_before_the_cpu_loads(tiny_k3, monkeypatch, expert_cache):
    gpu = PretendGpu()
    settings = Settings(expert_cache=expert_cache, **EXACT)
    engine = load_engine(tiny_k3, settings, backend=gpu, fall_back=True)
    gpu.runs_left = 0
    watched, alive = weakref.ref(gpu), []
    del gpu

    def free_memory():
        alive.append(watched() is not None)
        return 10**11

    monkeypatch.setattr("colibri_py.runtime.backend.available_memory", free_memory)
    gc.disable()
    try:
        engine.forward([1])
    finally:
        gc.enable()
    assert alive == [False]


def test_a_move_that_fails_is_tried_again_by_the_next_request(tiny_k3, gpu, monkeypatch):
    with colibri_py.load(tiny_k3, backend="cuda", **EXACT) as model:
        expected = model.logits([1, 2])
        gpu.runs_left = 0
        with monkeypatch.context() as patch:
            patch.setattr("colibri_py.runtime.backend.available_memory", lambda: 1000)
            with pytest.raises(ComputeError, match="are free"):
                model.logits([1, 2])
        assert_same_bits(model.logits([1, 2]), expected)


def test_an_engine_that_is_being_measured_does_not_move(tiny_k3, gpu):
    engine = load_engine(tiny_k3, Settings("cuda", **EXACT))
    gpu.runs_left = 0
    with pytest.raises(DeviceError, match="fell off"):
        engine.forward([1])


def test_a_failure_while_a_draw_fetches_its_logits_moves_to_the_cpu(tiny_granite, monkeypatch):
    def fail(*arguments):
        raise DeviceError("it fell off the bus")

    monkeypatch.setattr("colibri_py.engine.selection.gpu_backend", PretendGpu)
    monkeypatch.setattr("colibri_py.generate.sampler.Sampler.choose", fail)
    with colibri_py.load(tiny_granite, backend="cuda") as model:
        assert len(model.generate(prompt(5), max_tokens=3, temperature=0).ids) == 3
        assert model.summary.endswith("it fell off the bus")
