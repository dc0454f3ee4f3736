"""Windows, sinks and the bias by distance, against the plain formula."""

import numpy as np
import pytest

from colibri_py._native import PageType
from colibri_py.selfcheck import batched

HEADS, KV_HEADS, DIM, SCALE = 6, 2, 32, 0.2


def by_the_formula(q, cache, start, window, sinks, bias):
    out = np.zeros(q.shape)
    for row, head in np.ndindex(q.shape[:2]):
        position = start + row
        seen = np.arange(max(position + 1 - window, 0) if window else 0, position + 1)
        keys, values = np.split(cache[head * KV_HEADS // HEADS, seen].astype(float), 2, axis=1)
        scores = keys @ q[row, head] * SCALE
        if bias is not None:
            scores += np.pad(bias[row, head], (0, position))[position - seen]
        weights = np.exp(scores)
        out[row, head] = weights @ values / (weights.sum() + np.exp(sinks[head]))
    return out


def inputs(rows, spans, extent):
    rng = np.random.default_rng(rows)
    q = rng.standard_normal((spans * rows, HEADS, DIM), np.float32)
    caches = rng.standard_normal((spans, KV_HEADS, 640, 2 * DIM)).astype(np.float16)
    bias = rng.standard_normal((spans * rows, HEADS, extent), np.float32) if extent else None
    return q, caches.astype(np.float32), 2 + rng.standard_normal(HEADS, np.float32), bias


@pytest.mark.parametrize(("window", "extent"), [(1, 0), (128, 0), (130, 9), (0, 140)])
@pytest.mark.parametrize("rows", [1, 4, 45])
def test_it_follows_the_formula_without_the_pages_before_the_window(backend, rows, window, extent):
    starts = [0, 254, 500]
    q, caches, sinks, bias = inputs(rows, len(starts), extent)
    page_type, error = (PageType.FLOAT32, 1e-5) if backend.exact else (PageType.HALF, 4e-3)
    options = {"window": window, "sinks": sinks, "distance_bias": bias, "page_type": page_type}
    actual = batched.attention(q, caches, starts, scale=SCALE, **options, backend=backend)
    for span, start in enumerate(starts):
        own = slice(span * rows, (span + 1) * rows)
        own_bias = None if bias is None else bias[own]
        expected = by_the_formula(q[own], caches[span], start, window, sinks, own_bias)
        np.testing.assert_allclose(actual[own], expected, atol=error)


@pytest.mark.parametrize("window", [3, 128])
def test_a_row_has_the_same_bits_alone(exact_backend, window):
    q, caches, sinks, bias = inputs(12, 1, 5)
    options = {"scale": SCALE, "window": window, "sinks": sinks, "page_type": PageType.FLOAT32}
    options["backend"] = exact_backend
    together = batched.attention(q, caches, [250], distance_bias=bias, **options)
    for row in range(len(q)):
        own = slice(row, row + 1)
        alone = batched.attention(q[own], caches, [250 + row], distance_bias=bias[own], **options)
        assert alone.tobytes() == together[own].tobytes()
