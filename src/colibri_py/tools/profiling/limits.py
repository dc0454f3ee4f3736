"""The fastest that a backend reads memory and multiplies, measured with its own products."""

from time import perf_counter
from typing import NamedTuple

import numpy as np

from colibri_py import _native
from colibri_py._native import Format, Matrix, MatrixLayout
from colibri_py.runtime.backend import Backend, Step
from colibri_py.tools.forecast.bandwidth import memory_bandwidth

_OUTPUTS, _COLUMNS = 4096, 4096
_BATCHES = (64, 256, 1024, 4096)
_LONG_ENOUGH_S = 0.02  # for a product, so that starting it is negligible
_TRIES = 5


class Limits(NamedTuple):
    bytes_s: float
    multiply_adds_s: float


def measure_limits(backend: Backend) -> Limits:
    return Limits(
        max(memory_bandwidth(backend, bits) for bits in (8, 16)),
        max(_product_rate(backend, matrix_format) for matrix_format in (Format.Q8, Format.Q4)),
    )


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


def _product_rate(backend: Backend, matrix_format: Format) -> float:
    random = np.random.default_rng(0)
    layout = MatrixLayout.packed(matrix_format, _OUTPUTS, _COLUMNS)
    encoded = np.zeros(layout.end, np.uint8)
    _native.encode(random.standard_normal((_OUTPUTS, _COLUMNS), np.float32), layout, encoded)
    matrix = Matrix(backend.buffer(layout.end), layout)
    backend.write_bytes(matrix.buffer, 0, encoded)
    rates = []
    for rows in _BATCHES:
        x, out = backend.tensor(rows, _COLUMNS), backend.tensor(rows, _OUTPUTS)
        backend.write(x, random.standard_normal((rows, _COLUMNS), np.float32))
        recording = _native.Recording()
        recording.matmul(x, matrix, 1, out)
        multiply = backend.compile(recording)
        seconds = min(busy_seconds(backend, multiply) for _ in range(_TRIES))
        rates.append(rows * _OUTPUTS * _COLUMNS / seconds)
        if seconds > _LONG_ENOUGH_S:
            break
    return max(rates)
