"""The cache's policy, on lists of integers."""

from hypothesis import given
from hypothesis import strategies as st

from colibri_py.experts.cache import ExpertCache


def visit(cache, layer, experts):
    """Use a layer's experts one after another, and return those that were cached."""
    hits = cache.claim(layer, experts)
    cache.release(layer, hits)
    for expert in experts:
        if expert not in hits:
            assert cache.reserve(layer, expert) is not None
            cache.release(layer, [expert])
    return set(hits)


def test_the_least_recently_used_expert_goes():
    cache = ExpertCache(3)
    for experts in [1, 2, 3], [1], [4]:
        visit(cache, 0, experts)
    assert set(cache.claim(0, [1, 2, 3, 4])) == {1, 3, 4}


def test_the_fullest_layer_gives_way():
    cache = ExpertCache(4)
    visit(cache, 0, [1])
    visit(cache, 1, [1, 2, 3])
    assert visit(cache, 2, [1]) == set()
    assert set(cache.claim(0, [1])) == {1}
    assert set(cache.claim(1, [1, 2, 3])) == {2, 3}


def test_a_cache_smaller_than_one_tokens_experts_still_hits():
    """One queue by last use would never hit here."""
    layers, experts, slots = 10, [0, 1, 2, 3], 20
    cache = ExpertCache(slots)
    hits = [sum(len(visit(cache, layer, experts)) for layer in range(layers)) for _ in range(6)]
    assert hits[0] == 0
    assert min(hits[1:]) >= slots // 2


requests = st.tuples(st.integers(0, 2), st.lists(st.integers(0, 5), unique=True), st.booleans())


@given(st.integers(1, 8), st.lists(requests, max_size=30))
def test_slots_are_bounded_hold_what_is_claimed_and_stay_while_pinned(slots, steps):
    cache, contents = ExpertCache(slots), {}
    for layer, experts, interrupted in steps:
        pinned = cache.claim(layer, experts)
        assert all(contents[slot] == (layer, expert) for expert, slot in pinned.items())
        for expert in [expert for expert in experts if expert not in pinned]:
            slot = cache.reserve(layer, expert)
            assert (slot is None) == (len(pinned) == slots)
            if slot is not None:
                assert 0 <= slot < slots
                assert slot not in pinned.values()
                pinned[expert] = slot
                contents[slot] = None if interrupted else (layer, expert)
        if interrupted:
            cache.drop_pinned()
        else:
            cache.release(layer, pinned)
