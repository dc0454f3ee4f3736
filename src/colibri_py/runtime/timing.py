"""Timing a backend's own operations."""

import math
from collections.abc import Callable, Iterable
from time import perf_counter

import numpy as np

from colibri_py import _native
from colibri_py._native import Format, Matrix, MatrixLayout
from colibri_py.runtime.backend import Backend, Step

_TILE_ROWS = 512
_TRIES = 3
_LONG_ENOUGH_S = 0.02  # for a step, so that starting it is negligible


def busy_seconds(backend: Backend, step: Step) -> float:
    """Runs `step`. A GPU's own clock leaves out the host's part in starting it and waiting."""
    if not backend.is_gpu:
        started = perf_counter()
        step()
        return perf_counter() - started
    backend.wait()
    before = backend.counters()["gpu_busy_ns"]
    step()
    backend.wait()
    return (backend.counters()["gpu_busy_ns"] - before) / 1e9


def time_growing(
    backend: Backend, step_of: Callable[[int], Step], sizes: Iterable[int]
) -> tuple[int, float]:
    """The first size whose step takes a while, or else the last, and its least seconds."""
    for size in sizes:
        step, tries = step_of(size), []
        for _ in range(_TRIES):
            started = perf_counter()
            tries.append((busy_seconds(backend, step), perf_counter() - started))
        seconds, by_the_wall = min(tries)
        if by_the_wall > _LONG_ENOUGH_S:
            break
    return size, seconds


def product_step(backend: Backend, rows: int, matrix: Matrix, *, steady: bool = False) -> Step:
    layout = matrix.layout
    x, out = backend.tensor(rows, layout.cols), backend.tensor(rows, layout.rows)
    backend.write(x, np.random.default_rng(0).standard_normal((rows, layout.cols), np.float32))
    recording = _native.Recording(steady, None)
    recording.matmul(x, matrix, 1, out)
    return backend.compile(recording)


def random_matrix(backend: Backend, matrix_format: Format, rows: int, cols: int) -> Matrix:
    """Every page is written, since untouched ones all map to one page of zeros."""
    tile_rows = math.gcd(rows, _TILE_ROWS)
    tile = MatrixLayout.packed(matrix_format, tile_rows, cols)
    encoded = np.zeros(tile.end, np.uint8)
    values = np.random.default_rng(0).standard_normal((tile_rows, cols), np.float32)
    if matrix_format == Format.BF16:
        encoded[:] = (values.view(np.uint32) >> 16).astype(np.uint16).ravel().view(np.uint8)
    else:
        _native.encode(values, tile, encoded)
    codes = encoded[tile.codes :][: tile_rows * tile.code_row_bytes]
    scales = encoded[tile.scales :][: tile_rows * tile.scale_row_bytes]

    layout = MatrixLayout.packed(matrix_format, rows, cols)
    buffer = backend.buffer(layout.end)
    for first in range(0, layout.rows, tile_rows):
        part = layout.row_range(first, tile_rows)
        backend.write_bytes(buffer, part.codes, codes)
        if scales.size:
            backend.write_bytes(buffer, part.scales, scales)
    return Matrix(buffer, layout)
