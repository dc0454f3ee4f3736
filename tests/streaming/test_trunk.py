"""A trunk that does not fit in memory."""

import shutil

import numpy as np
import pytest

from colibri_py.errors import CheckpointError, ComputeError
from colibri_py.memory.budget import Budget
from colibri_py.memory.footprint import Footprint
from colibri_py.memory.planner import make_plan
from colibri_py.options import Settings
from colibri_py.weights.sources.shards import Checkpoint
from tests.engine.running import assert_same_bits, fixed_bytes, load_engine, prompt
from tests.support.backends import GPU_NAMES, needs_gpu
from tests.support.building import from_files
from tests.support.tiny_models import write_k3

CONTEXT = 32
BACKENDS = ["cpu", *(pytest.param(name, marks=needs_gpu(name)) for name in GPU_NAMES)]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return write_k3(tmp_path_factory.mktemp("deep"), layers=9)


@pytest.fixture
def load(monkeypatch):
    """Loads with room for a share of what the trunk and the state would take."""

    def load(folder, share, bits, backend="cpu"):
        needs = Footprint(*from_files(folder), bits, CONTEXT, page_bits=32)
        room = Budget(int(share * fixed_bytes(needs, CONTEXT)))
        monkeypatch.setattr("colibri_py.engine.loader.plannable_memory", lambda *_: room)
        return load_engine(folder, Settings(backend, bits, exact=True, ctx=CONTEXT))

    return load


def answer(engine):
    engine.reset()
    rows = [engine.forward(prompt(9), all_logits=True)]
    return np.concatenate(rows + [engine.forward([token]) for token in prompt(4)])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("bits", [4, 16])
@pytest.mark.parametrize("share", [0.65, 0.85, 0.95])
def test_streamed_layers_change_no_bit(load, deep, bits, share, backend):
    engine = load(deep, share, bits, backend)
    assert "layers (" in engine.summary
    assert_same_bits(answer(engine), answer(load(deep, 100, bits)))


def test_every_budget_is_kept_or_refused(deep):
    model, source = from_files(deep)
    settings = Settings(bits=16, ctx=CONTEXT)
    whole = fixed_bytes(Footprint(model, source, 16, CONTEXT), CONTEXT)
    streamed = []
    for available in range(whole // 10, 2 * whole, whole // 40):
        try:
            plan = make_plan(model, source, settings, Budget(available))
        except ComputeError:
            assert not streamed, "a smaller budget was accepted"
            continue
        assert plan.held_bytes + plan.state_bytes + plan.scratch_bytes <= available
        streamed.append(plan.streamed_layers)
    assert streamed == sorted(streamed, reverse=True)
    assert {0, 4, 5, 6, 7} <= set(streamed)


def test_a_token_reads_the_streamed_layers_once(load, deep):
    engine = load(deep, 0.7, 16)
    plan = engine.plan
    before = engine.counters()
    for token in prompt(20):
        engine.forward([token])
    read = engine.counters()["disk_bytes"] - before["disk_bytes"]
    misses = engine.counters()["expert_misses"]
    trunk_reads = (read - misses * plan.expert_bytes / (8 * 12)) / plan.streamed_trunk_bytes
    assert trunk_reads == pytest.approx(20, abs=1.5)  # the next token's are under way


def test_a_shard_cut_short_in_mid_run_is_named_until_the_next_load(load, deep, tmp_path):
    folder = shutil.copytree(deep, tmp_path / "model")
    engine = load(folder, 0.7, 16)
    expected = answer(engine)
    shard = Checkpoint(folder).tensor("model.layers.7.self_attn.o_proj.weight").path
    whole = shard.read_bytes()
    shard.write_bytes(whole[:100])
    with pytest.raises(CheckpointError, match=shard.name):
        answer(engine)
    shard.write_bytes(whole)
    assert_same_bits(answer(load(folder, 0.7, 16)), expected)
