import numpy as np
import pytest

from colibri_py import ops
from colibri_py._native import PageType
from colibri_py.selfcheck import batched
from tests.ops import bounds
from tests.ops.bounds import U, assert_relative, assert_same_bits, assert_within, normal
from tests.reference import operations as reference

HALF = 2.0**-11
LATENT, SHARED = 40, 8
# heads, kv_heads, key_dim, value_dim, and whether the value is the start of the key
LAYOUTS = {
    "gqa": (4, 2, 64, 64, False),
    "gqa-odd": (9, 3, 24, 8, False),
    "mha": (2, 2, 8, 40, False),
    "mla": (5, 1, 72, 64, True),
    "mla-odd": (11, 1, 56, 40, True),
}


def check_rope(actual, x, position, theta, interleaved):
    if interleaved:
        x = np.concatenate([x[..., 0::2], x[..., 1::2]], axis=-1)
    expected = reference.rope_halves(x, position + np.arange(len(x)), theta)
    # The angle takes three roundings, the series two, and the turn two. Both sides also hold the
    # frequency in float64, after a few roundings there.
    error = 7 * U + 8 * 2.0**-53 * position
    pair_sizes = sum(np.split(np.abs(x), 2, axis=-1))
    assert_within(actual, expected, error * np.tile(pair_sizes, 2))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("position", [0, 127, 131_071, 1_000_000, 2**24 + 1, 2**30 - 100])
def test_rope(rng, position, interleaved, backend):
    for dim, theta in (2, 1e4), (6, 1e4), (64, 1.5e6), (130, 5e4):
        x = normal(rng, 20, 3, dim)
        actual = ops.rope(x, position, theta, interleaved=interleaved, backend=backend)
        check_rope(actual, x, position, theta, interleaved)


def write_and_check(rng, cache, position, rows, backend):
    """MLA's cache write: norm the latent, turn the shared key, and store both."""
    latent, shared = normal(rng, rows, 1, LATENT), normal(rng, rows, 1, SHARED)
    weight = normal(rng, LATENT)
    normed = ops.rms_norm(latent, weight, backend=backend)
    turned = ops.rope(shared, position, interleaved=True, backend=backend)
    written = ops.kv_write(cache, normed, turned, position, backend=backend)

    span = slice(position, position + rows)
    entries = written[:, span].swapaxes(0, 1)
    expected = reference.rms_norm(latent, weight, 1e-5)
    assert_relative(entries[..., :LATENT], expected, bounds.norm_error(LATENT, 256))
    check_rope(entries[..., LATENT:], shared, position, 1e4, interleaved=True)
    assert_same_bits(np.delete(written, span, axis=1), np.delete(cache, span, axis=1))
    return written


@pytest.fixture
def cache(rng):
    return normal(rng, 1, 101, LATENT + SHARED)


@pytest.mark.parametrize("rows", range(1, 9))
def test_kv_write(rng, cache, rows, backend):
    write_and_check(rng, cache, 0, rows, backend)


def test_prefill_and_then_append(rng, cache, backend):
    for position, rows in (0, 10), (15, 1), (100, 1):
        cache = write_and_check(rng, cache, position, rows, backend)


def test_write_clear_and_reuse(rng, cache, backend):
    cache = ops.kv_clear(write_and_check(rng, cache, 0, 8, backend), 0, 8, backend=backend)
    assert not write_and_check(rng, cache, 0, 5, backend)[:, 5:8].any()


def test_three_sequences_keep_apart(rng, backend):
    keys, values = normal(rng, 2, 3, 8, 2, 5)  # [sequence, position, kv_head, dim]
    caches = np.zeros((3, 2, 8, 10), np.float32)
    for position, sequence in np.ndindex(8, 3):
        token = sequence, slice(position, position + 1)
        caches[sequence] = ops.kv_write(
            caches[sequence], keys[token], values[token], position, backend=backend
        )
    assert_same_bits(caches, np.concatenate([keys, values], axis=-1).swapaxes(1, 2))


@pytest.mark.parametrize(("begin", "end"), [(0, 10), (5, 20), (7, 7), (0, 21), (21, 21)])
def test_kv_clear(rng, begin, end, backend):
    cache = normal(rng, 3, 21, 7)
    expected = cache.copy()
    expected[:, begin:end] = 0
    assert_same_bits(ops.kv_clear(cache, begin, end, backend=backend), expected)


def attention_case(rng, layout, position, rows):
    """Queries, a cache whose unwritten part would spoil any result, and the options."""
    heads, kv_heads, key_dim, value_dim, latent = LAYOUTS[layout]
    cache = normal(rng, kv_heads, position + rows + 3, key_dim if latent else key_dim + value_dim)
    cache[:, position + rows :] = np.nan
    options = {"scale": key_dim**-0.5, "latent_dim": value_dim if latent else None}
    return normal(rng, rows, heads, key_dim), cache, options


def takes_matrix_units(backend):
    return backend.is_gpu and not backend.exact


def attend(q, cache, position, *, backend, **options):
    """Over half pages where those reach the matrix units, which `ops.attention` never does."""
    if not takes_matrix_units(backend):
        return ops.attention(q, cache, position, **options, backend=backend)
    paged = np.pad(cache, [(0, 0), (0, -cache.shape[1] % 128), (0, 0)])[None]
    return batched.attention(
        q, paged, [position], **options, page_type=PageType.HALF, backend=backend
    )


def check_attention(q, cache, position, options, backend):
    actual = attend(q, cache, position, **options, backend=backend)
    assert_within(actual, *attention_bound(q, cache, position, options, backend))


def attention_bound(q, cache, position, options, backend):
    """The float64 result and its bound."""
    rows, _, key_dim = q.shape
    entries = cache[:, : position + rows].swapaxes(0, 1)
    keys, scale, latent_dim = entries[..., :key_dim], options["scale"], options["latent_dim"]
    values = entries[..., :latent_dim] if latent_dim else entries[..., key_dim:]

    largest_score = scale * (np.abs(q).reshape(-1, key_dim) @ np.abs(keys).max(axis=1).T).max()
    blocks = len(entries) // 128 + 1
    # The scale takes two roundings, and so does taking the highest score away.
    score_error = (bounds.sum_error(key_dim, 8) + 4 * U) * largest_score
    weight_error = score_error + bounds.EXP_ERROR + blocks * (bounds.EXP_ERROR + 2 * U)
    error = 2 * weight_error + bounds.sum_error(128, 32) + (min(len(entries), 128) + 1) * U
    if takes_matrix_units(backend):
        # Queries and keys are rounded to half, and so are weights and values. The sums are chains.
        error += 2 * (2 * HALF + key_dim * U) * largest_score + 2 * HALF + len(entries) * U
    return (
        reference.attention(q, keys, values, scale),
        error * reference.attention(q, keys, np.abs(values), scale),
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_attention_across_block_edges(rng, layout, backend):
    spans = [(0, 1), (0, 7), (126, 1), (127, 1), (128, 1), (255, 2), (120, 17), (0, 130), (700, 1)]
    for position, rows in spans:
        q, cache, options = attention_case(rng, layout, position, rows)
        check_attention(q, cache, position, options, backend)


@pytest.mark.parametrize("peak", [0, 127, 128, 299])
def test_a_score_far_above_the_others_does_not_overflow(rng, peak, backend):
    q, cache, options = attention_case(rng, "mha", 299, 1)
    cache[:, peak, 0] = 1000
    actual = ops.attention(np.ones_like(q), cache, 299, **options, backend=backend)
    assert_same_bits(actual[0], cache[:, peak, 8:])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_many_rows_give_the_bits_of_one_at_a_time(rng, layout, exact_backend):
    q, cache, options = attention_case(rng, layout, 120, 140)
    together = ops.attention(q, cache, 120, **options, backend=exact_backend)
    for row in 0, 7, 8, 9, 135, 136, 139:
        alone = ops.attention(q[row : row + 1], cache, 120 + row, **options, backend=exact_backend)
        assert_same_bits(alone[0], together[row])
