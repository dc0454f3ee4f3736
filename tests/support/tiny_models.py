"""Seeded random checkpoints in the published layouts, small enough to run in milliseconds.

Weights are scaled so that every term of the forward pass moves the logits. Their text is noise.
"""

from tests.support.k3_layout import moe_layers, write_k3_weights
from tests.support.random_tensors import (
    matrix,
    norm_weight,
    normal,
    prefixed,
    write_json,
    write_safetensors,
)
from tests.text.vocabularies import write_tiktoken_files, write_tokenizer_json_files

K3_TOKEN_IDS = {"bos_token_id": 256, "eos_token_id": 258, "pad_token_id": 511}

# Sizes differ from each other where they can, so that a mixed-up pair shows.
K3_SETTINGS = {
    "model_type": "kimi_linear",
    "vocab_size": 512,
    "hidden_size": 96,
    "intermediate_size": 160,
    "max_position_embeddings": 1048576,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-5,
    "attn_res_block_size": 2,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 128,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "num_experts_per_token": 4,
    "num_shared_experts": 2,
    "routed_expert_hidden_size": 64,
    "moe_intermediate_size": 32,
    "latent_moe_use_norm": True,
    "moe_renormalize": True,
    "routed_scaling_factor": 1.0,
    "moe_router_activation_func": "sigmoid",
    "topk_method": "noaux_tc",
    "use_grouped_topk": True,
    "num_expert_group": 1,
    "topk_group": 1,
    "num_nextn_predict_layers": 0,
    "quantization_config": {"format": "mxfp4-pack-quantized", "quant_method": "compressed-tensors"},
    **K3_TOKEN_IDS,
}

GRANITE_CONFIG = {
    "architectures": ["GraniteMoeForCausalLM"],
    "model_type": "granitemoe",
    "vocab_size": 323,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "attention_multiplier": 0.0625,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}


def write_k3(folder, *, layers=5, experts=12, seed=0, scatter_experts=False, **config_overrides):
    """Write a Kimi K3 and return its folder. As in the release, layers 3, 7, ... and the last are
    MLA and layer 0 is dense.

    `experts` is one count, or one for each MoE layer. An override replaces its key in
    `text_config` and, if it is there too, at the top level; `linear_attn_config` is merged.
    """
    counts = [experts] if isinstance(experts, int) else list(experts)
    linear = _linear_attention(layers) | config_overrides.pop("linear_attn_config", {})
    settings = {
        **K3_SETTINGS,
        "num_hidden_layers": layers,
        "num_experts": max(counts),
        "linear_attn_config": linear,
        **config_overrides,
    }
    top = {"architectures": ["KimiK3ForConditionalGeneration"], "model_type": "kimi_k3"}
    top = {key: config_overrides.get(key, value) for key, value in (top | K3_TOKEN_IDS).items()}
    sparse = moe_layers(settings)
    if isinstance(experts, int):
        counts *= len(sparse)

    folder.mkdir(parents=True, exist_ok=True)
    write_tiktoken_files(folder, ordinary_tokens=256)
    write_json(folder / "config.json", {**top, "text_config": settings})
    write_json(folder / "generation_config.json", {"eos_token_id": settings["eos_token_id"]})
    write_k3_weights(
        folder, settings, dict(zip(sparse, counts, strict=True)), seed, scatter_experts
    )
    return folder


def _linear_attention(layers):
    numbers = range(1, layers + 1)  # these lists count from one
    full = [number for number in numbers if number % 4 == 0 or number == layers]
    return {
        "kda_layers": [number for number in numbers if number not in full],
        "full_attn_layers": full,
        "num_heads": 2,
        "head_dim": 32,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
    }


def write_granite(folder, *, seed=0, **config_overrides):
    """Write a Granite MoE, in one file with no index, and return its folder."""
    config = GRANITE_CONFIG | config_overrides
    vocabulary, hidden = config["vocab_size"], config["hidden_size"]
    recipes = {
        "model.embed_tokens.weight": matrix(vocabulary, hidden),
        # Of either sign, or the tied head would predict its own input for ever.
        "model.norm.weight": normal(hidden, spread=12),
    }
    if not config["tie_word_embeddings"]:
        recipes["lm_head.weight"] = matrix(vocabulary, hidden)
    for layer in range(config["num_hidden_layers"]):
        recipes |= prefixed(f"model.layers.{layer}", _granite_layer(config))

    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer_json_files(folder)
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"eos_token_id": config["eos_token_id"]})
    write_safetensors(folder / "model.safetensors", recipes, seed)
    return folder


def _granite_layer(config):
    """The gains make up for the small attention and residual multipliers."""
    hidden, width = config["hidden_size"], config["intermediate_size"]
    kv_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    experts = config["num_local_experts"]
    return {
        "input_layernorm.weight": norm_weight(hidden),
        "post_attention_layernorm.weight": norm_weight(hidden),
        "self_attn.q_proj.weight": matrix(hidden, hidden, gain=2),
        "self_attn.k_proj.weight": matrix(kv_width, hidden, gain=2),
        "self_attn.v_proj.weight": matrix(kv_width, hidden),
        "self_attn.o_proj.weight": matrix(hidden, hidden, gain=4),
        "block_sparse_moe.router.layer.weight": matrix(experts, hidden),
        "block_sparse_moe.input_linear.weight": matrix(experts, 2 * width, hidden),
        "block_sparse_moe.output_linear.weight": matrix(experts, hidden, width, gain=8),
    }


def write_single_file(folder, config, recipes):
    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer_json_files(folder)
    write_json(folder / "config.json", config)
    write_safetensors(folder / "model.safetensors", recipes, seed=0)
    return folder
