"""Operations along the last axis, with any axes before it."""

import numpy as np
from numpy.typing import ArrayLike

from colibri_py._native import Activation
from colibri_py.ops.call import Call, Floats
from colibri_py.ops.guards import operation
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.graph import SIGMOID, SILU, situ


@operation
def add(x: ArrayLike, y: ArrayLike, *, backend: Backend | None = None) -> Floats:
    """x + y, of one shape."""
    call = Call("add", backend)
    x = call.floats("x", x)
    return call.result(call.g.add(call.upload(x), call.tensor("y", y, *x.shape)), *x.shape)


@operation
def rms_norm(
    x: ArrayLike, weight: ArrayLike, eps: float = 1e-5, *, backend: Backend | None = None
) -> Floats:
    """weight * x / sqrt(mean(x^2) + eps), for x [..., width] and weight [width]."""
    call = Call("rms_norm", backend)
    x = call.floats("x", x)
    out = call.g.rms_norm(call.upload(x), call.tensor("weight", weight, x.shape[-1]), eps)
    return call.result(out, *x.shape)


@operation
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike,
    eps: float = 1e-5,
    *,
    backend: Backend | None = None,
) -> Floats:
    """rms_norm(x - mean(x)) + bias."""
    call = Call("layer_norm", backend)
    x = call.floats("x", x)
    scale, offset = (
        call.tensor("weight", weight, x.shape[-1]),
        call.tensor("bias", bias, x.shape[-1]),
    )
    return call.result(call.g.layer_norm(call.upload(x), scale, offset, eps), *x.shape)


@operation
def clamp(x: ArrayLike, limit: float, *, backend: Backend | None = None) -> Floats:
    """x, limited to [-limit, limit]."""
    call = Call("clamp", backend)
    x = call.floats("x", x)
    return call.result(call.g.clamp(call.upload(x), limit), *x.shape)


@operation
def silu_gate(gate: ArrayLike, up: ArrayLike, *, backend: Backend | None = None) -> Floats:
    """silu(gate) * up."""
    return _gate(Call("silu_gate", backend), gate, up, SILU)


@operation
def sigmoid_gate(gate: ArrayLike, up: ArrayLike, *, backend: Backend | None = None) -> Floats:
    """sigmoid(gate) * up."""
    return _gate(Call("sigmoid_gate", backend), gate, up, SIGMOID)


@operation
def situ_gate(
    gate: ArrayLike,
    up: ArrayLike,
    gate_cap: float = 4.0,
    up_cap: float = 25.0,
    *,
    backend: Backend | None = None,
) -> Floats:
    """gate_cap * tanh(gate / gate_cap) * sigmoid(gate) * up_cap * tanh(up / up_cap)."""
    return _gate(Call("situ_gate", backend), gate, up, situ(gate_cap, up_cap))


def _gate(call: Call, gate: ArrayLike, up: ArrayLike, activation: Activation) -> Floats:
    gate = call.floats("gate", gate)
    out = call.g.gate(call.upload(gate), call.tensor("up", up, *gate.shape), activation)
    return call.result(out, *gate.shape)


@operation
def attn_res_mix(
    vectors: ArrayLike,
    norm_weight: ArrayLike,
    projection: ArrayLike,
    eps: float = 1e-5,
    *,
    backend: Backend | None = None,
) -> Floats:
    """Blend vectors [count, rows, width] by the softmax of projection . rms_norm(vector)."""
    call = Call("attn_res_mix", backend)
    vectors = call.floats("vectors", vectors, None, None, None)
    count, rows, width = vectors.shape
    scorer = call.floats("norm_weight", norm_weight, width) * call.floats(
        "projection", projection, width
    )
    if count == 1:
        return np.array(vectors[0])
    blocks = call.upload(vectors[:-1].swapaxes(0, 1), rows)
    out = call.g.attn_res_mix(blocks, call.upload(vectors[-1]), call.upload(scorer), eps)
    return call.result(out, rows, width)
