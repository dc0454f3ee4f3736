"""The router, and routed experts that may arrive in two lots."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from colibri_py._native import Activation, Buffer, ExpertLayout, Lot, MatrixLayout, Scoring
from colibri_py.errors import InputError
from colibri_py.ops.call import Call, Floats
from colibri_py.ops.guards import as_number, operation
from colibri_py.ops.matrices import Weights, pack
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.checks import check_choice, check_integer
from colibri_py.runtime.graph import SILU, situ
from colibri_py.runtime.moe_block import Experts, MoeBlock, Routing

_SCORINGS = {"sigmoid": Scoring.SIGMOID, "softmax": Scoring.SOFTMAX}
_MOST_EXPERTS = 1 << 20


class Expert(NamedTuple):
    """down(activation(gate x, up x)). All experts of a block have the same shapes and formats."""

    gate: Weights | ArrayLike
    up: Weights | ArrayLike
    down: Weights | ArrayLike


@operation
def route(
    logits: ArrayLike,
    top_k: int,
    *,
    scoring: Literal["sigmoid", "softmax"] = "sigmoid",
    bias: ArrayLike | None = None,
    normalize: bool = True,
    scale: float = 1.0,
    backend: Backend | None = None,
) -> tuple[NDArray[np.int32], Floats]:
    """The ids and weights [rows, top_k] of the best experts for logits [rows, experts], best first.

    "sigmoid" weighs by sigmoid(logit), and "softmax" by a softmax over all logits. `normalize`
    divides the chosen weights by their sum. The bias sways the choice alone; a tie goes to the
    lower id.
    """
    call = Call("route", backend)
    call.require(isinstance(scoring, str), f"scoring as a string, got {type(scoring).__name__}")
    check_choice("scoring", scoring, tuple(_SCORINGS))
    check_integer("top_k", top_k, minimum=1)
    scores = call.tensor("logits", logits, None, None)
    call.require(top_k <= scores.cols, f"a top-k of at most {scores.cols}, got {top_k}")
    offsets = None if bias is None else call.tensor("bias", bias, scores.cols)
    ids, weights, _ = call.g.route(
        scores, top_k, _SCORINGS[scoring], bias=offsets, normalize=normalize, scale=scale
    )
    shape = scores.rows, top_k
    return call.result(ids, *shape, dtype=np.int32), call.result(weights, *shape)


class PendingMoe:
    """What `moe_block_begin` hands to `moe_block_end`."""

    def __init__(
        self, call: Call, x: ArrayLike, ids: ArrayLike, weights: ArrayLike, activation: Activation
    ) -> None:
        self._call = call
        self._x = call.tensor("x", x, None, None)
        ids = call.ids(ids, _MOST_EXPERTS, self._x.rows, None)
        self._routing = Routing(call.upload(ids), call.tensor("weights", weights, *ids.shape))
        self._activation = activation
        self._missing: set[int] = set(ids.ravel().tolist())
        self._table = call.backend.tensor(1, 2 * (max(self._missing) + 1))
        self._buffers: list[Buffer] = []  # the table holds only their addresses
        self._block: MoeBlock | None = None

    def _compute(self, experts: Mapping[int, Expert]) -> None:
        """Start on those of the experts that are routed to and not yet computed."""
        call = self._call
        call.require_own_backend()
        call.require(isinstance(experts, Mapping), "experts as a mapping from id to Expert")
        packed = {id_: pack_expert(experts[id_]) for id_ in self._missing if id_ in experts}
        if not packed:
            return
        layouts = [layout for layout, _ in packed.values()]
        layouts += [self._block.experts.layout] if self._block else []
        call.require(len(set(map(_signature, layouts))) == 1, "experts of one shape and format")
        addresses = np.zeros(self._table.cols // 2, np.uint64)
        for id_, (_, data) in packed.items():
            self._buffers.append(call.backend.buffer(len(data)))
            call.backend.write_bytes(self._buffers[-1], 0, data)
            addresses[id_] = self._buffers[-1].address
        call.backend.write(self._table, addresses)

        if self._block is None:
            listed = Experts(layouts[0], self._table, self._buffers, supply=None)
            block = call.g.moe_block_begin(self._x, self._routing, listed, self._activation)
            self._block = cast(MoeBlock, block)
        else:
            call.g.recording.moe_block_begin(*self._block.arguments(Lot.ONLY))
        call.run()
        self._missing -= packed.keys()

    def _finish(self) -> Floats:
        self._call.require(not self._missing, f"the routed experts {sorted(self._missing)}")
        assert self._block is not None
        out = self._call.g.moe_block_end(self._block)
        return self._call.result(out, out.rows, out.cols)


@operation
def moe_block_begin(
    x: ArrayLike,
    ids: ArrayLike,
    weights: ArrayLike,
    experts: Mapping[int, Expert],
    *,
    situ_caps: tuple[float, float] | None = None,
    backend: Backend | None = None,
) -> PendingMoe:
    """Start on the experts at hand, for x [rows, width] and what `route` gave.

    The activation is SwiGLU, or SiTU-GLU with the given caps on gate and up.
    """
    pending = PendingMoe(Call("moe_block", backend), x, ids, weights, _activation(situ_caps))
    pending._compute(experts)
    return pending


@operation
def moe_block_end(pending: PendingMoe, experts: Mapping[int, Expert] | None = None) -> Floats:
    """Compute the experts that were missing, and return each row's weighted sum.

    The result does not depend on which experts came when.
    """
    if not isinstance(pending, PendingMoe):
        raise InputError("[moe_block] need what moe_block_begin returned")
    pending._compute({} if experts is None else experts)
    return pending._finish()


def _activation(situ_caps: tuple[float, float] | None) -> Activation:
    if situ_caps is None:
        return SILU
    if not isinstance(situ_caps, tuple | list) or len(situ_caps) != 2:
        raise InputError("[moe_block] need situ_caps as two numbers")
    return situ(*(as_number("each of situ_caps", cap) for cap in situ_caps))


def pack_expert(expert: Expert) -> tuple[ExpertLayout, NDArray[np.uint8]]:
    if not isinstance(expert, tuple | list) or len(expert) != len(Expert._fields):
        raise InputError("[moe_block] need each expert as three matrices: gate, up and down")
    layouts: list[MatrixLayout] = []
    data = np.zeros(0, np.uint8)
    for layout, packed in map(pack, expert):
        layouts.append(layout.placed(len(data), len(data) + layout.scales))
        data = np.concatenate([data, packed, np.zeros(-len(packed) % 16, np.uint8)])
    return ExpertLayout(*layouts), data


def _signature(layout: ExpertLayout) -> tuple[object, ...]:
    return tuple((m.format, m.rows, m.cols, m.group) for m in (layout.gate, layout.up, layout.down))
