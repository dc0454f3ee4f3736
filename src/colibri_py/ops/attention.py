"""Rotary positions, the cache, and attention over it. A cache is [kv_heads, capacity, entry]."""

from numpy.typing import ArrayLike

from colibri_py.checks import check_integer
from colibri_py.ops.call import Call, Floats
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.graph import rope_frequencies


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
    out = call.g.rope(call.upload(x, len(x)), frequencies, interleaved=interleaved)
    return call.result(out, *x.shape)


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
    call.g.kv_write(
        call.upload(first, rows), call.upload(second, rows), entries, kv_heads=len(cache)
    )
    return call.result(entries, *cache.shape)


def kv_clear(cache: ArrayLike, begin: int, end: int, *, backend: Backend | None = None) -> Floats:
    """The cache with positions [begin, end) zeroed."""
    call = Call("kv_clear", backend)
    check_integer("begin", begin, minimum=0)
    check_integer("end", end, minimum=0)
    cache = call.floats("cache", cache, None, None, None)
    entries = call.upload(cache)
    call.g.recording.kv_clear(entries, len(cache), begin, end)
    return call.result(entries, *cache.shape)


def attention(
    q: ArrayLike,
    cache: ArrayLike,
    position: int,
    *,
    scale: float,
    latent_dim: int | None = None,
    backend: Backend | None = None,
) -> Floats:
    """Causal attention of q [rows, heads, key_dim], whose first row is at `position`.

    A cache entry is a key and then a value, and consecutive heads share one. With `latent_dim` this
    is absorbed MLA: the whole entry is the key, and its first `latent_dim` elements are the value.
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
    queries, entries = call.upload(q, rows), call.upload(cache)
    out = call.g.attention(
        queries, entries, heads=heads, kv_heads=kv_heads, values=values, scale=scale
    )
    return call.result(out, rows, heads, len(values))


def _require_room(call: Call, cache: Floats, position: int, rows: int) -> None:
    capacity = cache.shape[1]
    call.require(
        position + rows <= capacity,
        f"positions within a cache of {capacity}, got {rows} from {position}",
    )
