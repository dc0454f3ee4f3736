"""Kimi Delta Attention and its stages. Rows are consecutive tokens; one row is a decode step."""

import numpy as np
from numpy.typing import ArrayLike

from colibri_py.ops.call import Call, Floats
from colibri_py.ops.guards import operation
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.flat import flat_slot


@operation
def kda_conv_silu(
    x: ArrayLike, window: ArrayLike, taps: ArrayLike, *, backend: Backend | None = None
) -> tuple[Floats, Floats]:
    """Convolve each channel of x [rows, channels] over time, then apply SiLU.

    `taps` is [width, channels], its last row meeting the current token. `window` is
    [width - 1, channels]: the earlier inputs, oldest first. Returns the output and the new window.
    """
    call = Call("kda_conv_silu", backend)
    inputs = call.tensor("x", x, None, None)
    filters = call.tensor("taps", taps, None, inputs.cols)
    history = call.tensor("window", window, filters.rows - 1, inputs.cols)
    out = call.g.like(inputs)
    call.g.recording.kda_conv_silu(inputs, filters, history, out)
    return call.result(out, out.rows, out.cols), call.result(history, history.rows, history.cols)


@operation
def kda_l2_norm(
    q: ArrayLike, k: ArrayLike, *, backend: Backend | None = None
) -> tuple[Floats, Floats]:
    """Give each head of q and k [..., dim] unit length, and divide q by sqrt(dim)."""
    call = Call("kda_l2_norm", backend)
    q = call.floats("q", q)
    queries, keys = call.upload(q), call.tensor("k", k, *q.shape)
    factor = np.reciprocal(np.sqrt(np.float32(queries.cols)))  # rounded as in the fused step
    call.g.recording.kda_l2_norm(queries, float(factor), queries)
    call.g.recording.kda_l2_norm(keys, 1.0, keys)
    return call.result(queries, *q.shape), call.result(keys, *q.shape)


@operation
def kda_state(
    state: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    decay: ArrayLike,
    beta: ArrayLike,
    *,
    backend: Backend | None = None,
) -> tuple[Floats, Floats]:
    """The delta rule on state [heads, dim keys, dim values].

    q, k, v and decay are [rows, heads, dim], and beta is [rows, heads]. Returns the output, shaped
    as q, and the new state.
    """
    call = Call("kda_state", backend)
    rows, heads, dim = shape = call.floats("q", q, None, None, None).shape
    queries, keys, values, decays = (
        call.upload(call.floats(name, array, *shape), rows)
        for name, array in {"q": q, "k": k, "v": v, "decay": decay}.items()
    )
    strengths = call.tensor("beta", beta, rows, heads)
    matrices = call.tensor("state", state, heads, dim, dim)
    out = call.g.like(queries)
    call.g.recording.kda_state(queries, keys, values, decays, strengths, matrices, out)
    return call.result(out, *shape), call.result(matrices, heads, dim, dim)


@operation
def kda_step(
    state: ArrayLike,
    window: ArrayLike,
    qkv: ArrayLike,
    *,
    decay_logits: ArrayLike,
    beta_logits: ArrayLike,
    gate_logits: ArrayLike,
    taps: ArrayLike,
    decay_bias: ArrayLike,
    a_log: ArrayLike,
    norm_weight: ArrayLike,
    lower_bound: float = -5.0,
    eps: float = 1e-5,
    backend: Backend | None = None,
) -> tuple[Floats, Floats, Floats]:
    """The three stages fused, with the decay before them and the gated norm after them.

    With inner = heads * dim: qkv is [rows, 3 * inner]; decay_logits and gate_logits [rows, inner];
    beta_logits [rows, heads]; decay_bias [inner]; a_log [heads]; norm_weight [dim]. The rest are as
    for the stages. A `lower_bound` of -inf gives the decay exp(-exp(a_log) * softplus(logit)).
    Returns the output [rows, inner], the new state and the new window.
    """
    call = Call("kda_step", backend)
    heads, dim, _ = call.floats("state", state, None, None, None).shape
    inner = heads * dim
    inputs = call.tensor("qkv", qkv, None, 3 * inner)
    filters = call.tensor("taps", taps, None, 3 * inner)
    window = call.floats("window", window, filters.rows - 1, 3 * inner)
    state = call.floats("state", state, heads, dim, dim)
    slot = call.upload(np.concatenate([state, window], axis=None))
    matrices, history = slot.split(state.size, window.size)
    out = call.g.empty(inputs.rows, inner)
    slots, (window_offset, state_offset) = flat_slot(call.backend, history, matrices)
    call.g.recording.kda_step(
        inputs,
        call.tensor("decay_logits", decay_logits, inputs.rows, inner),
        call.tensor("beta_logits", beta_logits, inputs.rows, heads),
        call.tensor("gate_logits", gate_logits, inputs.rows, inner),
        filters,
        call.tensor("decay_bias", decay_bias, inner),
        call.tensor("a_log", a_log, heads),
        call.tensor("norm_weight", norm_weight, dim),
        lower_bound,
        eps,
        False,
        False,
        slots,
        window_offset,
        state_offset,
        True,
        out,
    )
    return (
        call.result(out, out.rows, inner),
        call.result(matrices, heads, dim, dim),
        call.result(history, *window.shape),
    )
