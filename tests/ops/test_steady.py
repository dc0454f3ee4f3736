"""A steady program gives a row the same bits in any batch, in fast arithmetic too."""

import functools

import numpy as np
import pytest

from colibri_py import ops
from colibri_py._native import PageType
from colibri_py.ops import call
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.shape import Shape
from colibri_py.selfcheck import batched
from tests.ops.bounds import assert_same_bits, normal
from tests.ops.matrices import DISTINCT_FORMATS, format_name, random_weights

CUTS = (0, 1), (1, 3), (3, 8), (8, 37)


def record_steadily(monkeypatch):
    shape = Shape(Phase.PREFILL, lengths=(1,), outputs=1, longest=0, steady=True)
    monkeypatch.setattr(call, "Graph", functools.partial(call.Graph, shape=shape))


@pytest.fixture(autouse=True)
def _steady(monkeypatch):
    record_steadily(monkeypatch)


@pytest.mark.parametrize("format", DISTINCT_FORMATS, ids=format_name)
def test_products(fast_backend, rng, format):
    weights, x = random_weights(rng, format, 24, 256), normal(rng, 37, 256)
    whole = ops.matmul(x, weights, backend=fast_backend)
    for first, end in CUTS:
        assert_same_bits(ops.matmul(x[first:end], weights, backend=fast_backend), whole[first:end])


def test_attention(fast_backend, rng):
    q, cache, start = normal(rng, 37, 2, 16), normal(rng, 1, 160, 32), 120
    whole = ops.attention(q, cache, start, scale=0.25, backend=fast_backend)
    for first, end in CUTS:
        part = ops.attention(q[first:end], cache, start + first, scale=0.25, backend=fast_backend)
        assert_same_bits(part, whole[first:end])


def test_attention_beside_other_spans_in_a_wider_table_and_with_all_selected(fast_backend, rng):
    q, caches, starts = normal(rng, 2 * 3, 2, 16), normal(rng, 2, 1, 1024, 32), [900, 126]
    attend = functools.partial(
        batched.attention, scale=0.25, page_type=PageType.HALF, backend=fast_backend
    )
    together = attend(q, caches, starts)
    for row in range(3):
        own = q[3 + row : 4 + row], caches[1:, :, :256], [126 + row]
        everything = np.arange(160, dtype=np.int32)[None]
        everything[:, 127 + row :] = -1
        assert_same_bits(attend(*own)[0], together[3 + row])
        assert_same_bits(attend(*own, selected=everything)[0], together[3 + row])
