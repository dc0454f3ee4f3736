"""Kimi K3's forward pass over a whole sequence, with no cache and with MLA unabsorbed."""

import functools

import numpy as np

from tests.reference import operations as ops
from tests.reference.formats import decode_mxfp4
from tests.reference.weights import Weights, read_config

LATENT_NORM_EPS = 1e-6  # MLA's two inner norms do not follow rms_norm_eps


def forward(folder, ids):
    """Give "logits", "final_norm" and each layer's "layer.{i}.*" tensors, a row for each id."""
    config, weights = read_config(folder), Weights.read(folder)
    eps = config["rms_norm_eps"]
    results = {}
    blocks, running = [], weights["model.embed_tokens.weight"][list(ids)]

    for i in range(config["num_hidden_layers"]):
        layer = weights.under(f"model.layers.{i}")
        mixed = _mix(layer, "self_attention_res", [*blocks, running], eps)
        if i % config["attn_res_block_size"] == 0:
            blocks.append(running)
            running = np.zeros_like(running)
        nrm_attn = ops.rms_norm(mixed, layer["input_layernorm.weight"], eps)
        attend = _kda if i + 1 in config["linear_attn_config"]["kda_layers"] else _mla
        att = attend(config, layer.under("self_attn"), nrm_attn)
        running = running + att

        mixed = _mix(layer, "mlp_res", [*blocks, running], eps)
        nrm_mlp = ops.rms_norm(mixed, layer["post_attention_layernorm.weight"], eps)
        if i >= config["first_k_dense_replace"] and i % config["moe_layer_freq"] == 0:
            mlp, routing = _moe(config, layer.under("block_sparse_moe"), nrm_mlp)
        else:
            mlp, routing = _mlp(config, layer.under("mlp"), nrm_mlp), {}
        running = running + mlp

        seen = {"nrm_attn": nrm_attn, "att": att, "nrm_mlp": nrm_mlp, "mlp": mlp, "hidden": running}
        results |= {f"layer.{i}.{name}": value for name, value in (seen | routing).items()}

    mixed = _mix(weights, "model.output_attn_res", [*blocks, running], eps)
    final_norm = ops.rms_norm(mixed, weights["model.norm.weight"], eps)
    return results | {"final_norm": final_norm, "logits": weights.project("lm_head", final_norm)}


def _mix(weights, name, vectors, eps):
    norm, projection = weights[f"{name}_norm.weight"], weights[f"{name}_proj.weight"]
    return ops.attn_res_mix(vectors, norm, projection, eps)


def _kda(config, weights, x):
    linear = config["linear_attn_config"]
    heads, dim = linear["num_heads"], linear["head_dim"]
    qkv = np.stack([weights.project(f"{part}_proj", x) for part in "qkv"], axis=1)
    taps = np.stack([weights[f"{part}_conv1d.weight"][:, 0] for part in "qkv"])
    z = weights.project("f_b_proj", weights.project("f_a_proj", x)) + weights["dt_bias"]
    a_log = weights["A_log"][:heads]  # the rest is padding
    alpha = ops.kda_decay(z.reshape(-1, heads, dim), a_log, linear["gate_lower_bound"])
    beta = ops.sigmoid(weights.project("b_proj", x))
    gate = weights.project("g_proj", x)

    step = functools.partial(
        ops.kda_step, taps=taps, norm_weight=weights["o_norm.weight"], eps=config["rms_norm_eps"]
    )
    state, windows = np.zeros((heads, dim, dim)), np.zeros_like(taps)
    output = np.empty_like(gate)
    for t in range(len(x)):
        output[t], state, windows = step(
            state, windows, qkv[t], alpha=alpha[t], beta=beta[t], gate=gate[t]
        )
    return weights.project("o_proj", output)


def _mla(config, weights, x):
    rows, heads = len(x), config["num_attention_heads"]
    q_latent = weights.project("q_a_proj", x)
    q_latent = ops.rms_norm(q_latent, weights["q_a_layernorm.weight"], LATENT_NORM_EPS)
    q = weights.project("q_b_proj", q_latent).reshape(rows, heads, -1)

    compressed = weights.project("kv_a_proj_with_mqa", x)
    latent, shared_key = np.split(compressed, [config["kv_lora_rank"]], axis=-1)
    latent = ops.rms_norm(latent, weights["kv_a_layernorm.weight"], LATENT_NORM_EPS)
    expanded = weights.project("kv_b_proj", latent).reshape(rows, heads, -1)
    own_key, v = np.split(expanded, [config["qk_nope_head_dim"]], axis=-1)
    # The shared part is the config's "rope" part, but it is never rotated.
    k = np.concatenate([own_key, np.repeat(shared_key[:, None], heads, axis=1)], axis=-1)

    output = ops.attention(q, k, v, scale=q.shape[-1] ** -0.5).reshape(rows, -1)
    return weights.project("o_proj", output * ops.sigmoid(weights.project("g_proj", x)))


def _activation(config):
    gate_cap, up_cap = config["activation_situ_beta"], config["activation_situ_linear_beta"]
    return functools.partial(ops.situ_gate, gate_cap=gate_cap, up_cap=up_cap)


def _mlp(config, weights, x):
    matrices = [weights[f"{part}_proj.weight"] for part in ("gate", "up", "down")]
    return ops.glu(x, *matrices, _activation(config))


def _moe(config, weights, x):
    top_k = config["num_experts_per_token"]
    ids, shares = ops.route_sigmoid(
        weights.project("gate", x),
        weights["gate.e_score_correction_bias"],
        top_k,
        renormalize=config["moe_renormalize"] and top_k > 1,
        scale=config["routed_scaling_factor"],
    )
    experts = {expert: _expert(weights.under(f"experts.{expert}")) for expert in np.unique(ids)}
    latent = weights.project("routed_expert_down_proj", x)
    routed = ops.moe_block(latent, ids, shares, experts, _activation(config))
    if config["latent_moe_use_norm"]:
        routed = ops.rms_norm(routed, weights["routed_expert_norm.weight"], config["rms_norm_eps"])
    shared = _mlp(config, weights.under("shared_experts"), x)
    output = weights.project("routed_expert_up_proj", routed) + shared
    return output, {"expert_ids": ids, "expert_weights": shares}


def _expert(weights):
    """Gate, up and down, which the checkpoint numbers 1, 3 and 2."""
    return [
        decode_mxfp4(weights[f"{name}.weight_packed"], weights[f"{name}.weight_scale"])
        for name in ("w1", "w3", "w2")
    ]
