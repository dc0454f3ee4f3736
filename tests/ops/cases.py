"""Random arguments for the larger operations, and one call of every operation."""

from functools import partial

import numpy as np

from colibri_py import ops
from colibri_py.ops import Format
from tests.ops.bounds import normal
from tests.ops.matrices import DISTINCT_FORMATS, random_weights


def kda_arguments(rng, rows, heads, dim):
    inner = heads * dim
    return {
        "state": normal(rng, heads, dim, dim),
        "window": normal(rng, 3, 3 * inner),
        "qkv": normal(rng, rows, 3 * inner),
        "decay_logits": normal(rng, rows, inner),
        "beta_logits": normal(rng, rows, heads),
        "gate_logits": normal(rng, rows, inner),
        "taps": normal(rng, 4, 3 * inner),
        "decay_bias": normal(rng, inner),
        "a_log": normal(rng, heads),
        "norm_weight": normal(rng, dim),
    }


def moe_arguments(rng, format, rows, width=256, hidden=256):
    """x, the ids and weights of three experts for each row, and five experts."""
    shapes = (hidden, width), (hidden, width), (width, hidden)
    experts = {
        id_: ops.Expert(*(random_weights(rng, format, *shape) for shape in shapes))
        for id_ in (0, 1, 7, 300, 895)
    }
    ids = np.stack([rng.permutation(list(experts))[:3] for _ in range(rows)])
    return normal(rng, rows, width) / 8, ids, rng.random(ids.shape, np.float32), experts


def moe_block(*arguments, **options):
    return ops.moe_block_end(ops.moe_block_begin(*arguments, **options))


def _every_operation():
    """Calls that lack only a backend, with odd sizes and enough work to share between threads."""
    rng = np.random.default_rng(1)
    x, y = 4 * normal(rng, 2, 37, 2051)
    q, cache = normal(rng, 9, 6, 56), normal(rng, 2, 400, 56 + 24)
    latents = normal(rng, 1, 400, 56)
    calls = {
        "add": partial(ops.add, x, y),
        "rms_norm": partial(ops.rms_norm, x, y[0]),
        "silu_gate": partial(ops.silu_gate, x, y),
        "sigmoid_gate": partial(ops.sigmoid_gate, x, y),
        "situ_gate": partial(ops.situ_gate, x, y),
        "attn_res_mix": partial(ops.attn_res_mix, normal(rng, 4, 37, 2051), y[0], y[1] / 500),
        "rope": partial(ops.rope, normal(rng, 70, 9, 66), 999_999),
        "gqa-decode": partial(ops.attention, q[:1], cache, 390, scale=0.2),
        "gqa-prefill": partial(ops.attention, q, cache, 380, scale=0.2),
        "mla-decode": partial(ops.attention, q[:1], latents, 390, scale=0.2, latent_dim=40),
        "mla-prefill": partial(ops.attention, q, latents, 380, scale=0.2, latent_dim=40),
        "kda_step": partial(ops.kda_step, **kda_arguments(rng, 7, 5, 72)),
        "route-sigmoid": partial(ops.route, x, 16, bias=y[0] / 100),
        "route-softmax": partial(ops.route, x, 8, scoring="softmax"),
        "moe_block": partial(moe_block, *moe_arguments(rng, Format.MXFP4, 7), situ_caps=(4, 25)),
    }
    for format in DISTINCT_FORMATS:
        weights = random_weights(rng, format, 203, 768)
        for rows in 1, 9:
            calls[f"matmul-{format.name}-{rows}"] = partial(ops.matmul, x[:rows, :768], weights)
    return calls


EVERY_OPERATION = _every_operation()
