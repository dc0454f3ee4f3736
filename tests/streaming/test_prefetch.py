"""Reading the next layer's experts on a guess."""

import random

import numpy as np
import pytest

from colibri_py.options import Settings
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.phase import Phase
from colibri_py.state.sequence import Batch, Sequence
from colibri_py.streaming.prefetch import PrefetchPolicy
from colibri_py.streaming.streamer import ExpertStreamer
from colibri_py.weights.sources.folder import FolderSource
from colibri_py.weights.sources.shards import Checkpoint
from tests.engine import running
from tests.engine.pretend_gpu import PretendGpu
from tests.engine.running import assert_same_bits, load, load_engine, prompt

GUESSES = {rank: 100 + rank for rank in range(16)}
IDS = prompt(12)
ONE_SLOT, FEW_SLOTS, MANY_SLOTS = 0, 0.00006, 0.00015


def teach(policy, right_ranks, layers):
    """How many of these layers ran the next router."""
    asked = 0
    for _ in range(layers):
        if policy.should_guess():
            asked += 1
            policy.score(GUESSES, {GUESSES[rank] for rank in right_ranks})
    return asked


def test_only_the_best_few_are_read_and_only_ranks_that_pay():
    policy = PrefetchPolicy()
    assert teach(policy, range(16), 50) == 50
    assert policy.choose(GUESSES) == list(range(100, 108))
    assert teach(policy, range(3), 50) > 0
    assert policy.choose(GUESSES) == [100, 101, 102]


def test_it_stops_when_it_does_not_pay_and_a_probe_starts_it_again():
    policy = PrefetchPolicy()
    teach(policy, [], 100)
    assert policy.choose(GUESSES) == []
    assert teach(policy, [], 170) == 10
    teach(policy, range(4), 400)
    assert policy.choose(GUESSES) == [100, 101, 102, 103]
    assert teach(policy, range(4), 50) == 50


class SlowReader:
    """Holds jobs back and lets them through in random order, guesses only now and then."""

    def __init__(self, reader):
        self.events = []
        self.counters = reader.counters
        self._reader = reader
        self._random = random.Random(0)
        self._jobs = {}  # by ticket: the transfers, and "demand", "background" or "started"

    def submit(self, ticket, transfers, background=False):
        assert ticket not in self._jobs, "the slot is still being read into"
        kind = self._random.choice(["background", "started"]) if background else "demand"
        self._jobs[ticket] = transfers, kind
        self.events.append("guess" if background else "read")

    def promote(self, ticket):
        self._jobs[ticket] = self._jobs[ticket][0], "demand"
        self.events.append("promote")

    def withdraw(self, ticket):
        dropped = self._jobs[ticket][1] == "background"
        if dropped:
            del self._jobs[ticket]
        self.events.append("withdraw" if dropped else "too late")
        return dropped

    def collect(self, wait=True):
        if not wait and (not self._jobs or self._random.random() < 0.7):
            return []
        ticket = self._random.choice(list(self._jobs))
        self._reader.submit(ticket, self._jobs.pop(ticket)[0])
        while not self._reader.collect():
            pass
        return [ticket]

    def cancel(self):
        self._jobs.clear()


@pytest.fixture
def readers(monkeypatch):
    """The readers of the engines that a test loads, each made slow."""
    made, open_reader = [], FolderSource.open_reader

    def open_slow_reader(source):
        made.append(SlowReader(open_reader(source)))
        return made[-1]

    monkeypatch.setattr(FolderSource, "open_reader", open_slow_reader)
    return made


def decode(engine):
    return np.concatenate([engine.forward([token]) for token in IDS])


def force_guesses(monkeypatch, folder, *, right):
    """Have every layer guess, and read, just the next layer's experts or just others."""
    trace = running.trace(load(folder), IDS)
    routed = [ids for name, ids in trace.items() if name.endswith("expert_ids")]
    experts = range(1 + max(ids.max() for ids in routed))
    chosen = (ids[token].tolist() for token in range(len(IDS)) for ids in routed[1:])
    guesses = (ids if right else [e for e in experts if e not in ids][:4] for ids in chosen)
    plan = ExpertStreamer._plan_guesses
    monkeypatch.setattr(ExpertStreamer, "_plan_guesses", lambda self, _: plan(self, next(guesses)))
    monkeypatch.setattr(PrefetchPolicy, "score", lambda *_: None)


@pytest.mark.parametrize("right", [True, False])
@pytest.mark.parametrize("expert_cache", [ONE_SLOT, FEW_SLOTS, MANY_SLOTS])
@pytest.mark.parametrize("queued", [False, True])
def test_forced_guesses_change_no_bit(tiny_k3, readers, monkeypatch, right, expert_cache, queued):
    expected = decode(load(tiny_k3))
    settings = Settings("cpu", bits=32, exact=True, threads=1, ctx=64, expert_cache=expert_cache)
    engine = load_engine(tiny_k3, settings, backend=PretendGpu() if queued else None)
    force_guesses(monkeypatch, tiny_k3, right=right)
    assert_same_bits(decode(engine), expected)

    counters, events = engine.counters(), set(readers[-1].events)
    assert counters["prefetch_hits"] == (counters["prefetches"] if right else 0)
    if queued and expert_cache == ONE_SLOT:  # a GPU keeps that slot until the next layer
        assert counters["prefetches"] == 0
    else:
        assert events == {"read", "guess", *(["promote"] if right else ["withdraw", "too late"])}
    if right:
        assert counters["disk_reads"] == counters["expert_misses"]


@pytest.mark.parametrize("model", ["tiny_k3", "tiny_granite"])
def test_each_family_guesses_right_in_decode_and_never_in_prefill(request, model):
    folder = request.getfixturevalue(model)
    engine = load(folder, expert_cache=ONE_SLOT)
    engine.forward(IDS)
    assert engine.counters()["prefetches"] == 0
    engine.reset()
    assert_same_bits(decode(engine), decode(load(folder)))
    assert engine.counters()["prefetch_hits"] > 0


@pytest.mark.parametrize("expert_cache", [ONE_SLOT, MANY_SLOTS])
def test_a_draft_guesses_too(tiny_granite, readers, expert_cache):
    expected = decode(load(tiny_granite))
    engine, sequence = load(tiny_granite, expert_cache=expert_cache), Sequence(IDS)
    for start in range(0, 9, 2):
        span = sequence.span(start + 3)
        (logits,) = engine.run(Batch(Phase.VERIFY, [span], 3))
        engine.commit(span, 2)
        assert_same_bits(logits, expected[start : start + 3])
    assert engine.counters()["prefetches"] > 0


def test_the_guesses_are_the_next_routers_choice_for_this_layers_input(tiny_granite, monkeypatch):
    guessed = []
    monkeypatch.setattr(ExpertStreamer, "_plan_guesses", lambda _, ranked: guessed.append(ranked))
    trace = running.trace(load(tiny_granite, expert_cache=ONE_SLOT), [7])
    assert len(guessed) == sum(name.endswith("expert_ids") for name in trace) - 1 > 0
    for layer, ranked in enumerate(guessed):
        name = f"model.layers.{layer + 1}.block_sparse_moe.router.layer.weight"
        logits = Checkpoint(tiny_granite).floats(name) @ trace[f"layer.{layer}.nrm_mlp"][0]
        assert ranked == np.argsort(-logits)[: len(ranked)].tolist()


def test_a_resident_program_has_no_early_router(tiny_k3, monkeypatch):
    monkeypatch.setattr(
        Graph, "early_router", lambda *_: pytest.fail("an early router was recorded")
    )
    load(tiny_k3).forward([7])


def test_with_two_slots_a_read_is_under_way_while_an_expert_is_computed(
    tiny_k3, readers, monkeypatch
):
    deliver, idle_drive = ExpertStreamer.deliver, []

    def watched(streamer, late):
        def note_and_compute():
            if streamer._turn.waiting:
                idle_drive.append(not readers[-1]._jobs and not streamer._turn.landed)
            late.compute()

        deliver(streamer, late._replace(compute=note_and_compute))

    monkeypatch.setattr(ExpertStreamer, "deliver", watched)
    slot_bytes = load(tiny_k3, expert_cache=ONE_SLOT).plan.slot_bytes
    load(tiny_k3, expert_cache=2.5 * slot_bytes / 1e9).forward(IDS)
    assert idle_drive and not any(idle_drive)
