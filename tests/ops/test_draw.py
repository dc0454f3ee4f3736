"""The tries that a GPU draws, and the choice among them."""

import numpy as np
import pytest

from colibri_py import ops
from colibri_py.generate.sampler import Allowed, Sampler
from colibri_py.options import Sampling
from colibri_py.runtime.draws import TRIES, Drawn, DrawRequest
from colibri_py.selfcheck import chains
from tests.ops.bounds import normal

BLOCK = 2048


def drawn_from(logits, requests, backend):
    results = chains.draw(np.float32(logits), requests, backend=backend).tolist()
    return [Drawn(result, lambda row=row: row) for result, row in zip(results, logits, strict=True)]


def place_of(weights, share):
    return np.searchsorted(np.cumsum(weights), share * weights.sum(), side="right")


@pytest.mark.parametrize(("count", "known"), [(5, 5), (2049, 2049), (9000, 6100)])
@pytest.mark.parametrize("temperature", [0.3, 1e300])
def test_tries_follow_the_running_weights(rng, count, known, temperature, fast_backend):
    logits = np.round(4 * normal(rng, 3, count)) / 2  # with many ties
    logits[:, 1] = logits[:, known:] = 30
    requests = [DrawRequest(temperature, rng.random(8).tolist(), known, [1, 3]) for _ in logits]
    for row, request, drawn in zip(
        logits, requests, drawn_from(logits, requests, fast_backend), strict=True
    ):
        row = Allowed(known, [1, 3]).of(row).astype(np.float64)
        weights = np.exp((row - row.max()) / temperature)
        blocks = np.pad(weights, (0, -known % BLOCK)).reshape(-1, BLOCK)
        assert (drawn.is_finite, drawn.best) == (True, row.argmax())
        assert drawn.total == pytest.approx(weights.sum(), rel=1e-5)
        order = np.argsort(-row, kind="stable").tolist()
        for index in range(TRIES):
            block = place_of(blocks.sum(axis=1), request.shares[index])
            token = block * BLOCK + place_of(blocks[block], request.shares[TRIES + index])
            before = order[: order.index(token)]
            expected = token, weights[token], len(before), weights[before].sum()
            assert drawn.try_at(index) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("share", [0, 1 - 2.0**-24])
def test_no_share_reaches_a_token_that_is_ruled_out(share, fast_backend):
    logits, request = (
        np.zeros((1, 3 * BLOCK)),
        DrawRequest(1, [share] * 8, BLOCK + 9, [0, BLOCK + 8]),
    )
    (drawn,) = drawn_from(logits, [request], fast_backend)
    assert drawn.try_at(0).token == (BLOCK + 7 if share else 1)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite_is_reported(value, fast_backend):
    logits = np.zeros((2, BLOCK + 5))
    logits[1, -1] = value
    drawn = drawn_from(logits, [DrawRequest(1, [0.5] * 8, 10, [])] * 2, fast_backend)
    assert [each.is_finite for each in drawn] == [True, False]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, 12),
        ({"top_k": 2}, 2),
        ({"top_p": 0.6}, 3),
        ({"min_p": 0.3}, 4),
        ({"top_k": 5, "top_p": 0.85}, 4),
        ({"top_k": 5, "top_p": 0.8}, 4),
        ({"top_k": 5, "top_p": 0.75}, 3),
        ({"temperature": 0}, 1),
    ],
)
def test_the_choice_has_the_filtered_distribution(options, kept):
    """The weights fall by 0.7, so the first three are 67% of all and 79% of the first five."""
    draws, weights = 4000, 0.7 ** np.arange(12)
    plain = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0}
    sampler, allowed = Sampler(Sampling(seed=5, **plain | options)), Allowed(12)
    requests = [sampler.request(index, allowed) for index in range(draws)]
    logits = np.tile(np.log(weights, dtype=np.float32), (draws, 1))
    drawn = drawn_from(logits, requests, ops.cpu_backend())
    counts = np.bincount([sampler.choose(each, i, allowed) for i, each in enumerate(drawn)])
    expected = draws * weights[:kept] / weights[:kept].sum()
    assert len(counts) == kept
    assert (np.abs(counts - expected) < 4 * np.sqrt(expected)).all()
