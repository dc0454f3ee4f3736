"""8-bit pages hold what NumPy says, and attention reads them as it would those very floats."""

import numpy as np
import pytest

from colibri_py import ops
from colibri_py._native import PageType
from colibri_py.errors import InputError
from colibri_py.ops.pages import decode_heads, encode_heads
from colibri_py.selfcheck import batched
from tests.ops.bounds import assert_same_bits, normal
from tests.ops.test_spans import POSITIONS, STARTS, by_span, random_caches

INT8 = {"page_type": PageType.INT8}


@pytest.fixture(params=ops.instruction_sets())
def fast(request):
    return ops.cpu_backend(threads=2, instruction_set=request.param)


def rounded(caches):
    entry = caches.shape[-1]
    stored = encode_heads(caches.reshape(-1, 128, entry), PageType.INT8)
    return decode_heads(stored, entry, PageType.INT8).reshape(caches.shape)


def test_the_layout_is_codes_and_then_scales():
    entries = np.zeros((128, 34), np.float32)
    entries[1, [0, 1, 2, 32, 33]] = -254, 3, 5, 63.5, -1
    stored = encode_heads(entries, PageType.INT8)
    codes = stored[: 128 * 34].view(np.int8).reshape(128, 34)
    assert codes[1, [0, 1, 2, 32, 33]].tolist() == [-127, 2, 2, 127, -2]
    assert stored[128 * 34 :].view(np.float16).tolist() == [0, 0, 2, 0.5] + [0] * 252


@pytest.mark.parametrize(("first", "second"), [(64, 64), (23, 49)])
def test_kv_write(rng, first, second, fast_backend):
    caches = normal(rng, 3, 2, POSITIONS, first + second)
    entries = normal(rng, 3 * 2, 2, first + second)
    entries[0, 0, :5] = 127, 0.5, 1.5, -2.5, 126.5  # ties
    entries[1, 0, :32] *= 1e-9  # a scale of 0
    entries[2, 1, :32] = np.linspace(-180, 180, 32) * 2.0**-24  # a scale that rounds far down
    entries[3, 0, -1] = 65000
    parts = entries[..., :first].copy(), entries[..., first:].copy()
    written, mark = batched.kv_write(caches, *parts, STARTS, **INT8, backend=fast_backend)
    for cache, start, rows in zip(caches, STARTS, by_span(entries), strict=True):
        cache[:, start : start + 2] = rows.swapaxes(0, 1)
    assert_same_bits(written, rounded(caches))
    assert mark == 1


@pytest.mark.parametrize("value", [np.nan, -np.inf, 65520, -1e30])
def test_a_number_out_of_range_is_not_hidden(value, fast_backend):
    caches, entries = np.zeros((3, 1, POSITIONS, 40), np.float32), np.ones((3, 1, 40), np.float32)
    entries[2, 0, 35] = value
    parts = entries[..., :9].copy(), entries[..., 9:].copy()
    written, mark = batched.kv_write(caches, *parts, STARTS, **INT8, backend=fast_backend)
    assert np.isnan(mark) == np.isfinite(value)
    assert np.isnan(mark) or np.isnan(written[2, 0, STARTS[2], 35])


@pytest.mark.parametrize(("key_dim", "value_dim"), [(48, 72), (24, 72)])
@pytest.mark.parametrize(("rows", "heads", "kv_heads"), [(1, 4, 2), (2, 3, 1), (5, 8, 1)])
def test_attention(rng, rows, heads, kv_heads, key_dim, value_dim, fast):
    q = normal(rng, 3 * rows, heads, key_dim)
    caches = random_caches(rng, kv_heads, key_dim + value_dim, rows)
    actual = batched.attention(q, caches, STARTS, scale=0.25, **INT8, backend=fast)
    assert ("tiled_attention" if rows == 5 else "direct_attention") in fast.counters()
    for *case, own in zip(by_span(q), rounded(caches), STARTS, by_span(actual), strict=True):
        assert_same_bits(own, ops.attention(*case, scale=0.25))


def test_attention_over_a_selection(rng, fast):
    q, caches = normal(rng, 2, 3, 72), normal(rng, 1, 1, POSITIONS, 72)
    chosen = np.sort([rng.permutation(300)[:136] for _ in q]).astype(np.int32)
    options = {"scale": 0.25, "latent_dim": 64, "selected": chosen}
    actual = batched.attention(q, caches, [300], **options, **INT8, backend=fast)
    assert "sparse_attention" in fast.counters()
    assert_same_bits(actual, ops.attention(q, rounded(caches)[0], 300, **options))


def test_an_indexer_takes_no_8_bit_keys(rng):
    arguments = normal(rng, 1, 2, 16), normal(rng, 1, 2), normal(rng, 1, 128, 16), [5], 4
    with pytest.raises(InputError, match="keys as float32 or halves"):
        batched.index_select(*arguments, **INT8, backend=ops.cpu_backend())
