"""The cache's policy, on lists of integers."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import hit_rate
from benchmarks.eviction import LastUse, plain_reads
from benchmarks.hit_rate import draw_tokens, lru_hit_rate, our_hit_rate, visit, visit_rows
from benchmarks.real_routing import Turn
from colibri_py.streaming.cache import ExpertCache, Use
from colibri_py.streaming.lots import Routed
from colibri_py.streaming.uses import Uses


def held(cache, layer, experts):
    return {expert for expert in experts if cache.holds(layer, expert)}


def test_the_least_recently_used_expert_goes():
    cache = ExpertCache(3)
    for experts in [1, 2, 3], [1], [4]:
        visit(cache, 0, experts)
    assert held(cache, 0, range(5)) == {1, 3, 4}


def test_the_fullest_layer_gives_way():
    cache = ExpertCache(4)
    visit(cache, 0, [1])
    visit(cache, 1, [1, 2, 3])
    assert visit(cache, 2, [1]) == []
    assert held(cache, 0, range(4)) == {1}
    assert held(cache, 1, range(4)) == {2, 3}


def test_a_wrong_guess_goes_first_and_a_right_one_stays():
    cache = ExpertCache(3)
    visit(cache, 0, [1])
    for expert in 2, 3:
        cache.reserve(0, expert, Use.GUESS)
    assert visit(cache, 0, [2]) == [2]
    cache.release(0, [3])
    visit(cache, 0, [4])
    assert held(cache, 0, range(5)) == {1, 2, 4}


def test_a_guess_takes_nothing_from_the_layer_that_it_is_for():
    cache = ExpertCache(2)
    visit(cache, 1, [1, 2])
    assert cache.reserve(1, 3, Use.GUESS) is None


@pytest.mark.parametrize("distinct", [27, 241, 896])
def test_prefills_do_not_flush_what_decode_gathered(distinct):
    layers, slots = 12, 12 * 40
    cache = ExpertCache(slots)
    gathered = list(range(1000, 1040))
    for layer in range(layers):
        visit(cache, layer, gathered)
    for first in 0, 2000, 4000:
        for layer in range(layers):
            visit(cache, layer, list(range(first, first + distinct)), Use.PREFILL)
    reads_under_way = 32
    assert sum(len(held(cache, n, gathered)) for n in range(layers)) >= slots - reads_under_way


def test_an_empty_cache_fills_with_what_a_prefill_used_last_and_decode_finds_it():
    layers, slots = 20, 200
    cache = ExpertCache(slots)
    for layer in range(layers):
        visit(cache, layer, list(range(300)), Use.PREFILL)
    kept = [held(cache, layer, range(300)) for layer in range(layers)]
    assert sum(map(len, kept)) == slots
    assert all(experts == set(range(300 - len(experts), 300)) for experts in kept)
    for layer in range(layers):
        assert visit(cache, layer, [*range(1000, 1010), *range(294, 300)]) == [*range(294, 300)]


def test_only_kept_rows_count_as_uses():
    cache = ExpertCache(8)
    visit(cache, 0, [1, 2, 3, 4, 5, 6])
    visit_rows(cache, 0, [[1], [10], [2], [11]], Use.DRAFT)
    cache.keep_rows(range(2))
    gone = []
    for newcomer in range(20, 28):
        before = held(cache, 0, range(20))
        visit(cache, 0, [newcomer])
        gone += before - held(cache, 0, range(20))
    assert gone == [11, 2, 3, 4, 5, 6, 1, 10]


@pytest.mark.parametrize("is_committed", [True, False])
def test_long_wrong_drafts_do_not_flush_what_decode_gathered(is_committed):
    layers, gathered = 12, list(range(40))
    cache = ExpertCache(layers * 40)
    for layer in range(layers):
        visit(cache, layer, gathered)
    for first in 100, 400, 700:
        for layer in range(layers):
            visit_rows(cache, layer, np.arange(first, first + 256).reshape(64, 4), Use.DRAFT)
        if is_committed:
            cache.keep_rows(range(0))
    kept = sum(len(held(cache, layer, gathered)) for layer in range(layers))
    room, reads_under_way = 10, 8
    assert kept == layers * (40 - room - reads_under_way)


def test_a_draft_keeps_the_experts_that_most_of_its_rows_chose():
    cache = ExpertCache(16)
    visit(cache, 0, list(range(16)))
    rows = [[50, 100 + row] for row in range(8)] + [[110 + row, 150 + row] for row in range(30)]
    visit_rows(cache, 0, rows, Use.DRAFT)
    assert cache.holds(0, 50)


@pytest.fixture(scope="module")
def tokens():
    return draw_tokens(260, layers=6)


@pytest.mark.parametrize("share", [3, 5, 15, 16, 17.5, 48, 97, 200])
def test_it_hits_at_least_as_often_as_an_lru_for_each_layer(tokens, share):
    """Up to 16 slots, one layer's reads take them all, and an LRU hits once in a thousand."""
    slots = int(6 * share)
    assert our_hit_rate(tokens, slots, warm_up=60) >= lru_hit_rate(tokens, slots, warm_up=60)


@pytest.fixture(scope="module")
def favourites():
    """Tokens whose experts follow a power law, whatever came before."""
    choices, weights = random.Random(0).choices, [1 / rank for rank in range(1, 65)]

    def route():
        return list(dict.fromkeys(choices(range(64), weights, k=40)))[:4]

    return [[route() for _ in range(6)] for _ in range(300)]


def test_counts_take_over_where_there_are_favourites_and_only_there(tokens, favourites):
    def against_lru(routing, share, uses):
        turns = [Turn([], routing)]
        return plain_reads(turns, 6 * share, uses) / plain_reads(turns, 6 * share, LastUse())

    uses = Uses()
    assert against_lru(tokens, 48, uses) == 1
    assert against_lru(favourites, 12, uses) < 0.95 and uses.goes_by_counts
    assert against_lru(tokens, 48, uses) > 1 and not uses.goes_by_counts


def test_counts_decay_and_never_overflow():
    uses = Uses()
    uses.goes_by_counts = True
    for expert, times in (1, 20_000), (2, 12):
        for _ in range(times):
            uses.add(0, [expert])
    assert uses.least_wanted(0, [1, 2]) == 2
    for _ in range(8):
        uses.add(0, [2])
    assert uses.least_wanted(0, [1, 2]) == 1


def test_8_gb_hit_though_a_token_needs_26():
    slots = 8 * 10**9 // hit_rate.EXPERT_BYTES
    assert our_hit_rate(draw_tokens(14, hit_rate.LAYERS), slots, warm_up=4) >= 0.08


experts = st.lists(st.integers(0, 12), unique=True)
endings = st.sampled_from(["release", "keep", "discard", "interrupt"])
requests = st.tuples(st.integers(0, 2), experts, st.sampled_from(Use), endings)


@given(st.integers(1, 12), st.lists(requests, max_size=30))
def test_slots_are_bounded_hold_what_is_claimed_and_stay_while_pinned(slots, steps):
    cache, contents = ExpertCache(slots), {}
    for layer, experts, use, ending in steps:
        cache.begin(layer, use, Routed(np.array([experts], np.int32)))
        pinned = cache.claim(layer, experts, use)
        assert all(contents[slot] == (layer, expert) for expert, slot in pinned.items())
        for expert in [expert for expert in experts if expert not in pinned]:
            slot = cache.reserve(layer, expert, use)
            if use is Use.DECODE:
                assert (slot is None) == (len(pinned) == slots)
            if slot is None:
                assert pinned or use is Use.GUESS  # or the streamer would wait for ever
                continue
            assert 0 <= slot < slots
            assert slot not in pinned.values()
            pinned[expert] = slot
            whole = ending in ("release", "keep") or (ending == "discard" and use is not Use.GUESS)
            contents[slot] = (layer, expert) if whole else None
        if ending == "interrupt":
            cache.drop_pinned()
        elif ending == "discard" and use is Use.GUESS:
            for expert in pinned:
                cache.discard(layer, expert)
        else:
            cache.release(layer, pinned)
            if ending == "keep":
                cache.keep_rows(range(1))
