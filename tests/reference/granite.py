"""Granite MoE's forward pass over a whole sequence, with no cache."""

import numpy as np

from tests.reference import operations as ops
from tests.reference.weights import Weights, read_config


def forward(folder, ids):
    """Give "logits", "final_norm" and each layer's "layer.{i}.*" tensors, a row for each id.

    "att" and "mlp" are taken before the residual multiplier.
    """
    config, weights = read_config(folder), Weights.read(folder)
    eps, residual = config["rms_norm_eps"], config["residual_multiplier"]
    results = {}
    hidden = weights["model.embed_tokens.weight"][list(ids)] * config["embedding_multiplier"]

    for i in range(config["num_hidden_layers"]):
        layer = weights.under(f"model.layers.{i}")
        nrm_attn = ops.rms_norm(hidden, layer["input_layernorm.weight"], eps)
        att = _attention(config, layer.under("self_attn"), nrm_attn)
        hidden = hidden + residual * att
        nrm_mlp = ops.rms_norm(hidden, layer["post_attention_layernorm.weight"], eps)
        mlp, routing = _moe(config, layer.under("block_sparse_moe"), nrm_mlp)
        hidden = hidden + residual * mlp

        seen = {"nrm_attn": nrm_attn, "att": att, "nrm_mlp": nrm_mlp, "mlp": mlp, "hidden": hidden}
        results |= {f"layer.{i}.{name}": value for name, value in (seen | routing).items()}

    final_norm = ops.rms_norm(hidden, weights["model.norm.weight"], eps)
    head = "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head"
    logits = weights.project(head, final_norm) / config["logits_scaling"]
    return results | {"final_norm": final_norm, "logits": logits}


def _attention(config, weights, x):
    rows, head_dim = len(x), config["hidden_size"] // config["num_attention_heads"]
    q, k, v = (weights.project(f"{part}_proj", x).reshape(rows, -1, head_dim) for part in "qkv")
    q, k = (ops.rope_halves(part, np.arange(rows), config["rope_theta"]) for part in (q, k))
    output = ops.attention(q, k, v, config["attention_multiplier"])
    return weights.project("o_proj", output.reshape(rows, -1))


def _moe(config, weights, x):
    logits = weights.project("router.layer", x)
    ids, shares = ops.route_softmax(logits, config["num_experts_per_tok"])
    gates, ups = np.split(weights["input_linear.weight"], 2, axis=1)
    experts = list(zip(gates, ups, weights["output_linear.weight"], strict=True))
    output = ops.moe_block(x, ids, shares, experts, ops.silu_gate)
    return output, {"expert_ids": ids, "expert_weights": shares}
