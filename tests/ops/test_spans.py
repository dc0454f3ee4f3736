"""Several spans over scattered pages and slots give what each gives alone over a flat cache."""

import numpy as np
import pytest

from colibri_py import _native, ops
from colibri_py._native import PageType
from colibri_py.errors import InputError
from colibri_py.ops.call import Call
from colibri_py.runtime.flat import address_table
from colibri_py.selfcheck import batched
from tests.ops.bounds import assert_same_bits, assert_within, normal
from tests.ops.cases import kda_arguments
from tests.ops.test_attention import attend, attention_bound

STARTS = [127, 3, 256]  # up to a page's edge and over it, within the first page, and from an edge
POSITIONS = 384
HALF = 2.0**-11
each_type = pytest.mark.parametrize(
    "page_type", [PageType.FLOAT32, PageType.HALF], ids=["float32", "half"]
)


def rounded(values):
    return values.astype(np.float16).astype(np.float32)


def by_span(values):
    return np.split(values, len(STARTS))


def random_caches(rng, heads, entry, rows):
    """What no row may see would spoil any result."""
    caches = normal(rng, len(STARTS), heads, POSITIONS, entry)
    for cache, start in zip(caches, STARTS, strict=True):
        cache[:, start + rows :] = np.nan
    return caches


def test_rope(rng, backend):
    x = normal(rng, 3 * 2, 5, 16)
    alone = [ops.rope(*each, backend=backend) for each in zip(by_span(x), STARTS, strict=True)]
    assert_same_bits(batched.rope(x, STARTS, backend=backend), np.concatenate(alone))


@each_type
def test_kv_write(rng, page_type, fast_backend):
    caches, entries = rounded(normal(rng, 3, 2, POSITIONS, 30)), normal(rng, 3 * 2, 2, 30)
    # Ties, subnormal halves, and the largest number that stays finite: in a vector and in a tail.
    edges = [1 + HALF, 1 + 3 * HALF, 2.0**-24, -3 * 2.0**-25, 2.0**-25, 65519.99, np.inf]
    entries[0, 0, :7] = entries[1, 1, 16:23] = edges
    first, second = entries[..., :23].copy(), entries[..., 23:].copy()
    written, mark = batched.kv_write(
        caches, first, second, STARTS, page_type=page_type, backend=fast_backend
    )
    for cache, start, rows in zip(caches, STARTS, by_span(entries), strict=True):
        cache[:, start : start + 2] = (
            rounded(rows) if page_type is PageType.HALF else rows
        ).swapaxes(0, 1)
    assert_same_bits(written, caches)
    assert mark == 1


@each_type
@pytest.mark.parametrize(("column", "value"), [(2, 65520), (8, -1e30), (12, 7e4)])
def test_a_value_beyond_the_half_range_is_marked(page_type, column, value, fast_backend):
    caches, entries = np.zeros((3, 1, POSITIONS, 16), np.float32), np.ones((3, 1, 16), np.float32)
    entries[2, 0, column] = value
    parts = entries[..., :9].copy(), entries[..., 9:].copy()
    _, mark = batched.kv_write(caches, *parts, STARTS, page_type=page_type, backend=fast_backend)
    assert np.isnan(mark) == (page_type is PageType.HALF)


# Rows, heads and heads of the cache, with the kernels that they take on two threads and on a GPU.
# In the last two, several of the CPU's tiles share a widened block.
SHAPES = {
    (1, 4, 2): {"direct_attention", "split_attention", "cb_strip_attend"},
    (2, 4, 1): {"direct_attention", "split_attention", "cb_strip_attend"},
    (3, 9, 1): {"tiled_attention", "split_attention", "cb_matrix_attend"},
    (7, 24, 1): {"tiled_attention", "split_attention", "cb_matrix_attend"},
    (11, 48, 2): {"tiled_attention", "cb_matrix_attend"},
}


def assert_kernels_ran(shape, backend, *, half):
    expected = {name for name in SHAPES[shape] if name.startswith("cb_") == (backend.name != "cpu")}
    if backend.name != "cpu" and not half:
        expected = {"cb_attend"}
    assert backend.counters().keys() & {"cb_attend"}.union(*SHAPES.values()) == expected


@pytest.mark.parametrize(("rows", "heads", "kv_heads"), SHAPES)
def test_attention(rng, rows, heads, kv_heads, backend):
    q, caches = normal(rng, 3 * rows, heads, 16), random_caches(rng, kv_heads, 40, rows)
    actual = batched.attention(
        q, caches, STARTS, scale=0.25, page_type=PageType.FLOAT32, backend=backend
    )
    assert_kernels_ran((rows, heads, kv_heads), backend, half=False)
    for *case, own in zip(by_span(q), caches, STARTS, by_span(actual), strict=True):
        assert_same_bits(own, ops.attention(*case, scale=0.25, backend=backend))


@pytest.mark.parametrize(("rows", "heads", "kv_heads"), SHAPES)
def test_attention_over_halves(rng, rows, heads, kv_heads, fast_backend):
    q, caches = normal(rng, 3 * rows, heads, 16), random_caches(rng, kv_heads, 40, rows)
    options = {"scale": 0.25, "latent_dim": None}
    actual = batched.attention(
        q, caches, STARTS, **options, page_type=PageType.HALF, backend=fast_backend
    )
    assert_kernels_ran((rows, heads, kv_heads), fast_backend, half=True)
    for own_q, cache, start, own in zip(by_span(q), caches, STARTS, by_span(actual), strict=True):
        if not fast_backend.is_gpu:  # A GPU cuts the context by how many spans share its cores.
            widened = attend(own_q, rounded(cache), start, **options, backend=fast_backend)
            assert_same_bits(own, widened)
        expected, bound = attention_bound(own_q, cache, start, options, fast_backend)
        # A score moves by at most HALF of its terms. A weight has that twice, a value once more.
        seen = np.abs(cache[:, : start + rows])
        score = 0.25 * (np.abs(own_q) @ seen[..., :16].reshape(-1, 16).T).max()
        assert_within(own, expected, bound + (2 * score + 1) * HALF * seen[..., 16:].max())


@each_type
def test_one_recording_decodes_across_a_page_edge(rng, page_type, fast_backend):
    """Two sequences share their first page, and each takes a new one. Only the tables change."""
    backend, entry, steps = fast_backend, 32, 3
    dtype = np.float16 if page_type is PageType.HALF else np.float32
    caches = rounded(normal(rng, 2, 1, 256 + steps, entry))
    caches[1, :, :128] = caches[0, :, :128]
    stored = np.full((5, 128, entry), np.nan, dtype)
    stored[0], stored[1:3, :127] = caches[0, 0, :128], caches[:, 0, 128:255]
    call = Call("attention", backend)
    slab = call.upload(stored.reshape(5, -1).view(np.int32)).buffer
    addresses = slab.address + stored[0].nbytes * np.uint64([[0, 1, 4, 0], [0, 2, 3, 0]])

    table, starts, overflow = backend.tensor(2, 8), backend.tensor(2, 1), backend.tensor(1, 1)
    written, q, out = backend.tensor(2, entry), backend.tensor(2, 32), backend.tensor(2, 32)
    pages, spans = _native.Pages(table, [slab], 0, 1, entry, page_type), _native.Spans(starts, 0)
    recording = _native.Recording()
    recording.kv_write(written.columns(0, 16), written.columns(16, 16), spans, pages, overflow)
    recording.attention(q, pages, 2, 16, 0.25, spans, None, 0, None, None, out)
    step = backend.compile(recording)

    for position in range(255, 255 + steps):
        queries = normal(rng, 2, 1, 2, 16)
        backend.write(table, np.where(np.arange(4) <= position // 128, addresses, 0))
        backend.write(starts, np.full(2, position, np.int32))
        backend.write(written, caches[:, 0, position].copy())
        backend.write(q, queries)
        step()
        for own_q, cache, own in zip(queries, caches, backend.read(out), strict=True):
            run = attend if page_type is PageType.HALF else ops.attention
            alone = run(own_q, cache, position, scale=0.25, latent_dim=None, backend=backend)
            assert_same_bits(own, alone.ravel())


@each_type
@pytest.mark.parametrize(("rows", "heads"), [(1, 16), (18, 2)])
def test_selection(rng, rows, heads, page_type, fast_backend):
    """The top-k is more than a page, and more than some rows see."""
    keys, caches = rounded(random_caches(rng, 1, 16, rows))[:, 0], random_caches(rng, 1, 16, rows)
    q, weights = normal(rng, 3 * rows, heads, 16), normal(rng, 3 * rows, heads)
    on, options = {"backend": fast_backend}, {"scale": 0.25, "latent_dim": 8}
    chosen = batched.index_select(q, weights, keys, STARTS, 136, page_type=page_type, **on)
    actual = batched.attention(
        q, caches, STARTS, selected=chosen, page_type=page_type, **options, **on
    )
    for span, start in enumerate(STARTS):
        own = slice(span * rows, (span + 1) * rows)
        alone = ops.index_select(q[own], weights[own], keys[span], start, 136, **on)
        np.testing.assert_array_equal(chosen[own], alone)
        cache = rounded(caches[span]) if page_type is PageType.HALF else caches[span]
        run = attend if page_type is PageType.HALF else ops.attention
        attended = run(q[own], cache, start, selected=alone, **options, **on)
        assert_same_bits(actual[own], attended)


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("advance", [True, False])
def test_kda_step(rng, rows, advance, backend):
    by_row = "qkv", "decay_logits", "beta_logits", "gate_logits"
    weights = "taps", "decay_bias", "a_log", "norm_weight"
    given = {name: np.float32(a) for name, a in kda_arguments(rng, 3 * rows, 2, 24).items()}
    states, windows = normal(rng, 3, *given["state"].shape), normal(rng, 3, *given["window"].shape)
    inputs = [given[name] for name in by_row + weights]
    out, new_states, new_windows = batched.kda_step(
        states, windows, inputs, advance=advance, backend=backend
    )
    for span in range(3):
        own = {name: by_span(given[name])[span] for name in by_row}
        own |= {"state": states[span], "window": windows[span]}
        alone, state, window = ops.kda_step(**given | own, backend=backend)
        assert_same_bits(by_span(out)[span], alone)
        assert_same_bits(new_states[span], state if advance else states[span])
        assert_same_bits(new_windows[span], window if advance else windows[span])


def test_kda_heads_may_take_their_keys_in_turn(rng, backend):
    """Six heads share two keys. Reordering the heads only reorders what comes out."""
    rows, dim, order = 5, 24, [0, 3, 1, 4, 2, 5]

    def step(order, cyclic_keys):
        def heads(a):
            return a[..., order, :].reshape(len(a), -1)

        qkv = np.hstack([qk, heads(v)])
        inputs = [qkv, *map(heads, (decay, beta, gate, taps, bias, rate)), norm_weight]
        options = {"advance": True, "cyclic_keys": cyclic_keys, "backend": backend}
        return batched.kda_step(state[:, order], heads(window)[None], inputs, **options)[0]

    qk, norm_weight = normal(rng, rows, 4 * dim), normal(rng, 1, dim)
    v, gate = normal(rng, 2, rows, 6, dim)
    (decay, beta), (bias, rate) = normal(rng, 2, rows, 6, 1), normal(rng, 2, 1, 6, 1)
    taps, window = normal(rng, 4, 3, 6, dim), normal(rng, 3, 3, 6, dim)
    state = normal(rng, 1, 6, dim, dim)
    by_neighbours = step(sorted(order), False).reshape(rows, 6, dim)
    assert_same_bits(step(order, True).reshape(rows, 6, dim), by_neighbours[:, order])


def test_kda_replays_the_rows_that_were_kept(rng, backend):
    """As after a draft: all rows are tried, and then the first two move the state."""
    by_row = "qkv", "decay_logits", "beta_logits", "gate_logits"
    weights = "taps", "decay_bias", "a_log", "norm_weight"
    given = {name: np.float32(a) for name, a in kda_arguments(rng, 5, 2, 24).items()}

    def step(state, rows, advance):
        inputs = [given[name][rows] for name in by_row] + [given[name] for name in weights]
        out, *state = batched.kda_step(*state, inputs, advance=advance, backend=backend)
        return out, state

    tried, state = step([given["state"][None], given["window"][None]], slice(5), False)
    kept, state = step(state, slice(2), True)
    rest, _ = step(state, slice(2, 5), True)
    assert_same_bits(np.concatenate([kept, rest]), tried)


def test_copy_keeps_every_bit(rng, backend):
    words = rng.integers(-(2**31), 2**31, (3, 300), np.int32)
    words[0, 1:5] = 1, 0x7F800001, -1, -(2**31)  # a denormal, two NaNs and -0
    np.testing.assert_array_equal(batched.copy(words, backend=backend), words[:, 1:])


@pytest.mark.parametrize(
    ("starts", "rows", "cause"),
    [
        ([0, 0], 2, r"a page table of shape \[2, 4\]"),
        ([0, 0], 3, "rows in multiples of 2"),
        ([128], 1, "a page for each of 129 positions"),
        ([256], 1, "positions within a cache of 256"),
    ],
)
def test_spans_that_do_not_suit_their_pages(starts, rows, cause):
    call = Call("attention", None)
    page, q = call.backend.tensor(128, 8), call.backend.tensor(rows, 8)
    table = address_table(call.backend, [[page.buffer.address, 0]])
    pages = _native.Pages(table, [page.buffer], 0, 1, 8, PageType.FLOAT32)
    spans = _native.Spans(call.upload(np.int32(starts)[:, None]), 0)
    with pytest.raises(InputError, match=cause):
        call.g.recording.attention(q, pages, 1, 0, 1.0, spans, None, 0, None, None, call.g.like(q))
        call.run()
