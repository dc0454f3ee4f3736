"""A discrete card that is smaller than the model, pretended and real."""

import re
from dataclasses import replace

import numpy as np
import pytest

from colibri_py import Model
from colibri_py.errors import ComputeError
from colibri_py.memory.budget import Budget
from colibri_py.memory.footprint import Footprint
from colibri_py.memory.planner import make_plan
from colibri_py.options import Settings
from colibri_py.runtime.backend import gpu_backend
from colibri_py.runtime.phase import Phase
from colibri_py.state.sequence import Batch, Sequence
from colibri_py.streaming.split import SplitPolicy
from colibri_py.streaming.uses import Uses
from tests.engine.pretend_gpu import PretendCard
from tests.engine.running import Tracer, assert_same_bits, fixed_bytes, load, load_engine, prompt
from tests.support.backends import CARDS
from tests.support.building import from_files
from tests.support.tiny_models import write_k3

CONTEXT, CHUNK, BITS = 64, 16, 16
SETTINGS = Settings("cuda", bits=BITS, exact=True, ctx=CONTEXT, chunk=CHUNK, threads=2)
PLENTY = 10**9


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return write_k3(tmp_path_factory.mktemp("deep"), layers=9)


@pytest.fixture(scope="module")
def needs(deep):
    return Footprint(*from_files(deep), BITS, CONTEXT, page_bits=32)


@pytest.fixture(scope="module")
def expected(deep):
    return answer(load(deep, bits=BITS))


@pytest.fixture(params=CARDS)
def start(request, deep, monkeypatch):
    def start(budget):
        card = (
            PretendCard()
            if request.param == "pretended"
            else gpu_backend(request.param, exact=True)
        )
        monkeypatch.setattr("colibri_py.engine.loader.plannable_memory", lambda *_: budget)
        return load_engine(deep, SETTINGS, backend=card)

    return start


def answer(engine):
    engine.reset()
    rows = [engine.forward(prompt(21), all_logits=True)]
    return np.concatenate(rows + [engine.forward([token]) for token in prompt(8)])


def with_slots(needs, slots):
    state = needs.state.bytes_for(CONTEXT)
    return needs.trunk_bytes + state + needs.scratch_bytes(CHUNK) + slots * needs.slot_bytes


@pytest.mark.parametrize("card_slots", [1, 2, 5, 30])
@pytest.mark.parametrize("host_slots", [32, 1000])
def test_experts_behind_the_card_change_no_bit(
    start, needs, expected, monkeypatch, card_slots, host_slots
):
    monkeypatch.setattr(SplitPolicy, "uploads", lambda _, missing: missing // 2)
    engine = start(Budget(with_slots(needs, card_slots), host_slots * needs.slot_bytes))
    assert_same_bits(answer(engine), expected)
    counters = engine.counters()
    assert counters["card_uploads"] and counters["cpu_experts"]
    assert counters["card_hits"] or card_slots < 30
    assert (counters["disk_bytes"] == 0) == (host_slots == 1000) == ("all exp" in engine.summary)


@pytest.mark.parametrize("host_slots", [38, 1000])
def test_the_card_and_the_host_count_only_kept_rows(
    start, needs, expected, monkeypatch, host_slots
):
    monkeypatch.setattr(Footprint, "verified_row_bytes", lambda _: 0)  # It dwarfs tiny experts.
    engine = start(Budget(with_slots(needs, 36), host_slots * needs.slot_bytes))
    assert engine.plan.host.holds_experts
    tracer, counted, add = Tracer(), {}, Uses.add

    def noting(uses, layer, experts):
        counted.setdefault(uses, {}).setdefault(layer, []).append(experts[::-1])
        add(uses, layer, experts)

    monkeypatch.setattr(Uses, "add", noting)
    engine.record_with(tracer)
    spans = [Sequence(ids).span(3) for ids in ([5, 6, 7], [8, 9, 10])]
    engine.run(Batch(Phase.VERIFY, spans[:1], 3))  # never committed
    engine.run(Batch(Phase.VERIFY, spans, 3))
    engine.commit(spans[0], 1)
    engine.commit(spans[1], 2)
    routes = [passes[-1] for name, passes in tracer.seen.items() if name.endswith("expert_ids")]
    kept = {layer: ids[[0, 3, 4]].tolist() for layer, ids in enumerate(routes)}
    assert list(counted.values()) == [kept] * (2 if host_slots == 38 else 1)
    engine.record_with(None)
    assert_same_bits(answer(engine), expected)


def test_the_cpu_takes_the_experts_of_a_prompt_that_have_few_rows(start, needs, monkeypatch):
    monkeypatch.setattr(SplitPolicy, "uploads", lambda _, missing: 0)
    engine = start(Budget(with_slots(needs, 5), PLENTY))
    tracer = Tracer()
    engine.record_with(tracer)
    engine.forward(prompt(CHUNK))
    routes = [ids for name, (ids,) in tracer.seen.items() if name.endswith("expert_ids")]
    rows = np.concatenate([np.unique(ids, return_counts=True)[1] for ids in routes])
    counters = engine.counters()
    assert counters["cpu_experts"] == (rows <= 4).sum() > 0
    assert counters["card_uploads"] == (rows > 4).sum() > 0


def test_a_request_with_a_seed_leaves_the_cpu_out(deep, needs, monkeypatch):
    monkeypatch.setattr(SplitPolicy, "uploads", lambda _, missing: 0)
    budget = Budget(with_slots(needs, 5), PLENTY)
    monkeypatch.setattr("colibri_py.engine.loader.plannable_memory", lambda *_: budget)
    card = PretendCard()
    card.exact = False
    engine = load_engine(deep, replace(SETTINGS, exact=False), backend=card)
    model = Model(deep, engine.engine, None, None)
    model.generate(prompt(5), max_tokens=3, seed=1)
    assert engine.counters()["cpu_experts"] == 0
    model.generate(prompt(5), max_tokens=3, temperature=0)
    assert engine.counters()["cpu_experts"] > 0


@pytest.mark.parametrize("layers_in_host", [2, 1000])
def test_layers_behind_the_card_change_no_bit(start, needs, expected, layers_in_host):
    host = layers_in_host * max(needs.layer_bytes.values())
    engine = start(
        Budget(int(0.7 * fixed_bytes(needs, CONTEXT)) + needs.scratch_bytes(CHUNK), host)
    )
    assert "streamed from RAM" in engine.summary
    assert ("streamed from disk" in engine.summary) == (layers_in_host == 2)
    for _ in range(2):
        assert_same_bits(answer(engine), expected)


def test_an_interrupted_pass_leaves_no_half_copied_expert(start, needs, expected):
    engine = start(Budget(with_slots(needs, 6), PLENTY))
    for last_step in range(1, 12):
        steps = iter(range(last_step))

        def interrupt(_, steps=steps):
            if next(steps, None) is None:
                raise KeyboardInterrupt

        engine.reset()
        with pytest.raises(KeyboardInterrupt):
            engine.forward(prompt(9), progress=interrupt)
    assert_same_bits(answer(engine), expected)


def test_both_budgets_are_kept(deep, needs):
    model, source = from_files(deep)
    whole = with_slots(needs, 0) + needs.expert_bytes
    for own in range(with_slots(needs, 1) * 3 // 4, whole, whole // 7):
        for host in range(0, whole, whole // 5):
            plan = make_plan(model, source, SETTINGS, Budget(own, host))
            assert plan.held_bytes + plan.state_bytes + plan.scratch_bytes <= own
            assert plan.host.held_bytes <= host


def test_too_little_vram_is_refused_with_the_least_that_works(deep):
    def start(vram):
        return load_engine(deep, Settings(bits=BITS, vram=vram), backend=PretendCard())

    with pytest.raises(ComputeError, match="within --vram") as refusal:
        start(0.0001)
    start(float(re.search(r"the least is --vram ([\d.]+)", str(refusal.value))[1])).forward([1])


@pytest.mark.parametrize(("cpu_s", "uploads"), [(0.01, 0), (1, 8), (3, 12), (100, 16)])
def test_the_split_lets_the_bus_and_the_cpu_end_together(cpu_s, uploads):
    split = SplitPolicy(upload_s=1)
    for _ in range(100):
        split.record_cpu(4, 4 * cpu_s)
    assert split.uploads(16) == uploads


def test_a_cpu_that_was_slow_is_tried_again():
    split = SplitPolicy(upload_s=1)
    split.record_cpu(1, 1000)
    assert min(split.uploads(16) for _ in range(200)) < 16
