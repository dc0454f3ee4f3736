"""Small random checkpoints of Gemma 4, in the layout of its releases and in that of text alone."""

from tests.support.random_tensors import (
    matrix,
    norm_weight,
    normal,
    prefixed,
    write_json,
    write_safetensors,
)
from tests.text.gemma import write_sentencepiece_files

SLIDING, FULL = "sliding_attention", "full_attention"
ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 100.0},
    FULL: {"rope_type": "proportional", "rope_theta": 1000.0, "partial_rotary_factor": 0.25},
}
TEXT = {
    "model_type": "gemma4_text",
    "vocab_size": 375,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL, SLIDING, FULL],
    "sliding_window": 20,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_global_key_value_heads": 1,
    "global_head_dim": 64,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
    "rope_parameters": ROPE,
    "max_position_embeddings": 4096,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 8.0,
}


def write_gemma4(folder, *, text_only=False, tensors=None, **overrides):
    """`tensors` replaces each recipe whose name ends in one of its keys."""
    text = {key: value for key, value in (TEXT | overrides).items() if value is not None}
    width, layers = text["hidden_size"], text["num_hidden_layers"]
    table = matrix(text["vocab_size"], width, gain=2)
    model = {"embed_tokens.weight": table, "norm.weight": norm_weight(width)}
    for index in range(layers):
        model |= prefixed(f"layers.{index}", _layer(text, index))
    recipes = prefixed("model" if text_only else "model.language_model", model)
    if not text.get("tie_word_embeddings", True):
        recipes["lm_head.weight"] = table
    for ending, recipe in (tensors or {}).items():
        recipes |= {name: recipe for name in recipes if name.endswith(ending)}
    config = text
    if not text_only:
        config = {"model_type": "gemma4", "text_config": text}
        recipes["model.vision_tower.patch_embedder.input_proj.weight"] = normal(4, 8)
        recipes["model.embed_vision.embedding_projection.weight"] = normal(width, 4)
    folder.mkdir(parents=True, exist_ok=True)
    write_sentencepiece_files(folder)
    write_json(folder / "config.json", config)
    write_safetensors(folder / "model.safetensors", recipes, seed=0)
    return folder


def _layer(text, index):
    width, hidden = text["hidden_size"], text["intermediate_size"]
    norms = ["input_layernorm", "post_attention_layernorm"]
    norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    recipes = prefixed("self_attn", _attention(text, index))
    recipes |= {f"mlp.{part}_proj.weight": matrix(hidden, width) for part in ("gate", "up")}
    recipes["mlp.down_proj.weight"] = matrix(width, hidden)
    recipes["layer_scalar"] = normal(1, mean=0.6, spread=0.1)
    if text["enable_moe_block"]:
        count, hidden = text["num_experts"], text["moe_intermediate_size"]
        norms += ["pre_feedforward_layernorm_2"]
        norms += ["post_feedforward_layernorm_1", "post_feedforward_layernorm_2"]
        recipes |= {
            "router.proj.weight": normal(count, width, spread=2),
            "router.scale": norm_weight(width),
            "router.per_expert_scale": norm_weight(count),
            "experts.gate_up_proj": matrix(count, 2 * hidden, width),
            "experts.down_proj": matrix(count, width, hidden),
        }
    return recipes | {f"{name}.weight": norm_weight(width) for name in norms}


def _attention(text, index):
    width, heads = text["hidden_size"], text["num_attention_heads"]
    kinds = text.get("layer_types", [*[SLIDING] * 5, FULL])
    is_full = kinds[index % len(kinds)] == FULL or index == text["num_hidden_layers"] - 1
    key_is_value = is_full and text["attention_k_eq_v"]
    if "per_layer_config" in text:
        own = text | {int(key): own for key, own in text["per_layer_config"].items()}.get(index, {})
        dim, kv_heads = own["head_dim"], own["num_key_value_heads"]
    else:
        dim = text["global_head_dim" if is_full else "head_dim"]
        kv_heads = text["num_global_key_value_heads" if key_is_value else "num_key_value_heads"]
    shapes = {"q": (heads * dim, width), "o": (width, heads * dim)}
    shapes |= dict.fromkeys("k" if key_is_value else "kv", (kv_heads * dim, width))
    recipes = {f"{part}_proj.weight": matrix(*shape) for part, shape in shapes.items()}
    if text.get("attention_bias"):
        recipes |= {f"{p}_proj.bias": normal(rows, spread=0.3) for p, (rows, _) in shapes.items()}
    # Nothing else scales the scores, so a key's weights are small.
    small = normal(dim, mean=1.5 * dim**-0.5, spread=0.3 * dim**-0.5)
    return recipes | {"q_norm.weight": norm_weight(dim), "k_norm.weight": small}
