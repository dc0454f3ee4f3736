"""A window frees its old pages, and no logit can tell."""

import hashlib
import struct
from itertools import cycle

import numpy as np
import pytest

import colibri_py
from colibri_py.engine import Cursor, load_engine
from colibri_py.generate.crowd import Crowd
from colibri_py.generate.sampler import Sampler
from colibri_py.memory.budget import Budget
from colibri_py.memory.footprint import Footprint
from colibri_py.memory.planner import make_plan
from colibri_py.options import Settings
from colibri_py.runtime.handles import Cache
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.state_layout import StateLayout, kept_pages, most_pages
from colibri_py.state.sequence import Batch, Sequence, Span
from tests.engine.pretend_gpu import PretendCard
from tests.engine.running import assert_close, assert_same_bits, prompt
from tests.support.building import from_files
from tests.support.tiny_families import write_qwen3
from tests.support.tiny_qwen3_5 import write_qwen3_5

EXACT = {"bits": 16, "exact": True, "threads": 1}
MIXED, ALL_LOCAL = (5, None, 300, 130), (5, 130, 130, 5)
TEXT = prompt(700)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_qwen3(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def windows(request, monkeypatch):
    """Gives the layers these windows in turn, since a config can state only one."""
    sizes = getattr(request, "param", MIXED)
    turns = cycle(sizes)
    monkeypatch.setattr(
        "colibri_py.nn.gqa.Cache", lambda heads, width, *_, **__: Cache(heads, width, next(turns))
    )
    return sizes


@pytest.fixture
def ask(monkeypatch):
    """Gives the tokens that were reused, the reply and its logits."""
    rows, sample = [], Sampler.sample
    monkeypatch.setattr(Sampler, "sample", lambda *a: rows.append(a[1].copy()) or sample(*a))

    def ask(model, ids):
        rows.clear()
        result = model.generate(ids, max_tokens=3, temperature=0)
        return result.stats.cached_tokens, result.ids, np.array(rows)

    return ask


def load(folder, **settings):
    return colibri_py.load(folder, backend="cpu", **EXACT | settings)


def engine_of(folder, **settings):
    return load_engine(folder, Settings("cpu", **EXACT | settings))


def in_one_pass(folder, ids):
    """Nothing is freed until a pass is committed."""
    return Cursor(engine_of(folder, chunk=len(ids))).prefill(ids, all_logits=True)


def store_of(engine):
    return engine.with_state(lambda room: room.store)


@pytest.mark.parametrize("window", [1, 5, 96, 97, 98, 130, 300])
@pytest.mark.parametrize("rows", [1, 2, 128, 200])
def test_the_plans_count_of_pages_is_reached_and_never_passed(window, rows):
    counts = (len(kept_pages(window, start, start + rows)) for start in range(1000))
    assert max(counts) == most_pages(window, 10_000, rows)


@pytest.mark.parametrize("windows", [MIXED, ALL_LOCAL], indirect=True)
def test_windows_stop_growing_and_change_no_bit(folder, windows):
    ids = prompt(1500)
    engine = engine_of(folder, chunk=100)
    cursor, store = Cursor(engine), store_of(engine)
    at_first = {window: pool.held_bytes for window, pool in store.pages.items()}
    rows = [cursor.prefill(ids[:1270], all_logits=True)]
    rows += [cursor.decode(token) for token in ids[1270:1320]]
    rows.append(cursor.prefill(ids[1320:], all_logits=True))
    assert_same_bits(np.concatenate(rows), in_one_pass(folder, ids))
    in_use = {window: len(pool.blocks()) for window, pool in store.pages.items()}
    assert in_use == {w: {None: 12, 5: 1, 130: 2, 300: 3}[w] for w in windows}
    assert all(store.pages[w].held_bytes == at_first[w] for w in windows if w)


def test_drafts_and_passes_that_are_not_committed_free_nothing(folder):
    engine, expected = engine_of(folder), in_one_pass(folder, TEXT)
    sequence = Sequence(TEXT)
    for phase, wrong, kept in [
        (Phase.PREFILL, 0, 280),
        (Phase.PREFILL, 300, None),
        (Phase.VERIFY, 200, 3),
        (Phase.VERIFY, 2, 150),
        (Phase.DECODE, 0, 1),
    ]:
        start, end = sequence.computed, sequence.computed + (kept or 0)
        span = Span(sequence, start, TEXT[start:end] + [7] * wrong)
        (logits,) = engine.run(Batch(phase, [span], len(span.ids)))
        assert_same_bits(logits[: end - start], expected[start:end])
        if kept:
            engine.commit(span, kept)
    assert sequence.computed == 434
    assert min(number for window, number in sequence.pages if window == 5) == 3


@pytest.mark.parametrize(
    ("windows", "on_disk"), [(MIXED, True), (ALL_LOCAL, False)], indirect=["windows"]
)
def test_a_prompt_resumes_as_far_back_as_the_windows_reach(folder, tmp_path, ask, on_disk):
    first, settings = TEXT[:520], {"state_dir": tmp_path} if on_disk else {}
    model, cold = load(folder, **settings), load(folder, reuse=False)
    _, reply, _ = ask(model, first)
    ask(model, TEXT[:90][::-1])
    for ids, expected in [
        (first + reply + prompt(9), 522),
        (first, 519 if on_disk else 520),  # There the longer snapshot has replaced it.
        (first[:488] + prompt(9), 488),  # back over a page's edge
        (first[:380] + prompt(9), 0),
        (TEXT[:90][::-1][:10] + prompt(9), 10),
    ]:
        cached, _, logits = ask(load(folder, **settings) if on_disk else model, ids)
        assert cached == expected
        assert_same_bits(logits, ask(cold, ids)[2])


def test_a_start_that_came_twice_is_reused_from_then_on(folder, ask):
    model, prompts = load(folder), [TEXT[:300] + prompt(n) for n in (200, 201, 202)]
    cached, _, logits = zip(*(ask(model, ids) for ids in prompts), strict=True)
    assert cached == (0, 0, 300)
    assert_same_bits(logits[2], ask(load(folder, reuse=False), prompts[2])[2])


@pytest.mark.parametrize("windows", [(5,)], indirect=True)
def test_windows_go_with_a_recurrent_state(tmp_path, ask):
    folder, states = write_qwen3_5(tmp_path / "model"), tmp_path / "states"
    _, reply, _ = ask(load(folder, state_dir=states, chunk=64), TEXT[:300])
    ids = TEXT[:300] + reply + prompt(9)
    model = load(folder, state_dir=states)
    cached, _, logits = ask(model, ids)
    assert (cached, store_of(model._engine).layout.windows) == (302, [5])
    assert_same_bits(logits, ask(load(folder, reuse=False), ids)[2])
    assert ask(model, TEXT[:299] + prompt(9))[0] == 0


def test_files_are_laid_out_as_version_3_says(folder, tmp_path):
    load(folder, state_dir=tmp_path).generate(TEXT, max_tokens=1)
    (path,) = tmp_path.glob("*.colibri-state")
    content = path.read_bytes()
    _, version, identity, tokens, logits, state = struct.unpack_from("<8sI32sIIQ", content)
    groups = struct.unpack_from("<9I", content, 60 + 4 * tokens)
    assert (version, groups) == (3, (4, 5, 5, 0, 0, 300, 2, 130, 4))
    assert state == 4 * 2 * (700 - 640) * 32 * 4
    assert len(content) == 60 + 4 * (tokens + logits + 9) + (0 + 5 + 3 + 1) * 32 + state + 32
    for digest in struct.unpack_from("32s" * 9, content, 96 + 4 * tokens):
        page = tmp_path / f"{hashlib.sha256(identity + digest).hexdigest()[:32]}.colibri-page"
        assert hashlib.sha256(page.read_bytes()).digest() == digest


@pytest.mark.parametrize(("word", "value"), [(0, 2**31), (1, 6), (2, 9), (4, 1)])
def test_a_damaged_list_of_windows_is_skipped(folder, tmp_path, ask, caplog, word, value):
    ask(load(folder, state_dir=tmp_path), TEXT[:300])
    for path in tmp_path.glob("*.colibri-state"):
        content = bytearray(path.read_bytes())
        (tokens,) = struct.unpack_from("<I", content, 44)
        struct.pack_into("<I", content, 60 + 4 * (tokens + word), value)
        path.write_bytes(content)
    assert ask(load(folder, state_dir=tmp_path), TEXT[:300])[0] == 0
    assert "skipping the snapshot" in caplog.text


def test_a_file_of_8_bit_pages_gives_what_memory_gives(folder, tmp_path, ask):
    settings = {"exact": False, "cache_bits": 8}
    on_disk, in_memory = load(folder, state_dir=tmp_path, **settings), load(folder, **settings)
    ask(on_disk, TEXT[:600])
    ask(in_memory, TEXT[:600])
    cached, _, logits = ask(load(folder, state_dir=tmp_path, **settings), TEXT)
    assert cached == 600
    assert_same_bits(logits, ask(in_memory, TEXT)[2])


def test_widened_pages_have_windows_too(folder):
    engine = engine_of(folder, exact=False, chunk=128)
    cursor = Cursor(engine)
    cursor.prefill(TEXT[:400])
    engine._loaded.widen_pages()
    logits, store = cursor.prefill(TEXT[400:]), store_of(engine)
    assert (store.layout.bits, len(store.pages[5].blocks())) == (32, 1)
    assert_close(logits, in_one_pass(folder, TEXT)[-1:])


def test_the_cpu_takes_over_past_the_window(folder):
    card = PretendCard()
    engine = load_engine(folder, Settings(chunk=128, **EXACT), backend=card, fall_back=True)
    cursor = Cursor(engine)
    cursor.prefill(TEXT[:500])
    card.runs_left = 0
    logits = cursor.prefill(TEXT[500:])
    assert engine.backend_name == "cpu"
    assert_same_bits(logits, in_one_pass(folder, TEXT)[-1:])


def test_a_sequence_takes_its_windows_and_a_chunk():
    layout = StateLayout([Cache(1, 4, 128), Cache(1, 4), Cache(1, 4, 128)], [], bits=16)
    assert layout.bytes_for(128 * 1000) == 1024 * (1000 + 2 * 3)
    assert layout.bytes_for(128 * 1000, rows=4096) == 1024 * (1000 + 2 * 35)
    assert layout.bytes_for(200, rows=4096) == 1024 * 3 * 2


def budget_for(folder, tokens, chunk):
    needs = Footprint(*from_files(folder), 16, 4096, page_bits=32)
    state = needs.state.bytes_for(tokens) + needs.chunk_bytes(chunk)
    return Budget(needs.trunk_bytes + state), needs


@pytest.mark.parametrize("chunk", [None, 1024])
def test_the_plan_funds_global_layers_and_a_chunk_in_the_windows(folder, chunk):
    budget, needs = budget_for(folder, 4096, 1024)
    plan = make_plan(*from_files(folder), Settings(chunk=chunk, **EXACT), budget)
    assert plan.context == 4096
    assert plan.held_bytes + plan.state_bytes + plan.scratch_bytes <= budget.own
    assert needs.state.bytes_for(4096) < plan.state_bytes < 0.55 * 32 * needs.state.page_bytes


def test_the_whole_context_fits_after_snapshots_have_filled_the_windows_pools(
    folder, ask, monkeypatch
):
    budget, _ = budget_for(folder, 2560, 64)
    monkeypatch.setattr("colibri_py.engine.loader.plannable_memory", lambda *_: budget)
    model = load(folder, chunk=64)
    engine, ids = model._engine, prompt(2557)
    engine.snapshots.room = budget.own
    assert engine.context == 2560
    for length in 140, 141, 142, 143:
        ask(model, prompt(length))
    assert store_of(engine).pages[5].places > most_pages(5, 2560, 64)
    _, _, logits = ask(model, ids)
    assert store_of(engine).held_bytes <= engine.plan.state_bytes
    monkeypatch.setattr("colibri_py.engine.loader.plannable_memory", lambda *_: Budget(10**9))
    assert_same_bits(logits, ask(load(folder, reuse=False), ids)[2])


@pytest.mark.parametrize(
    ("windows", "is_tight"), [(MIXED, True), (ALL_LOCAL, False)], indirect=["windows"]
)
def test_requests_together_get_what_they_get_alone(folder, monkeypatch, is_tight):
    prompts = [TEXT[:400] + prompt(n) for n in (100, 110, 240)]
    options = {"max_tokens": 20, "temperature": 0, "logprobs": 1}
    alone = load(folder, reuse=False)
    expected = [alone.generate(ids, **options) for ids in prompts]
    evicted, guarded = [], Crowd._guarded
    monkeypatch.setattr(
        Crowd, "_guarded", lambda *a: guarded(*a) or evicted.append(a[0]._turned_away)
    )
    if is_tight:
        budget, _ = budget_for(folder, 1536, 64)
        monkeypatch.setattr("colibri_py.engine.loader.plannable_memory", lambda *_: budget)
    results = load(folder, chunk=64).generate_many(prompts, **options)
    assert [each.logprobs for each in results] == [each.logprobs for each in expected]
    assert any(evicted) == is_tight
    assert is_tight or [each.stats.cached_tokens for each in results] == [0, 400, 400]
