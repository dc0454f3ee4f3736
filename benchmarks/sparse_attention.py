"""Time one layer's decode attention at GLM-5.2's widths on the CPU, sparse against dense."""

import sys
from collections.abc import Callable
from statistics import median
from time import perf_counter

import click
import numpy as np

from colibri_py._native import Format
from colibri_py.runtime.backend import Backend, cpu_backend
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.rotary import rope_frequencies
from colibri_py.runtime.tensor import Tensor
from colibri_py.runtime.timing import random_matrix
from colibri_py.weights.matrices import Precision, format_for_floats

TARGET = 4
HIDDEN, Q_RANK = 6144, 2048
HEADS, LATENT, ROTARY = 64, 512, 64
INDEX_HEADS, INDEX_DIM, TOP_K = 32, 128, 2048
LAYERS = 3  # taken in turn, so that none finds its cache in the processor's
ROUNDS = 7


class Layer:
    """Random caches and inputs for one token at the end of the context."""

    def __init__(self, backend: Backend, context: int) -> None:
        self._backend = backend
        self._start = backend.tensor(1, 1)
        backend.write(self._start, np.array([context - 1], np.int32))
        self._cache = self._random(context, LATENT + ROTARY)
        self._keys = self._random(context, INDEX_DIM)
        self._query = self._random(1, HEADS * (LATENT + ROTARY))

    def program(self, *, sparse: bool) -> Callable[[], None]:
        g = Graph(self._backend, self._start)
        selected = self._select(g) if sparse else None
        values = range(LATENT)
        g.attention(
            self._query,
            self._cache,
            heads=HEADS,
            kv_heads=1,
            values=values,
            scale=0.06,
            selected=selected,
        )
        return g.finish().run

    def _select(self, g: Graph) -> Tensor:
        """All that a full layer's indexer does, its projections included."""

        def product(rows: int, cols: int, precision: Precision) -> Tensor:
            held = format_for_floats(Format.BF16, cols, 4, precision)
            return g.matmul(self._random(1, cols), random_matrix(self._backend, held, rows, cols))

        def turned(by_head: Tensor) -> Tensor:
            frequencies = self._backend.tensor(1, ROTARY)
            self._backend.write(frequencies, rope_frequencies(ROTARY, 8e6))
            out = g.scale(by_head, 1.0)
            front, turned_front = by_head.columns(0, ROTARY), out.columns(0, ROTARY)
            g.rope(front, frequencies, rows_per_position=by_head.rows, out=turned_front)
            return out

        norm = self._random(1, INDEX_DIM)
        key = g.layer_norm(product(INDEX_DIM, HIDDEN, Precision.SENSITIVE), norm, norm, 1e-6)
        front, back = turned(key).split(ROTARY, INDEX_DIM - ROTARY)
        g.kv_write(front, back, self._keys, kv_heads=1)
        q = product(INDEX_HEADS * INDEX_DIM, Q_RANK, Precision.SENSITIVE)
        q = turned(q.with_cols(INDEX_DIM)).with_cols(q.cols)
        selected = g.empty(1, TOP_K)
        g.index_select(q, product(INDEX_HEADS, HIDDEN, Precision.FULL), self._keys, out=selected)
        return selected

    def _random(self, rows: int, cols: int) -> Tensor:
        tensor = self._backend.tensor(rows, cols)
        self._backend.write(
            tensor, np.random.default_rng().standard_normal((rows, cols), np.float32)
        )
        return tensor


def seconds_a_layer(programs: list[Callable[[], None]]) -> float:
    started = perf_counter()
    for run in programs:
        run()
    return (perf_counter() - started) / len(programs)


@click.command(context_settings={"show_default": True})
@click.option("--context", type=click.IntRange(min=TOP_K + 1), default=32_768)
def main(context: int) -> None:
    """Exits with 1 unless sparse attention, with its indexer, is 4 times as fast."""
    backend = cpu_backend()
    layers = [Layer(backend, context) for _ in range(LAYERS)]
    arms = [[layer.program(sparse=sparse) for layer in layers] for sparse in (False, True)]
    rounds = [[seconds_a_layer(arm) for arm in arms] for _ in range(ROUNDS)]
    dense, sparse = (median(times) for times in zip(*rounds, strict=True))
    click.echo("| Context | Dense ms | Sparse ms | Times as fast |\n|---|---|---|---|")
    click.echo(f"| {context:,} | {dense * 1e3:.1f} | {sparse * 1e3:.1f} | {dense / sparse:.1f} |")
    sys.exit(1 if dense < TARGET * sparse else 0)


if __name__ == "__main__":
    main()
