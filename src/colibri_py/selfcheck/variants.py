"""The forms of operations that only some families use, and that `ops` does not offer."""

from collections.abc import Sequence

from colibri_py._native import Activation, Scoring
from colibri_py.ops.call import Call, Floats
from colibri_py.runtime.backend import Backend


def add_bias(x: Floats, bias: Floats, *, backend: Backend) -> tuple[Floats, Floats]:
    """Alone, and before a norm, which a GPU joins it with."""
    call = Call("add", backend)
    rows, row = call.upload(x), call.upload(bias)
    alone, added = call.g.add(rows, row), call.g.add(rows, row)
    normed = call.g.rms_norm(added, row, 1e-5)
    return call.result(alone, *x.shape), call.result(normed, *x.shape)


def soft_clamp(x: Floats, limit: float, *, backend: Backend) -> Floats:
    call = Call("clamp", backend)
    return call.result(call.g.clamp(call.upload(x), limit, soft=True), *x.shape)


def gate(gates: Floats, ups: Floats, activation: Activation, *, backend: Backend) -> Floats:
    call = Call("gate", backend)
    return call.result(call.g.gate(call.upload(gates), call.upload(ups), activation), *ups.shape)


def route_with_shared(
    logits: Floats, top_k: int, shared: int, scales: Floats, *, backend: Backend
) -> Sequence[Floats]:
    """The weights of the chosen experts, and of the shared ones."""
    call = Call("route", backend)
    _, *weights = call.g.route(
        call.upload(logits),
        top_k,
        Scoring.SIGMOID,
        scale=2.0,
        expert_scales=call.upload(scales),
        shared=shared,
    )
    return tuple(call.result(each, each.rows, each.cols) for each in weights if each)
