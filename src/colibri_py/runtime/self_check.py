"""A quick look at whether a backend computes what the CPU does, before a model is trusted to it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_py import _native
from colibri_py._native import ExpertLayout, Format, Matrix, MatrixLayout, Scoring
from colibri_py.runtime.backend import Backend, cpu_backend
from colibri_py.runtime.graph import Graph, KdaWeights, rope_frequencies, situ
from colibri_py.runtime.moe_block import Experts
from colibri_py.runtime.tensor import Tensor

_WIDTH = 64
_HEADS = 2
_EXPERTS = 4
# Relative L2 error of one operation. Another rounding of float32 gives about 1e-6, and inputs
# rounded to 8 bits about 1e-2 over an expert's two products; a wrong kernel gives about 1.
_EXACT_TOLERANCE = 1e-4
_FAST_TOLERANCE = 3e-2


class SelfCheck(NamedTuple):
    passed: bool
    bits_equal: bool  # with the CPU's exact arithmetic
    worst_error: float


def self_check(backend: Backend, exact: bool) -> SelfCheck:
    """Runs each kind of operation on one row and on several, with the same inputs for both."""
    reference = cpu_backend(exact=True, threads=1)
    pairs = [
        pair
        for rows in (1, 5)
        for pair in zip(_Probe(backend, rows).run(), _Probe(reference, rows).run(), strict=True)
    ]
    errors = [np.linalg.norm(got - wanted) / np.linalg.norm(wanted) for got, wanted in pairs]
    worst = float(np.max(errors))  # a NaN stays one, and fails
    return SelfCheck(
        passed=worst <= (_EXACT_TOLERANCE if exact else _FAST_TOLERANCE),
        bits_equal=all(got.tobytes() == wanted.tobytes() for got, wanted in pairs),
        worst_error=worst,
    )


class _Probe:
    def __init__(self, backend: Backend, rows: int) -> None:
        self._backend = backend
        self._rows = rows
        self._random = np.random.default_rng(0)
        self._g = Graph(backend, backend.tensor(1, 1))

    def run(self) -> list[NDArray[np.float32]]:
        g, x = self._g, self._tensor(self._rows, _WIDTH)
        results = [g.matmul(x, self._matrix(f)) for f in (Format.F32, Format.Q8, Format.Q4)]
        results += [
            g.add(x, g.rms_norm(x, self._tensor(1, _WIDTH), 1e-5)),
            g.attn_res_mix(self._tensor(self._rows, 2 * _WIDTH), x, self._tensor(1, _WIDTH), 1e-5),
            self._kda(x),
            self._attention(x),
            self._experts(x),
        ]
        g.finish().run()
        return [self._backend.read(result) for result in results]

    def _kda(self, x: Tensor) -> Tensor:
        dim = _WIDTH // _HEADS
        weights = KdaWeights(
            taps=self._tensor(4, 3 * _WIDTH),
            decay_bias=self._tensor(1, _WIDTH),
            log_rate=self._tensor(1, _HEADS),
            norm_weight=self._tensor(1, dim),
            log_floor=-5.0,
            epsilon=1e-5,
        )
        return self._g.kda_step(
            self._tensor(self._rows, 3 * _WIDTH),
            decay=x,
            beta=self._tensor(self._rows, _HEADS),
            gate=x,
            weights=weights,
            window=self._tensor(3, 3 * _WIDTH),
            state=self._tensor(_WIDTH, dim),
        )

    def _attention(self, x: Tensor) -> Tensor:
        g, dim = self._g, _WIDTH // _HEADS
        frequencies = self._backend.tensor(1, dim)
        self._backend.write(frequencies, rope_frequencies(dim, 1e4))
        cache = self._backend.tensor(self._rows, _WIDTH)
        key, value = self._tensor(self._rows, _WIDTH).split(dim, dim)
        g.kv_write(key, value, cache, kv_heads=1)
        q = g.rope(x, frequencies)
        return g.attention(q, cache, heads=_HEADS, kv_heads=1, values=range(dim, _WIDTH), scale=0.2)

    def _experts(self, x: Tensor) -> Tensor:
        """One matrix stands for all three of an expert."""
        g = self._g
        matrices = [self._matrix(Format.Q4) for _ in range(_EXPERTS)]
        storage = [matrix.buffer for matrix in matrices]
        table = self._backend.tensor(1, 2 * _EXPERTS)
        self._backend.write(table, np.array([buffer.address for buffer in storage], np.uint64))
        layout = matrices[0].layout
        experts = Experts(ExpertLayout(layout, layout, layout), table, storage, supply=None)
        routing = g.route(self._tensor(self._rows, _EXPERTS), 2, Scoring.SIGMOID)
        return g.moe_block_end(g.moe_block_begin(x, routing, experts, situ(4, 25)))

    def _tensor(self, rows: int, cols: int) -> Tensor:
        tensor = self._backend.tensor(rows, cols)
        self._backend.write(tensor, self._random.standard_normal((rows, cols), np.float32))
        return tensor

    def _matrix(self, matrix_format: Format) -> Matrix:
        layout = MatrixLayout.packed(matrix_format, _WIDTH, _WIDTH)
        values = self._random.standard_normal((_WIDTH, _WIDTH), np.float32) / np.float32(8)
        encoded = np.zeros(layout.end, np.uint8)
        _native.encode(values, layout, encoded)
        buffer = self._backend.buffer(layout.end)
        self._backend.write_bytes(buffer, 0, encoded)
        return Matrix(buffer, layout)
