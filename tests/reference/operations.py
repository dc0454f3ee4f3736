"""One function for each operation of the engine. State is passed in, and returned anew."""

import numpy as np


def _float64(*arrays):
    return [np.asarray(array, np.float64) for array in arrays]


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -np.asarray(x, np.float64)))  # cannot overflow


def silu(x):
    return x * sigmoid(x)


def softmax(x, axis=-1):
    x = np.asarray(x, np.float64)
    powers = np.exp(x - x.max(axis=axis, keepdims=True))
    return powers / powers.sum(axis=axis, keepdims=True)


def rms_norm(x, weight, eps):
    x, weight = _float64(x, weight)
    return weight * x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)


def silu_gate(gate, up):
    return silu(gate) * up


def situ_gate(gate, up, gate_cap, up_cap):
    """SiLU gating with both factors softly capped. The sigmoid sees the uncapped gate."""
    gate, up = _float64(gate, up)
    return gate_cap * np.tanh(gate / gate_cap) * sigmoid(gate) * up_cap * np.tanh(up / up_cap)


def rope_halves(x, positions, theta):
    """Rotate x [rows, heads, dim], pairing element j with j + dim / 2."""
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate(_turn_pairs(first, second, positions, theta), axis=-1)


def rope_neighbours(x, positions, theta):
    """Rotate x [rows, heads, dim], pairing element 2j with 2j + 1. Both stay in their places."""
    turned = _turn_pairs(x[..., 0::2], x[..., 1::2], positions, theta)
    return np.stack(turned, axis=-1).reshape(x.shape)


def _turn_pairs(first, second, positions, theta):
    pairs = first.shape[-1]
    frequencies = float(theta) ** (-np.arange(pairs) / pairs)
    angles = np.outer(positions, frequencies)[:, None, :]
    cos, sin = np.cos(angles), np.sin(angles)
    return first * cos - second * sin, first * sin + second * cos


def attn_res_mix(vectors, norm_weight, projection, eps):
    """Blend vectors [count, rows, dim]: the finished blocks' sums and the running one."""
    vectors = np.asarray(vectors, np.float64)
    scores = rms_norm(vectors, norm_weight, eps) @ np.ravel(projection)
    return np.sum(softmax(scores, axis=0)[..., None] * vectors, axis=0)


def kda_conv_silu(x, window, taps):
    """One token x [channels]; window and taps are [channels, K], oldest first.

    Returns the output and the new window, which ends with the raw x.
    """
    x, window, taps = _float64(x, window, taps)
    window = np.column_stack([window[:, 1:], x])
    return silu(np.sum(taps * window, axis=1)), window


def kda_l2_norm(q, k):
    """Give each head of q and k [..., dim] unit length, and scale q by 1 / sqrt(dim)."""
    q, k = (x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + 1e-6) for x in _float64(q, k))
    return q / np.sqrt(q.shape[-1]), k


def kda_decay(z, a_log, lower_bound):
    """Each key channel's decay, from z [..., heads, dim] (bias included) and a_log [heads]."""
    z, a_log = _float64(z, a_log)
    return np.exp(lower_bound * sigmoid(np.exp(a_log)[:, None] * z))


def kda_state(state, q, k, v, alpha, beta):
    """The delta rule on state [head, key, value] for one token; beta is [heads], the rest
    [heads, dim]. Returns the output [heads, dim] and the new state.
    """
    state, q, k, v, alpha, beta = _float64(state, q, k, v, alpha, beta)
    state = alpha[:, :, None] * state
    correction = beta[:, None] * (v - np.einsum("hk,hkv->hv", k, state))
    state = state + k[:, :, None] * correction[:, None, :]
    return np.einsum("hk,hkv->hv", q, state), state


def kda_step(state, windows, qkv, *, taps, alpha, beta, gate, norm_weight, eps):
    """One token of KDA, from the projections to the input of the output matrix.

    qkv is [3, width], windows and taps [3, width, K], and gate [width] before its sigmoid;
    state, alpha and beta are as for `kda_state`. Returns the output [width], state and windows.
    """
    convolved = [kda_conv_silu(*stream) for stream in zip(qkv, windows, taps, strict=True)]
    q, k, v = (output.reshape(len(state), -1) for output, _ in convolved)
    output, state = kda_state(state, *kda_l2_norm(q, k), v, alpha, beta)
    output = rms_norm(output, norm_weight, eps).ravel() * sigmoid(gate)
    return output, state, np.stack([window for _, window in convolved])


def attention(q, k, v, scale):
    """Causal attention of q [rows, heads, dim] over k and v [positions, kv_heads, dim].

    The rows are the last positions. Consecutive query heads share a key and value head.
    """
    q, k, v = _float64(q, k, v)
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = scale * np.einsum("thd,shd->hts", q, k)
    visible = np.tri(len(q), len(k), len(k) - len(q), dtype=bool)
    return np.einsum("hts,shd->thd", softmax(np.where(visible, scores, -np.inf)), v)


def route_sigmoid(logits, bias, top_k, renormalize=True, scale=1.0):
    """Ids and weights [rows, top_k], by ascending id. The bias chooses but does not weigh."""
    scores = sigmoid(logits)
    ids = _largest(scores + bias, top_k)
    weights = np.take_along_axis(scores, ids, axis=-1)
    if renormalize:
        weights = weights / (weights.sum(axis=-1, keepdims=True) + 1e-20)
    return ids, scale * weights


def route_softmax(logits, top_k):
    """Ids and weights [rows, top_k], by ascending id: a softmax over the largest logits alone."""
    ids = _largest(logits, top_k)
    return ids, softmax(np.take_along_axis(logits, ids, axis=-1))


def _largest(scores, count):
    """The lowest index wins a tie."""
    return np.sort(np.argsort(-scores, axis=-1, kind="stable")[..., :count], axis=-1)


def glu(x, gate, up, down, activation):
    x = np.asarray(x, np.float64)
    return activation(x @ gate.T, x @ up.T) @ down.T


def moe_block(x, ids, weights, experts, activation):
    """Each row's weighted sum of its experts. `experts[id]` is (gate, up, down), and
    `activation` takes the outputs of the first two.
    """
    total = np.zeros(x.shape)
    for expert in np.unique(ids).tolist():
        rows, slots = np.nonzero(ids == expert)
        outputs = glu(x[rows], *experts[expert], activation)
        np.add.at(total, rows, weights[rows, slots, None] * outputs)
    return total
