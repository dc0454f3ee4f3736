"""Whatever the schedule, a sequence has the bits that it has alone, and no page is leaked."""

import gc
import random
from functools import partial

import numpy as np
import pytest

from colibri_py.engine import Cursor, load_engine
from colibri_py.options import Settings
from colibri_py.runtime.phase import Phase
from colibri_py.state.sequence import Batch, Sequence, Span
from colibri_py.state.snapshots import branch
from tests.engine.running import assert_same_bits, prompt
from tests.support.backends import GPU_NAMES, needs_gpu
from tests.support.tiny_families import WRITERS
from tests.support.tiny_models import write_granite, write_k3

BACKENDS = ["cpu", *(pytest.param(name, marks=needs_gpu(name)) for name in GPU_NAMES)]
SHARED, LENGTH = 126, 150  # so that the texts part shortly before a page's edge
MOST_SEQUENCES = 4


@pytest.fixture(scope="module", params=WRITERS)
def folder(request, tmp_path_factory):
    return WRITERS[request.param](tmp_path_factory.mktemp("model") / request.param)


class Schedule:
    """Random steps on a few sequences, each of which follows one of three texts."""

    def __init__(self, engine, alone, seed, check):
        self.done = set()
        self._engine, self._check, self._random = engine, check, random.Random(seed)
        self._texts = [prompt(SHARED) + prompt(LENGTH + n)[: LENGTH - SHARED] for n in range(3)]
        self._expected = [Cursor(alone).prefill(text, all_logits=True) for text in self._texts]
        self._sequences = {}  # each with its text's number
        self._start(None)
        self._run(Phase.PREFILL, {next(iter(self._sequences)): SHARED - 2}, outputs=1)

    def play(self, steps):
        actions = [self.fork, self.fork, self.prefill, self.decode, self.verify, self.interrupt]
        for action in self._random.sample(actions * steps, len(actions) * steps):
            action()

    def fork(self):
        if len(self._sequences) == MOST_SEQUENCES:
            del self._sequences[max(self._sequences, key=lambda each: each.computed)]
        self._start(self._random.choice(list(self._sequences)))

    def prefill(self):
        self._run(Phase.PREFILL, self._some(1, 5), outputs=self._random.choice([1, 2, 5]))

    def decode(self):
        self._run(Phase.DECODE, self._some(1, 1), outputs=1)

    def verify(self):
        """Each span has right ids and then wrong ones, and keeps only the right."""
        lengths = self._some(2, 4)
        kept = {each: self._random.randint(0, length) for each, length in lengths.items()}
        self._run(Phase.VERIFY, lengths, outputs=4, kept=kept)

    def interrupt(self):
        """Wrong ids go in and are never committed. What is left of the sequence must be right."""
        sequence, length = self._some(2, 3).popitem()
        phase, before = self._random.choice([Phase.PREFILL, Phase.VERIFY]), sequence.computed
        assert self._engine.run(Batch(phase, [Span(sequence, before, [7] * length)]))
        self._engine.with_state(lambda room: None)
        if self._engine.can_rewind or phase is Phase.VERIFY:
            assert sequence.computed == before
        else:
            assert sequence.computed == 0
            self._run(Phase.PREFILL, {sequence: before}, outputs=1)

    def _start(self, parent):
        text = self._random.randrange(len(self._texts))
        if parent is None:
            self._sequences[Sequence(self._texts[text])] = text
            return
        tokens = parent.computed
        if self._engine.can_rewind:
            tokens -= self._random.randint(0, 6)
        text = text if tokens <= SHARED else self._sequences[parent]
        child = Sequence(self._texts[text])

        def start(room):
            room.track(child)
            slot = parent.slot and room.store.parked_copy(parent.slot)
            branch(room.store, child, tokens, parent.pages, slot)

        self._engine.with_state(start)
        self._sequences[child] = text

    def _some(self, shortest, longest):
        for each in [each for each in self._sequences if each.computed + longest > LENGTH]:
            each.drop_state()
            self._run(Phase.PREFILL, {each: SHARED}, outputs=1)
        count = self._random.randint(1, len(self._sequences))
        chosen = self._random.sample(list(self._sequences), count)
        return {each: self._random.randint(shortest, longest) for each in chosen}

    def _run(self, phase, lengths, outputs, kept=None):
        kept = kept or lengths
        spans = [each.span(each.computed + kept[each]) for each in lengths]
        spans = [s._replace(ids=s.ids + [7] * (lengths[s.sequence] - len(s.ids))) for s in spans]
        for span, rows in zip(spans, self._engine.run(Batch(phase, spans, outputs)), strict=True):
            right = range(span.end - len(rows), span.start + kept[span.sequence])
            if right:
                expected = self._expected[self._sequences[span.sequence]]
                self._check(rows[: len(right)], expected[right.start : right.stop])
            self._engine.commit(span, kept[span.sequence])
            if span.start < 128 < span.end:
                self.done.add("across an edge")
            if 0 < kept[span.sequence] < len(span.ids):
                self.done.add("rolled back")
        if len({len(span.ids) for span in spans}) > 1:
            self.done.add("beside others")


def blocks_in_use(engine):
    store = engine.with_state(lambda room: room.store)
    return sum(len(pool.blocks()) for pool in store.pools)


def play(engine, alone, seed, check):
    gc.disable()  # Pages are freed at once, and not when a collector happens to run.
    try:
        schedule = Schedule(engine, alone, seed, check)
        schedule.play(steps=5)
        assert schedule.done == {"across an edge", "rolled back", "beside others"}
        assert blocks_in_use(engine) > 0
        del schedule
        assert blocks_in_use(engine) == 0
    finally:
        gc.enable()


@pytest.mark.parametrize(("seed", "expert_cache"), [(1, None), (2, 0.0001)])
@pytest.mark.parametrize("backend", BACKENDS)
def test_exact_bits_follow_no_schedule(folder, backend, seed, expert_cache):
    settings = {"bits": 16, "exact": True, "threads": 2, "ctx": 256}
    engine = load_engine(folder, Settings(backend, expert_cache=expert_cache, **settings))
    assert engine.backend_name == backend
    engine.backend.tile_rows = 7 if backend == "cpu" else 64  # Tiles cut through spans.
    play(engine, load_engine(folder, Settings("cpu", **settings)), seed, assert_same_bits)


@pytest.mark.parametrize(
    "write",
    [partial(write_k3, num_experts_per_token=12), partial(write_granite, num_experts_per_tok=8)],
    ids=["kimi_k3", "granitemoe"],
)
@pytest.mark.parametrize("backend", BACKENDS)
def test_fast_logits_stay_as_near_to_exact_as_they_are_alone(tmp_path, write, backend):
    """Every token takes every expert here, so that no rounding can tip a choice."""
    folder = write(tmp_path)
    exact = load_engine(folder, Settings("cpu", bits=16, exact=True, ctx=256))
    fast = load_engine(folder, Settings(backend, bits=16, ctx=256))
    ids, errors = prompt(LENGTH), []

    def error(actual, expected):
        return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)

    expected = Cursor(exact).prefill(ids, all_logits=True)[SHARED:]
    prefilled, cursor = Cursor(fast).prefill(ids, all_logits=True)[SHARED:], Cursor(fast)
    cursor.prefill(ids[:SHARED])
    decoded = np.concatenate([cursor.decode(token) for token in ids[SHARED:]])
    del cursor
    alone = max(error(rows, expected).max() for rows in (prefilled, decoded))
    play(fast, exact, 1, lambda *rows: errors.extend(error(*rows)))
    assert 0 < max(errors) <= 2 * alone
