"""A few seconds of timing on the kernels in which a model spends its time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from colibri_py import _native
from colibri_py._native import Format, PageType
from colibri_py.engine.tiles import time_tiles
from colibri_py.runtime.backend import Backend, Step
from colibri_py.runtime.flat import address_table
from colibri_py.runtime.state_layout import PAGE_POSITIONS
from colibri_py.runtime.timing import product_step, random_matrix, time_growing

_WIDTHS = 256, 1024, 4096, 8192  # of a square matrix
_DEPTHS = 128, 1024, 8192, 32768


class _Heads(NamedTuple):
    queries: int
    cached: int
    entry: int
    key: int
    value_offset: int
    value: int


_GROUPED, _LATENT = _Heads(32, 8, 256, 128, 128, 128), _Heads(96, 1, 576, 576, 0, 512)


def kernel_speeds(backend: Backend) -> Iterator[dict[str, object]]:
    """Each grows until it takes a while, so a slow device is done as soon as a fast one."""

    def timed(
        work: str, step_of: Callable[[int], Step], sizes: tuple[int, ...]
    ) -> dict[str, object]:
        size, seconds = time_growing(backend, step_of, sizes)
        return {"work": work.format(size), "seconds": seconds}

    for matrix_format in Format.Q4, Format.Q8:
        for rows in 1, 4, 16, 256:
            step_of = partial(_product, backend, matrix_format, rows)
            yield timed(f"{rows} rows by {matrix_format.name} {{0}}x{{0}}", step_of, _WIDTHS)
    for name, heads in ("grouped", _GROUPED), ("latent", _LATENT):
        for rows in 1, 8:
            step_of = partial(_attention, backend, heads, rows)
            yield timed(f"{name} attention of {rows} rows at depth {{}}", step_of, _DEPTHS)
    if len(backend.tile_sides) > 1 and not backend.exact:
        for side, seconds in time_tiles(backend).items():
            yield {"work": f"a product in tiles of {side}", "seconds": seconds}


def _product(backend: Backend, matrix_format: Format, rows: int, width: int) -> Step:
    return product_step(backend, rows, random_matrix(backend, matrix_format, width, width))


def _attention(backend: Backend, heads: _Heads, rows: int, depth: int) -> Step:
    """Over pages of zeros, which take as long as any."""
    page_type, number_bytes = (PageType.FLOAT32, 4) if backend.exact else (PageType.HALF, 2)
    page_bytes = heads.cached * PAGE_POSITIONS * heads.entry * number_bytes
    storage = [backend.buffer(page_bytes) for _ in range(depth // PAGE_POSITIONS)]
    table = address_table(backend, [[page.address for page in storage]])
    pages = _native.Pages(table, storage, 0, heads.cached, heads.entry, page_type)
    start = backend.tensor(1, 1)
    backend.write(start, np.array([depth - rows], np.int32))
    q, out = (backend.tensor(rows, heads.queries * dim) for dim in (heads.key, heads.value))
    recording, spans = _native.Recording(), _native.Spans(start, 0)
    recording.attention(
        q, pages, heads.queries, heads.value_offset, 0.1, spans, None, 0, None, None, out
    )
    return backend.compile(recording)
