"""The fastest that a backend reads memory and multiplies, measured with its own products."""

from typing import NamedTuple

from colibri_py._native import Format
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.timing import product_step, random_matrix, time_growing
from colibri_py.tools.forecast.bandwidth import memory_bandwidth

_OUTPUTS, _COLUMNS = 4096, 4096
_BATCHES = (64, 256, 1024, 4096)


class Limits(NamedTuple):
    bytes_s: float
    multiply_adds_s: float


def measure_limits(backend: Backend) -> Limits:
    return Limits(
        max(memory_bandwidth(backend, bits) for bits in (8, 16)),
        max(_product_rate(backend, matrix_format) for matrix_format in (Format.Q8, Format.Q4)),
    )


def _product_rate(backend: Backend, matrix_format: Format) -> float:
    matrix = random_matrix(backend, matrix_format, _OUTPUTS, _COLUMNS)
    rows, seconds = time_growing(backend, lambda n: product_step(backend, n, matrix), _BATCHES)
    return rows * _OUTPUTS * _COLUMNS / seconds
