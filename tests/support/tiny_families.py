"""A small random checkpoint of every family, in its published layout."""

import json

from tests.support.random_tensors import (
    matrix,
    norm_weight,
    normal,
    prefixed,
    write_json,
    write_safetensors,
)
from tests.support.tiny_gemma4 import write_gemma4
from tests.support.tiny_gpt_oss import write_gpt_oss
from tests.support.tiny_inkling import write_inkling
from tests.support.tiny_models import K3_SETTINGS, write_granite, write_k3, write_single_file
from tests.support.tiny_qwen3_5 import write_qwen3_5, write_qwen3_5_moe

VOCABULARY, HIDDEN, EXPERT_WIDTH, EXPERTS = 323, 96, 32, 8
INDEX_TOP_K = 12

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 4,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
LATENT_ATTENTION = {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
GLM = {
    **COMMON,
    **LATENT_ATTENTION,
    "model_type": "glm_moe_dsa",
    "q_lora_rank": 32,
    "intermediate_size": 128,
    "moe_intermediate_size": EXPERT_WIDTH,
    "first_k_dense_replace": 1,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "rope_parameters": {"rope_theta": 1000.0, "rope_type": "default"},
    "index_n_heads": 20,
    "index_head_dim": 32,
    "index_topk": INDEX_TOP_K,
    "indexer_types": ["full", "shared", "full", "shared"],
}
OLMOE = {
    **COMMON,
    "model_type": "olmoe",
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "intermediate_size": EXPERT_WIDTH,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 3,
    "norm_topk_prob": False,
    "clip_qkv": 1.5,
    "rope_theta": 1000.0,
}
KIMI_LINEAR = {
    **COMMON,
    **LATENT_ATTENTION,
    "model_type": "kimi_linear",
    "q_lora_rank": None,
    "mla_use_nope": True,
    "intermediate_size": 128,
    "moe_intermediate_size": EXPERT_WIDTH,
    "first_k_dense_replace": 1,
    "num_experts": EXPERTS,
    "num_shared_experts": 1,
    "num_experts_per_token": 3,
    "moe_renormalize": True,
    "routed_scaling_factor": 2.446,
    "linear_attn_config": {
        "kda_layers": [1, 2, 4],
        "full_attn_layers": [3],
        "num_heads": 2,
        "head_dim": 32,
        "short_conv_kernel_size": 4,
    },
}


def write_glm(folder, *, indexer=True, head=False, **overrides):
    config = GLM | ({"num_nextn_predict_layers": 1} if head else {}) | overrides

    def layer(index):
        attention = _latent_attention(config)
        if indexer and GLM["indexer_types"][index] == "full":
            attention |= prefixed("indexer", _indexer(20, 32, HIDDEN, config["q_lora_rank"]))
        mlp = _sigmoid_moe() if index else _mlp(config["intermediate_size"])
        return prefixed("self_attn", attention) | prefixed("mlp", mlp)

    norms = "input_layernorm", "post_attention_layernorm", "enorm", "hnorm", "shared_head.norm"
    own = {f"{name}.weight": norm_weight(HIDDEN) for name in norms}
    own |= {"eh_proj.weight": matrix(HIDDEN, 2 * HIDDEN)} | layer(2)
    more = prefixed(f"model.layers.{config['num_hidden_layers']}", own) if head else {}
    return _write_decoder(folder, config, layer, more)


def write_olmoe(folder, **overrides):
    attention = {f"{part}_proj.weight": matrix(HIDDEN, HIDDEN) for part in "qkvo"}
    attention |= {f"{part}_norm.weight": norm_weight(HIDDEN) for part in "qk"}
    moe = {"gate.weight": matrix(EXPERTS, HIDDEN, gain=2), **_experts()}
    layer = prefixed("self_attn", attention) | prefixed("mlp", moe)
    return _write_decoder(folder, OLMOE | overrides, lambda _: layer)


def _write_gqa(folder, config, mlp, *, head_norms=False):
    """Its heads are not the hidden size over their number, and two share each key."""
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    attention = {"q_proj.weight": matrix(64, HIDDEN), "o_proj.weight": matrix(HIDDEN, 64)}
    attention |= {f"{part}_proj.weight": matrix(32, HIDDEN) for part in "kv"}
    if config.get("attention_bias"):
        sizes = {"q": 64, "k": 32, "v": 32, "o": HIDDEN}
        attention |= {f"{part}_proj.bias": normal(n, spread=0.3) for part, n in sizes.items()}
    if head_norms:
        attention |= {f"{part}_norm.weight": norm_weight(16) for part in "qk"}
    config = COMMON | heads | {"intermediate_size": 128, "max_position_embeddings": 4096} | config
    return _write_decoder(
        folder, config, lambda i: prefixed("self_attn", attention) | prefixed("mlp", mlp(i))
    )


def write_llama(folder, **overrides):
    scaling = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = {"model_type": "llama", "rope_theta": 1000.0, "rope_scaling": scaling}
    return _write_gqa(folder, config | overrides, lambda _: _mlp(128))


def write_dense_granite(folder, **overrides):
    factors = {"embedding": 3.0, "attention": 0.4, "residual": 0.6}
    config = {f"{name}_multiplier": factor for name, factor in factors.items()}
    config |= {"model_type": "granite", "logits_scaling": 2.0}
    return _write_gqa(folder, config | overrides, lambda _: _mlp(128))


def write_qwen3(folder, **overrides):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    config = {"model_type": "qwen3", "rope_scaling": scaling}
    return _write_gqa(folder, config | overrides, lambda _: _mlp(128), head_norms=True)


def write_qwen3_moe(folder, **overrides):
    config = {"model_type": "qwen3_moe", "num_experts": EXPERTS, "num_experts_per_tok": 3}
    config |= {
        "moe_intermediate_size": EXPERT_WIDTH,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    }
    moe = {"gate.weight": matrix(EXPERTS, HIDDEN, gain=2), **_experts()}
    return _write_gqa(
        folder, config | overrides, lambda i: _mlp(128) if i == 1 else moe, head_norms=True
    )


def write_kimi_linear(folder, **overrides):
    def layer(index):
        is_kda = index + 1 in KIMI_LINEAR["linear_attn_config"]["kda_layers"]
        recipes = prefixed("self_attn", _kda() if is_kda else _latent_attention(KIMI_LINEAR))
        if index == 0:
            return recipes | prefixed("mlp", _mlp(KIMI_LINEAR["intermediate_size"]))
        return recipes | prefixed("block_sparse_moe", _sigmoid_moe(("w1", "w3", "w2")))

    return _write_decoder(folder, KIMI_LINEAR | overrides, layer)


def write_k31(folder, *, indexer=True):
    """A Kimi K3 with one more shard, which holds the indexers of its two MLA layers."""
    dsa = {"dsa_layers": [4, 5], "index_num_heads": 12, "index_head_dim": 32}
    write_k3(folder, dsa_config=dsa | {"index_topk": INDEX_TOP_K})
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"model_type": "kimi_k31"})
    if not indexer:
        return folder
    tensors = _indexer(12, 32, K3_SETTINGS["hidden_size"], K3_SETTINGS["q_lora_rank"])
    recipes = {}
    for index in 3, 4:
        recipes |= prefixed(f"language_model.model.layers.{index}.self_attn.indexer", tensors)
    write_safetensors(folder / "indexers.safetensors", recipes, seed=0)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    index["weight_map"] |= dict.fromkeys(recipes, "indexers.safetensors")
    write_json(folder / "model.safetensors.index.json", index)
    return folder


# One of each kind of state and of streaming, for the tests that are slow.
WRITERS = {
    "glm_moe_dsa": write_glm,
    "granitemoe": write_granite,
    "inkling_mm_model": write_inkling,
    "kimi_k3": write_k3,
    "kimi_k31": write_k31,
    "kimi_linear": write_kimi_linear,
    "llama": write_llama,
    "olmoe": write_olmoe,
}
# Reuse sees only a family's state: these hold K3's or Granite's.
STATE_KINDS = [name for name in WRITERS if name not in ("kimi_linear", "llama", "olmoe")]
ALL_WRITERS = WRITERS | {
    "gemma4": write_gemma4,
    "gpt_oss": write_gpt_oss,
    "granite": write_dense_granite,
    "qwen3": write_qwen3,
    "qwen3_5": write_qwen3_5,
    "qwen3_5_moe": write_qwen3_5_moe,
    "qwen3_moe": write_qwen3_moe,
}


def _write_decoder(folder, config, layer, more=None):
    recipes = {
        **(more or {}),
        "model.embed_tokens.weight": normal(VOCABULARY, HIDDEN),
        "model.norm.weight": norm_weight(HIDDEN),
        "lm_head.weight": matrix(VOCABULARY, HIDDEN, gain=2),
    }
    norms = {
        f"{name}_layernorm.weight": norm_weight(HIDDEN) for name in ("input", "post_attention")
    }
    for index in range(config["num_hidden_layers"]):
        recipes |= prefixed(f"model.layers.{index}", norms | layer(index))
    return write_single_file(folder, config, recipes)


def _latent_attention(config):
    heads, rank, q_rank = (
        config["num_attention_heads"],
        config["kv_lora_rank"],
        config["q_lora_rank"],
    )
    own, shared, value = (config[f"{key}_head_dim"] for key in ("qk_nope", "qk_rope", "v"))
    query = {"q_proj.weight": matrix(heads * (own + shared), HIDDEN, gain=1.5)}
    if q_rank:
        query = {
            "q_a_proj.weight": matrix(q_rank, HIDDEN),
            "q_a_layernorm.weight": norm_weight(q_rank),
            "q_b_proj.weight": matrix(heads * (own + shared), q_rank, gain=1.5),
        }
    return query | {
        "kv_a_proj_with_mqa.weight": matrix(rank + shared, HIDDEN),
        "kv_a_layernorm.weight": norm_weight(rank),
        "kv_b_proj.weight": matrix(heads * (own + value), rank),
        "o_proj.weight": matrix(HIDDEN, heads * value, gain=1.5),
    }


def _indexer(heads, dim, hidden, q_rank):
    return {
        "wq_b.weight": matrix(heads * dim, q_rank),
        "wk.weight": matrix(dim, hidden),
        "weights_proj.weight": matrix(heads, hidden),
        "k_norm.weight": norm_weight(dim),
        "k_norm.bias": normal(dim, spread=0.3),
    }


def _kda():
    heads, dim = (KIMI_LINEAR["linear_attn_config"][key] for key in ("num_heads", "head_dim"))
    inner = heads * dim
    return {
        **{f"{part}_proj.weight": matrix(inner, HIDDEN) for part in "qkv"},
        **{f"{part}_conv1d.weight": normal(inner, 1, 4, spread=0.5) for part in "qkv"},
        **{f"{part}_a_proj.weight": matrix(dim, HIDDEN) for part in "fg"},
        **{f"{part}_b_proj.weight": matrix(inner, dim) for part in "fg"},
        "b_proj.weight": matrix(heads, HIDDEN),
        "A_log": normal(1, 1, heads, 1, spread=0.5, dtype="F32"),
        "dt_bias": normal(inner, mean=-2, spread=1.5, dtype="F32"),
        "o_norm.weight": norm_weight(dim),
        "o_proj.weight": matrix(HIDDEN, inner),
    }


def _mlp(width, names=("gate_proj", "up_proj", "down_proj")):
    shapes = (width, HIDDEN), (width, HIDDEN), (HIDDEN, width)
    return {f"{name}.weight": matrix(*shape) for name, shape in zip(names, shapes, strict=True)}


def _experts(*names):
    recipes = {}
    for expert in range(EXPERTS):
        recipes |= prefixed(f"experts.{expert}", _mlp(EXPERT_WIDTH, *names))
    return recipes


def _sigmoid_moe(*names):
    return {
        "gate.weight": matrix(EXPERTS, HIDDEN),
        "gate.e_score_correction_bias": normal(EXPERTS, spread=1 / EXPERTS, dtype="F32"),
        **prefixed("shared_experts", _mlp(EXPERT_WIDTH)),
        **_experts(*names),
    }
