"""Memory follows the tokens in use, and comes out of the expert cache."""

import pytest

import colibri_py
from colibri_py.engine import Cursor, load_engine
from colibri_py.errors import ComputeError
from colibri_py.memory.budget import Budget
from colibri_py.memory.footprint import Footprint
from colibri_py.options import Settings
from colibri_py.runtime.backend import gpu_backend
from colibri_py.runtime.forward import ForwardPass
from colibri_py.runtime.phase import Phase
from tests.engine.pretend_gpu import PretendCard
from tests.engine.running import assert_same_bits, prompt
from tests.support.backends import CARDS
from tests.support.building import from_files
from tests.support.tiny_models import write_granite, write_k3

LONG = 2000
EXACT = {"bits": 16, "exact": True, "threads": 2, "chunk": 64}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its experts take a few times as much as the state of a long prompt."""
    return write_granite(tmp_path_factory.mktemp("model"), intermediate_size=512)


@pytest.fixture(scope="module")
def needs(folder):
    return Footprint(*from_files(folder), 16, LONG, page_bits=32)


@pytest.fixture(scope="module")
def expected(folder):
    return Cursor(load_engine(folder, Settings("cpu", **EXACT))).prefill(prompt(LONG))


@pytest.fixture
def limit(needs, monkeypatch):
    """Leaves later loads the first state and scratch, and this share of the experts."""

    def limit(share, host=0):
        first = needs.state.bytes_for(1024) + needs.scratch_bytes(64)
        budget = Budget(needs.trunk_bytes + first + int(share * needs.expert_bytes), host)
        monkeypatch.setattr(
            "colibri_py.engine.loader.plannable_memory",
            lambda backend, _: Budget(host) if host and backend.uses_host_memory else budget,
        )
        return budget

    return limit


def held(engine):
    """The bytes of the experts, and of all that the backend holds."""
    loaded = engine._loaded
    experts, others = loaded.placement.expert_bytes, loaded.room.store.held_bytes
    if loaded.backend.uses_host_memory:
        others += engine.snapshots.host_bytes()
    return experts, engine.plan.trunk_bytes + experts + others + loaded.recordings.scratch_bytes


def test_a_short_prompt_takes_the_same_in_any_context(tiny_granite):
    def held_with(ctx):
        with colibri_py.load(tiny_granite, backend="cpu", ctx=ctx) as model:
            model.generate(prompt(20), max_tokens=3)
            return model._engine.backend.allocated_bytes

    assert held_with(131072) == pytest.approx(held_with(1024), rel=0.02)


def test_the_expert_cache_is_the_same_in_any_context(folder, limit):
    limit(0.8)
    small, large = (load_engine(folder, Settings("cpu", ctx=n, **EXACT)) for n in (1024, LONG))
    assert small.plan.cache_slots == large.plan.cache_slots is not None


@pytest.mark.parametrize("place", ["cpu", "card"])
@pytest.mark.parametrize("share", [0.8, 1.001], ids=["streamed", "resident"])
def test_a_growing_context_takes_from_the_experts_and_gives_back(
    folder, limit, expected, place, share
):
    budget = limit(share, host=10**9 if place == "card" else 0)
    backend = PretendCard() if place == "card" else None
    engine = load_engine(folder, Settings("cpu", **EXACT), backend=backend)
    assert (engine.plan.cache_slots is None) == (share > 1)
    at_first, cursor, totals = held(engine)[0], Cursor(engine), []
    logits = cursor.prefill(prompt(LONG), progress=lambda _: totals.append(held(engine)[1]))
    assert_same_bits(logits, expected)
    assert max(totals) <= budget.own
    assert "a cache of" in engine.summary
    shrunk = held(engine)[0]
    assert shrunk <= at_first - 8 * engine._loaded.room.store.layout.page_bytes * 0.9

    del cursor
    Cursor(engine).prefill(prompt(5))
    assert held(engine)[0] == pytest.approx(at_first, abs=engine.plan.slot_bytes)


@pytest.mark.parametrize("place", CARDS)
def test_what_a_cards_cache_gives_up_is_freed(folder, limit, place):
    limit(0.8, host=10**9)
    card = PretendCard() if place == "pretended" else gpu_backend(place, exact=True)
    engine, peaks = load_engine(folder, Settings("cuda", **EXACT), backend=card), []
    for _ in range(3):
        Cursor(engine).prefill(prompt(1100))
        peaks.append(card.peak_vram_bytes())
    if place != "pretended":
        assert peaks[2] - peaks[0] < engine.plan.slot_bytes
    else:
        holder = engine._loaded.placement._resizable
        assert set() < holder._uploader.targets <= set(holder.memory.slabs)


def test_the_whole_default_context_fits_whatever_came_before(folder, limit):
    budget = limit(0.15)
    with colibri_py.load(folder, backend="cpu", **EXACT) as model:
        assert model._engine.plan.context_bound == "budget"
        unfinished = model.stream(prompt(300), temperature=0, max_tokens=3)
        next(unfinished)
        model.generate(prompt(200), max_tokens=1)
        model.generate(prompt(model.context - 2), max_tokens=2)
        assert held(model._engine)[1] <= budget.own
        with pytest.raises(colibri_py.InputError, match="the most that the memory budget holds"):
            model.generate(prompt(model.context + 1))
        again = model.generate(prompt(300), temperature=0, max_tokens=3)
        assert unfinished.run_to_end().ids == again.ids


def test_memory_that_another_program_took_is_not_counted_on(folder, monkeypatch, expected):
    engine = load_engine(folder, Settings("cpu", **EXACT))
    monkeypatch.setattr("colibri_py.runtime.backend.available_memory", lambda: 0)
    at_first = held(engine)[0]
    assert_same_bits(Cursor(engine).prefill(prompt(LONG)), expected)
    assert held(engine)[0] < at_first


def test_with_no_memory_left_to_take_the_error_says_so(folder, monkeypatch):
    engine = load_engine(folder, Settings("cpu", expert_cache=0, **EXACT))
    monkeypatch.setattr("colibri_py.runtime.backend.available_memory", lambda: 0)
    with pytest.raises(ComputeError, match=r"out of memory: 1088 tokens need [\d,]+ bytes"):
        Cursor(engine).prefill(prompt(LONG))


def test_behind_a_small_card_idle_snapshots_wait_in_ram(folder, limit, monkeypatch):
    limit(0.5, host=10**9)
    card = PretendCard()
    monkeypatch.setattr("colibri_py.engine.selection.gpu_backend", lambda name, exact: card)
    first, options = prompt(1000), {"temperature": 0, "max_tokens": 3}
    cold = colibri_py.load(folder, backend="cpu", reuse=False, **EXACT)
    expected = cold.generate(first + prompt(3), **options)
    with colibri_py.load(folder, backend="cuda", **EXACT) as model:
        experts = held(model._engine)[0]
        model.generate(first, **options)
        model.generate(prompt(1001), **options)
        assert sum(block.parked is not None for block in model._engine.snapshots.blocks()) >= 8
        assert held(model._engine)[0] == experts
        card.runs_left = 0  # What is in RAM outlasts the card.
        model.generate(prompt(7), **options)
        result = model.generate(first + prompt(3), **options)
    assert (result.ids, result.stats.cached_tokens) == (expected.ids, 1000)


@pytest.mark.parametrize("rows", [257, 300, 511])
def test_a_ragged_tile_keeps_within_the_budget(folder, needs, monkeypatch, rows):
    budget = Budget(needs.trunk_bytes + needs.expert_bytes)
    monkeypatch.setattr("colibri_py.engine.loader.plannable_memory", lambda *_: budget)
    engine = load_engine(folder, Settings("cpu", **EXACT | {"chunk": 512, "ctx": 512}))
    Cursor(engine).prefill(prompt(rows))
    assert held(engine)[1] <= budget.own


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    return write_k3(tmp_path_factory.mktemp("k3"))


def test_the_whole_context_fits_after_a_second_recurrent_state(recurrent, monkeypatch):
    needs = Footprint(*from_files(recurrent), 16, 1280, page_bits=32)
    fixed = needs.trunk_bytes + needs.scratch_bytes(64) + needs.slot_bytes
    budget = Budget(fixed + needs.state.bytes_for(1280))
    monkeypatch.setattr("colibri_py.engine.loader.plannable_memory", lambda *_: budget)
    engine = load_engine(recurrent, Settings("cpu", **EXACT))
    first, second = Cursor(engine), Cursor(engine)
    first.prefill(prompt(3))
    second.prefill(prompt(3))
    assert (engine.context, first.sequence.computed) == (1280, 3)
    second.prefill(prompt(1277))
    assert held(engine)[1] <= budget.own


def test_a_few_idle_sequences_keep_their_state_beside_a_streaming_cache(folder, limit):
    limit(0.8)
    engine = load_engine(folder, Settings("cpu", **EXACT))
    idle, running = Cursor(engine), Cursor(engine)
    idle.prefill(prompt(100))
    running.prefill(prompt(1100))
    assert idle.sequence.computed == 100


def test_snapshots_of_a_long_prompt_never_grow_the_cache(folder, limit):
    limit(0.9)
    model, sizes = colibri_py.load(folder, backend="cpu", **EXACT | {"chunk": 512}), []
    stream = model.stream(prompt(2560), progress=lambda _: sizes.append(held(model._engine)[0]))
    next(stream)
    assert sizes == sorted(sizes, reverse=True)
    assert held(model._engine)[0] <= sizes[-1] < sizes[0]


def test_prompts_of_new_lengths_leave_decoding_recorded(tiny_granite, monkeypatch):
    model, phases, record = colibri_py.load(tiny_granite, backend="cpu"), [], ForwardPass.__init__

    def noting(self, network, memory, scratch, shape, hook):
        phases.append(shape.phase)
        record(self, network, memory, scratch, shape, hook)

    monkeypatch.setattr(ForwardPass, "__init__", noting)
    for length in 5, 40, 90, 120, 300:
        model.generate(prompt(length), max_tokens=2)
    assert set(phases) == {Phase.PREFILL}
