"""Rotary positions, the cache, and attention over it. A cache is [kv_heads, capacity, entry]."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from colibri_py.ops.call import Call, Floats, checked_array
from colibri_py.ops.guards import operation
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.checks import check_integer
from colibri_py.runtime.flat import flat_pages
from colibri_py.runtime.rotary import rope_frequencies
from colibri_py.runtime.tensor import Tensor


@operation
def rope(
    x: ArrayLike,
    position: int = 0,
    theta: float = 10000.0,
    *,
    interleaved: bool = False,
    backend: Backend | None = None,
) -> Floats:
    """Rotate x [rows, heads, dim], whose first row is at `position`.

    Pair j is elements j and j + dim / 2. If `interleaved`, it is read from 2j and 2j + 1 instead,
    and still written by halves.
    """
    call = Call("rope", backend, position)
    x = call.floats("x", x, None, None, None)
    call.require(x.shape[-1] % 2 == 0, f"an even head width, got {x.shape[-1]}")
    call.require(theta > 0, f"a positive theta, got {theta}")
    frequencies = call.upload(rope_frequencies(x.shape[-1], theta))
    rows = call.upload(x, len(x))
    out = call.g.like(rows)
    call.g.recording.rope(rows, frequencies, call.spans, 1, interleaved, out)
    return call.result(out, *x.shape)


@operation
def kv_write(
    cache: ArrayLike,
    first: ArrayLike,
    second: ArrayLike,
    position: int,
    *,
    backend: Backend | None = None,
) -> Floats:
    """The cache with the entries from `position` set to `first` followed by `second`.

    Both are [rows, kv_heads, n]: keys and values, or MLA's normed latents and shared keys.
    """
    call = Call("kv_write", backend, position)
    cache = call.floats("cache", cache, None, None, None)
    first = call.floats("first", first, None, len(cache), None)
    rows = len(first)
    second = call.floats("second", second, rows, len(cache), None)
    _require_room(call, cache, position, rows)
    entries = call.upload(cache)
    pages = flat_pages(call.backend, entries, len(cache))
    parts = call.upload(first, rows), call.upload(second, rows)
    call.g.recording.kv_write(*parts, call.spans, pages, call.g.empty(1, 1))
    return call.result(entries, *cache.shape)


@operation
def kv_clear(cache: ArrayLike, begin: int, end: int, *, backend: Backend | None = None) -> Floats:
    """The cache with positions [begin, end) zeroed."""
    call = Call("kv_clear", backend)
    check_integer("begin", begin, minimum=0)
    check_integer("end", end, minimum=0)
    cache = call.floats("cache", cache, None, None, None)
    entries = call.upload(cache)
    call.g.recording.kv_clear(entries, len(cache), begin, end)
    return call.result(entries, *cache.shape)


@operation
def index_select(
    q: ArrayLike,
    head_weights: ArrayLike,
    keys: ArrayLike,
    position: int,
    top_k: int,
    *,
    backend: Backend | None = None,
) -> NDArray[np.int32]:
    """Each row's best earlier positions in rising order, [rows, top_k], padded with -1.

    For q [rows, heads, dim], head_weights [rows, heads] and keys [capacity, dim], a position's
    score is the sum over heads of weight * max(0, q . key). A tie goes to the earlier position.
    """
    call = Call("index_select", backend, position)
    q = call.floats("q", q, None, None, None)
    rows, heads, dim = q.shape
    keys = call.floats("keys", keys, None, dim)
    check_integer("top_k", top_k, minimum=1)
    call.require(top_k <= len(keys), f"a top-k of at most {len(keys)}, got {top_k}")
    _require_room(call, keys[None], position, rows)
    weights = call.tensor("head_weights", head_weights, rows, heads)
    out = call.g.empty(rows, top_k)
    pages = flat_pages(call.backend, call.upload(keys), 1)
    call.g.recording.index_select(call.upload(q, rows), weights, pages, call.spans, out)
    return call.result(out, rows, top_k, dtype=np.int32)


@operation
def attention(
    q: ArrayLike,
    cache: ArrayLike,
    position: int,
    *,
    scale: float,
    latent_dim: int | None = None,
    selected: ArrayLike | None = None,
    backend: Backend | None = None,
) -> Floats:
    """Causal attention of q [rows, heads, key_dim], whose first row is at `position`.

    A cache entry is a key and then a value, and consecutive heads share one. With `latent_dim` this
    is absorbed MLA: the whole entry is the key, and its first `latent_dim` elements are the value.
    With `selected`, as `index_select` gives it, a row reads only those positions.
    Returns [rows, heads, value_dim].
    """
    call = Call("attention", backend, position)
    q = call.floats("q", q, None, None, None)
    cache = call.floats("cache", cache, None, None, None)
    rows, heads, key_dim = q.shape
    kv_heads, _, entry = cache.shape
    if latent_dim is None:
        call.require(entry > key_dim, f"entries longer than a key of {key_dim}, got {entry}")
        values = range(key_dim, entry)
    else:
        check_integer("latent_dim", latent_dim, minimum=1)
        call.require(entry == key_dim, f"entries as long as a query of {key_dim}, got {entry}")
        values = range(latent_dim)
    _require_room(call, cache, position, rows)
    chosen = None if selected is None else _selection(call, selected, position, rows)
    out = call.g.attention(
        call.upload(q, rows),
        call.upload(cache),
        heads=heads,
        kv_heads=kv_heads,
        values=values,
        scale=scale,
        selected=chosen,
    )
    return call.result(out, rows, heads, len(values))


def _selection(call: Call, selected: ArrayLike, position: int, rows: int) -> Tensor:
    chosen = checked_array(call.operation, "selected", selected, (rows, None), np.int64)
    visible = position + np.arange(1, rows + 1)[:, None]
    places = np.arange(chosen.shape[1])
    all_taken = np.where(places < visible, places, -1)
    earlier = (chosen >= 0) & (chosen < visible)
    valid = np.where(visible <= len(places), chosen == all_taken, earlier)
    call.require(valid.all(), "a selection of earlier positions, and of all where they fit")
    return call.upload(chosen.astype(np.int32))


def _require_room(call: Call, cache: Floats, position: int, rows: int) -> None:
    capacity = cache.shape[1]
    call.require(
        position + rows <= capacity,
        f"positions within a cache of {capacity}, got {rows} from {position}",
    )
