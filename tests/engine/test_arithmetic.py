"""What exact and fast promise: which settings leave the bits alone, and how near fast stays."""

import numpy as np
import pytest

from colibri_py._native import instruction_sets
from tests.engine.running import assert_same_bits, load, prefill_then_decode, prompt

THREADS_AND_CACHES = [
    {"threads": 2},
    {"threads": 3, "expert_cache": 0},
    {"expert_cache": 0.0001},
]


def assert_settings_change_nothing(folder, changes, **common):
    ids = prompt(41)
    expected = prefill_then_decode(load(folder, **common), ids)
    for change in changes:
        engine = load(folder, **common, **change)
        assert_same_bits(prefill_then_decode(engine, ids), expected)
        assert (engine.counters()["expert_misses"] > 0) == ("expert_cache" in change)


@pytest.mark.parametrize("bits", [32, 16, 8, 4])
def test_exact_has_the_same_bits_for_any_settings(folder, bits):
    changes = [
        *THREADS_AND_CACHES,
        *({"chunk": chunk} for chunk in (1, 5, 36)),
        *({"instruction_set": name} for name in instruction_sets()),
        {"chunk": 7, "expert_cache": 0, "ctx": 41},
    ]
    assert_settings_change_nothing(folder, changes, bits=bits)


def test_exact_has_the_same_bits_in_tiles_as_token_by_token(folder):
    ids = prompt(300)
    expected = load(folder, chunk=1).forward(ids, all_logits=True)
    assert_same_bits(load(folder).forward(ids, all_logits=True), expected)


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_fast_has_the_same_bits_for_any_threads_and_cache(folder, bits):
    assert_settings_change_nothing(folder, THREADS_AND_CACHES, bits=bits, exact=False)


def median_kl(logits, other):
    """The median, since in a random model one flipped route changes a position entirely."""
    p, q = (x - np.logaddexp.reduce(x, axis=-1, keepdims=True) for x in np.float64([logits, other]))
    return np.median(np.sum(np.exp(p) * (p - q), axis=-1))


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("bits", [8, 4])
def test_fast_stays_near_exact(folder, bits, instruction_set):
    def run(engine):
        return prefill_then_decode(engine, prompt(64), decoded=24)

    # Fast rounds a product's inputs as 8 bits round its weights, so it should cost about as much.
    # It rounds at up to twice as many places (MXFP4 experts, caches), and so may at worst double
    # the error, of which KL goes with the square.
    bound = 4 * median_kl(run(load(folder, bits=32)), run(load(folder, bits=8)))
    exact = load(folder, bits=bits)
    fast = load(folder, bits=bits, exact=False, instruction_set=instruction_set)

    assert 0 < median_kl(run(exact), run(fast)) <= bound
    for kernel in "integer_products", "tiled_integer_products":
        assert fast.counters()[kernel] > 0
        assert not exact.counters().get(kernel)
