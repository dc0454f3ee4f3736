"""The stateful operations on several spans, whose pages and slots lie scattered as in an engine.

Each takes arrays as its twin in `ops` does, with the spans' rows one after another.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from colibri_py._native import Pages, PageType, Slots, Spans
from colibri_py.ops.call import Call, Floats
from colibri_py.ops.pages import decode_heads, encode_heads
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.flat import address_table
from colibri_py.runtime.rotary import rope_frequencies
from colibri_py.runtime.state_layout import PAGE_POSITIONS

_SLABS = 2
_LEAD_BYTES = 48  # of a page or a slot, where another layer's state would be
_LEAST_PAGES = 4  # in a row of a page table


class _Scattered:
    """Equal pieces of memory, shuffled over a few buffers. All around them are NaNs."""

    def __init__(self, call: Call, pieces: NDArray[Any]) -> None:
        self._call, self._shape, self._dtype = call, pieces.shape, pieces.dtype
        content = pieces.reshape(len(pieces), -1).view(np.uint8)
        self._places = np.random.default_rng(0).permutation(_SLABS * len(pieces))[: len(pieces)]
        memory = np.full((_SLABS * len(pieces), _LEAD_BYTES + content.shape[1]), 0xFF, np.uint8)
        memory[self._places, _LEAD_BYTES:] = content
        self._slabs = [call.upload(slab) for slab in np.split(memory, _SLABS)]
        self.storage = [slab.buffer for slab in self._slabs]
        offsets = np.arange(len(pieces)) * memory.shape[1]
        self.addresses = np.concatenate([s.address + offsets for s in self.storage])[self._places]

    def slots(self) -> Slots:
        """Their table has a stride."""
        addresses = np.stack([self.addresses, np.zeros_like(self.addresses)], axis=1)
        return Slots(address_table(self._call.backend, addresses).columns(0, 2), self.storage)

    def read(self) -> NDArray[Any]:
        self._call.run()
        memory = np.concatenate([self._call.backend.read(slab) for slab in self._slabs])
        content = memory.view(np.uint8)[self._places, _LEAD_BYTES:]
        return np.ascontiguousarray(content).view(self._dtype).reshape(self._shape)


class PagedCaches:
    """Caches `[spans, heads, positions, entry]`, each with only the pages that its rows see."""

    def __init__(
        self,
        call: Call,
        caches: Floats,
        starts: Sequence[int],
        rows: int,
        page_type: PageType,
        window: int = 0,
    ) -> None:
        count, heads, positions, entry = caches.shape
        pages = positions // PAGE_POSITIONS
        self._shape = caches.shape
        by_page = caches.reshape(count, heads, pages, PAGE_POSITIONS, entry).swapaxes(1, 2)
        self._by_page = encode_heads(by_page, page_type)
        self._used = np.arange(pages) * PAGE_POSITIONS < np.add(starts, rows // count)[:, None]
        if window:
            self._used &= (
                np.arange(pages) >= np.subtract(starts, window - 1)[:, None] // PAGE_POSITIONS
            )
        self._memory = _Scattered(call, np.ascontiguousarray(self._by_page[self._used]))
        width = max(pages, _LEAST_PAGES)
        addresses = np.zeros((count, width + 1), np.uint64)  # one more, so that rows have a stride
        addresses[:, :pages][self._used] = self._memory.addresses
        table = address_table(call.backend, addresses).columns(0, 2 * width)
        self.pages = Pages(table, self._memory.storage, _LEAD_BYTES, heads, entry, page_type)

    def read(self) -> Floats:
        self._by_page[self._used] = self._memory.read()
        by_page = decode_heads(self._by_page, self.pages.entry, self.pages.type)
        return by_page.swapaxes(1, 2).reshape(self._shape)


def spans_at(call: Call, starts: Sequence[int]) -> Spans:
    """With a first row and a stride, so that a kernel that forgets either goes wrong."""
    first_row = min(starts)
    table = np.array([[start - first_row, -1] for start in starts], np.int32)
    return Spans(call.upload(table).columns(0, 1), first_row)


def rope(x: Floats, starts: Sequence[int], *, backend: Backend) -> Floats:
    """Each head is a row of its own."""
    call = Call("rope", backend)
    heads, frequencies = call.upload(x), call.upload(rope_frequencies(x.shape[-1], 1e4))
    out = call.g.like(heads)
    call.g.recording.rope(heads, frequencies, spans_at(call, starts), x.shape[1], False, out)
    return call.result(out, *x.shape)


def kv_write(
    caches: Floats,
    first: Floats,
    second: Floats,
    starts: Sequence[int],
    *,
    page_type: PageType,
    backend: Backend,
) -> tuple[Floats, Floats]:
    """The caches, and the overflow mark, which was 1."""
    call, rows = Call("kv_write", backend), len(first)
    paged = PagedCaches(call, caches, starts, rows, page_type)
    overflow = call.upload(np.ones(1, np.float32))
    parts = call.upload(first, rows), call.upload(second, rows)
    call.g.recording.kv_write(*parts, spans_at(call, starts), paged.pages, overflow)
    return paged.read(), call.result(overflow, 1)


def index_select(
    q: Floats,
    head_weights: Floats,
    keys: Floats,
    starts: Sequence[int],
    top_k: int,
    *,
    page_type: PageType,
    backend: Backend,
) -> NDArray[np.int32]:
    call, rows = Call("index_select", backend), len(q)
    pages = PagedCaches(call, keys[:, None], starts, rows, page_type).pages
    out = call.g.empty(rows, top_k)
    inputs = call.upload(q, rows), call.upload(head_weights)
    call.g.recording.index_select(*inputs, pages, spans_at(call, starts), out)
    return call.result(out, rows, top_k, dtype=np.int32)


def attention(
    q: Floats,
    caches: Floats,
    starts: Sequence[int],
    *,
    scale: float,
    latent_dim: int | None = None,
    selected: NDArray[np.int32] | None = None,
    window: int = 0,
    sinks: Floats | None = None,
    distance_bias: Floats | None = None,
    page_type: PageType,
    backend: Backend,
) -> Floats:
    call, (rows, heads, key_dim) = Call("attention", backend), q.shape
    pages = PagedCaches(call, caches, starts, rows, page_type, window).pages
    values = range(latent_dim) if latent_dim else range(key_dim, pages.entry)
    chosen = None if selected is None else call.upload(selected)
    floors = None if sinks is None else call.upload(sinks)
    bias = None if distance_bias is None else call.upload(distance_bias, rows)
    out = call.g.empty(rows, heads * len(values))
    call.g.recording.attention(
        call.upload(q, rows),
        pages,
        heads,
        values.start,
        scale,
        spans_at(call, starts),
        chosen,
        window,
        floors,
        bias,
        out,
    )
    return call.result(out, rows, heads, len(values))


def kda_step(
    states: Floats,
    windows: Floats,
    inputs: Sequence[Floats],
    *,
    advance: bool,
    silu_gate: bool = False,
    cyclic_keys: bool = False,
    backend: Backend,
) -> tuple[Floats, Floats, Floats]:
    """`inputs` are the native operation's tensors, from `qkv` to `norm_weight`."""
    call, count = Call("kda_step", backend), len(states)
    memory = _Scattered(call, np.hstack([windows.reshape(count, -1), states.reshape(count, -1)]))
    slots = memory.slots()
    offsets = _LEAD_BYTES, _LEAD_BYTES + windows[0].nbytes
    qkv, decay, beta, gate, taps, bias, log_rate, norm_weight = map(call.upload, inputs)
    out = call.g.like(gate)
    weights = taps, bias, log_rate, norm_weight, -5.0, 1e-5, silu_gate, cyclic_keys
    call.g.recording.kda_step(qkv, decay, beta, gate, *weights, slots, *offsets, advance, out)
    new_windows, new_states = np.hsplit(memory.read(), [windows[0].size])
    output = call.result(out, out.rows, out.cols)
    return output, new_states.reshape(states.shape), new_windows.reshape(windows.shape)


def short_conv(
    windows: Floats, x: Floats, taps: Floats, *, advance: bool, backend: Backend
) -> tuple[Floats, Floats]:
    """The result, and the windows `[spans, taps - 1, channels]`."""
    call = Call("short_conv", backend)
    memory, out = _Scattered(call, windows), call.g.empty(*x.shape)
    inputs = call.upload(x), call.upload(taps)
    call.g.recording.short_conv(*inputs, memory.slots(), _LEAD_BYTES, advance, out)
    return call.result(out, *x.shape), memory.read()


def position_scale(
    x: Floats, starts: Sequence[int], slope: float, floor: float, *, backend: Backend
) -> Floats:
    call = Call("position_scale", backend)
    out = call.g.empty(*x.shape)
    call.g.recording.position_scale(call.upload(x), spans_at(call, starts), slope, floor, out)
    return call.result(out, *x.shape)


def copy(words: NDArray[np.int32], *, backend: Backend) -> NDArray[np.int32]:
    """All columns but the first."""
    call = Call("copy", backend)
    x = call.upload(words).columns(1, words.shape[1] - 1)
    out = call.g.like(x)
    call.g.recording.copy(x, out)
    return call.result(out, x.rows, x.cols, dtype=np.int32)
