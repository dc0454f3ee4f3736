"""The bytes and multiply-adds that an operation cannot do without.

By default an operation moves each of its arguments once, and its arithmetic is negligible. Only
those for which that is wrong have an entry in `_SPECIAL`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from colibri_py._native import ExpertLayout, Matrix, MatrixLayout, Pages, Spans
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.tensor import ELEMENT_BYTES, Tensor

_KDA_PRODUCTS = 3  # for each number of the state: recall by the key, update, and read by the query


class Work(NamedTuple):
    bytes: int
    multiply_adds: int = 0


class Call(NamedTuple):
    """An operation that is about to run.

    Attributes:
        name: The method of `Recording`.
        position: Of its first row in the sequence.
    """

    name: str
    arguments: Sequence[Any]
    backend: Backend
    position: int


def label(name: str, arguments: Sequence[Any]) -> str:
    """Operations are told apart by the format and shape of their weights."""
    layouts = [argument.layout for argument in arguments if isinstance(argument, Matrix)]
    layouts += [argument.gate for argument in arguments if isinstance(argument, ExpertLayout)]
    return " ".join([name, *(f"{each.format.name} {each.rows}x{each.cols}" for each in layouts)])


def work_of(call: Call) -> Work:
    if special := _SPECIAL.get(call.name):
        return special(call, *call.arguments)
    return Work(_bytes(*call.arguments))


def _bytes(*arguments: object) -> int:
    total = 0
    for argument in arguments:
        if isinstance(argument, Tensor):
            total += argument.rows * argument.cols * ELEMENT_BYTES
        elif isinstance(argument, Matrix):
            total += argument.layout.rows * _row_bytes(argument.layout)
    return total


def _row_bytes(layout: MatrixLayout) -> int:
    return layout.code_row_bytes + layout.scale_row_bytes


def _embed(call: Call, table: Matrix, ids: Tensor, *rest: object) -> Work:
    return Work(ids.rows * _row_bytes(table.layout) + _bytes(ids, *rest))


def _matmul(call: Call, x: Tensor, weights: Matrix, heads: int, *rest: object) -> Work:
    layout = weights.layout
    return Work(_bytes(x, weights, *rest), x.rows * (layout.rows // heads) * layout.cols)


def _kv_write(
    call: Call, first: Tensor, second: Tensor, spans: Spans, pages: Pages, *rest: object
) -> Work:
    return Work(_bytes(first, second) + first.rows * _position_bytes(pages))


def _position_bytes(pages: Pages) -> int:
    return pages.heads * pages.position_bytes


def _attention(call: Call, q: Tensor, pages: Pages, *rest: Any) -> Work:
    selected, window, sinks, bias, out = rest[-5:]
    seen = _positions_seen(call, q.rows, selected.cols if selected else window or None)
    read = min(call.position + q.rows, window + q.rows - 1 if window else seen)
    moved = read * _position_bytes(pages) + _bytes(q, sinks, bias, out)
    return Work(moved, seen * (q.cols + out.cols))


def _index_select(call: Call, q: Tensor, weights: Tensor, keys: Pages, *rest: Any) -> Work:
    moved, end = _bytes(q, weights, *rest), call.position + q.rows
    if end <= rest[-1].cols:
        return Work(moved)
    return Work(moved + end * _position_bytes(keys), _positions_seen(call, q.rows) * q.cols)


def _positions_seen(call: Call, rows: int, most: int | None = None) -> int:
    """By all rows together."""
    return int((call.position + np.arange(1, rows + 1)).clip(0, most).sum())


def _kda_step(call: Call, *arguments: Any) -> Work:
    taps, norm_weight, out = arguments[4], arguments[7], arguments[-1]
    state, window = out.cols * norm_weight.cols, (taps.rows - 1) * taps.cols
    moved = _bytes(*arguments) + (2 * state + window) * ELEMENT_BYTES  # the state is written back
    return Work(moved, _KDA_PRODUCTS * out.rows * state)


def _experts(
    call: Call,
    x: Tensor,
    ids: Tensor,
    table: Tensor,
    storage: object,
    layout: ExpertLayout,
    activation: object,
    biases: Tensor | None,
    *rest: object,
) -> Work:
    """Counts the experts that were chosen and are in memory."""
    chosen = call.backend.read(ids, np.int32).ravel()
    addresses = call.backend.read(table, np.int32).view(np.uint64).ravel()
    computed = chosen[addresses[chosen] != 0]
    matrices = layout.gate, layout.up, layout.down
    expert_bytes = sum(matrix.rows * _row_bytes(matrix) for matrix in matrices)
    expert_bytes += biases.cols * ELEMENT_BYTES if biases else 0
    expert_weights = sum(matrix.rows * matrix.cols for matrix in matrices)
    moved = np.unique(computed).size * expert_bytes + _bytes(x, ids, *rest)
    return Work(moved, computed.size * expert_weights)


_SPECIAL: dict[str, Callable[..., Work]] = {
    "embed": _embed,
    "matmul": _matmul,
    "kv_write": _kv_write,
    "index_select": _index_select,
    "attention": _attention,
    "kda_step": _kda_step,
    "moe_block_begin": _experts,
}
