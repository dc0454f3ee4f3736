import numpy as np
import pytest

from colibri_py.generate.sampler import Sampler, _id_at_rank
from colibri_py.options import Sampling

K3_VOCAB = 163_840


def draw(logits, count, seed=0, **options):
    sampler = Sampler(Sampling(**{"temperature": 1, "top_p": 1, "seed": seed, **options}))
    logits = np.asarray(logits, np.float32)
    return [sampler.sample(logits, index) for index in range(count)]


def reference_probabilities(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    """The definition, with a full sort in float64."""
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    mass_before = (np.cumsum(weights) - weights) / weights.sum()
    weights[(mass_before >= top_p) | (weights < min_p)] = 0
    probabilities = np.zeros(logits.size)
    probabilities[order] = weights / weights.sum()
    return probabilities


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 4},
        {"top_k": 10**6},
        {"top_p": 0.7},
        {"min_p": 0.3},
        {"top_k": 5, "top_p": 0.7},
        {"temperature": 2, "top_p": 0.95, "min_p": 0.5},
    ],
)
def test_frequencies_follow_the_definition(options):
    logits = np.full(1300, -1000, np.float32)
    logits[[700, 0, 1299, 511, 512, 1024, 3, 900]] = np.linspace(2, -1, 8)
    count = 2000
    expected = reference_probabilities(logits, **options)

    frequencies = np.bincount(draw(logits, count, **options), minlength=logits.size) / count

    standard_error = np.sqrt(expected * (1 - expected) / count)
    assert np.all(np.abs(frequencies - expected) <= 4 * standard_error)


@pytest.mark.parametrize("rank", [1, 40, K3_VOCAB // 2, K3_VOCAB])
def test_top_k_ends_where_a_stable_sort_does(rank):
    with_ties = np.random.default_rng(rank).normal(size=K3_VOCAB).round(1).astype(np.float32)
    assert _id_at_rank(with_ties, rank) == np.argsort(-with_ties, kind="stable")[rank - 1]


@pytest.mark.parametrize("spread", [0, 0.1, 1])
@pytest.mark.parametrize(
    "options", [{"top_k": 9}, {"top_p": 0.0041}, {"top_k": 1500, "top_p": 0.0071}]
)
def test_a_narrow_filter_on_flat_tied_logits_keeps_exactly_its_tokens(spread, options):
    logits = np.random.default_rng(1).normal(scale=spread, size=3001).round(1).astype(np.float32)
    kept = np.flatnonzero(reference_probabilities(logits, **options))
    assert set(draw(logits, 400, **options)) == set(kept)


@pytest.mark.parametrize("gap", [0.01, 0.35, 1.03, 3.1])
def test_min_p_cuts_where_the_exponential_says(gap):
    error = 0.35**6 / 720 * np.sqrt(2) + 8 * np.finfo(np.float32).eps  # Taylor's rest, and rounding
    assert set(draw([0, -gap], 300, min_p=np.exp(-gap) * (1 - error))) == {0, 1}
    assert set(draw([0, -gap], 300, min_p=np.exp(-gap) * (1 + error))) == {0}


def test_numpy_numbers_are_taken_as_options():
    assert draw([0, 50], 1, temperature=np.float32(1), top_p=np.float32(0.5), seed=np.int64(1)) == [
        1
    ]


def test_top_k_goes_by_logits_where_the_weights_are_all_equal():
    assert set(draw([0, 1, 3, 2], 40, temperature=1e300, top_k=2)) == {2, 3}


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"top_p": 1e-30}]
)
def test_greedy_choices_take_the_lowest_id_on_a_tie(options):
    assert set(draw([0, 5, 1, 5], 30, **options)) == {1}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("temperature", "expected"), [(5e-324, {1}), (1e300, {0, 1, 2})])
def test_extreme_temperatures_reach_their_limits(temperature, expected):
    assert set(draw([-30, 50, 49], 60, temperature=temperature)) == expected


def test_a_seed_fixes_the_draws():
    flat = np.zeros(1000)
    assert draw(flat, 20, seed=7) == draw(flat, 20, seed=7) != draw(flat, 20, seed=8)
    assert draw(flat, 20, seed=None) != draw(flat, 20, seed=None)


def test_the_logits_are_left_alone():
    logits = np.arange(10, dtype=np.float32)
    draw(logits, 1, temperature=0.5)
    np.testing.assert_array_equal(logits, np.arange(10))
