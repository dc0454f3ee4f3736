"""Matrices that share an input, and cannot share a product because their formats differ."""

from collections.abc import Iterator
from typing import NamedTuple

from colibri_py._native import Matrix
from colibri_py.runtime.tensor import Tensor


class Stack(NamedTuple):
    """Stands for one matrix that has the rows of each run in turn."""

    runs: tuple[Matrix, ...]


def runs_of(weights: Matrix | Stack) -> tuple[Matrix, ...]:
    return weights.runs if isinstance(weights, Stack) else (weights,)


def stacked_rows(weights: Matrix | Stack) -> int:
    return sum(run.layout.rows for run in runs_of(weights))


def products(weights: Matrix | Stack, out: Tensor) -> Iterator[tuple[Matrix, Tensor]]:
    """Each matrix to multiply by, with the columns of `out` that it fills."""
    if isinstance(weights, Stack):
        widths = (run.layout.rows for run in weights.runs)
        yield from zip(weights.runs, out.split(*widths), strict=True)
    else:
        yield weights, out
