"""A small random gpt-oss, with its experts in MXFP4 as published, or the same values in BF16."""

import numpy as np

from tests.support.random_tensors import (
    Recipe,
    matrix,
    mxfp4_matrix,
    norm_weight,
    normal,
    prefixed,
)
from tests.support.tiny_models import write_single_file
from tests.text.vocabularies import write_tokenizer_json_files

YARN = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0}
YARN |= {"original_max_position_embeddings": 128, "truncate": False}
CONFIG = {
    "model_type": "gpt_oss",
    "vocab_size": 323,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "sliding_window": 24,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "swiglu_limit": 1.5,
    "rope_theta": 1000.0,
    "rope_scaling": YARN,
    "max_position_embeddings": 4096,
    "eos_token_id": 0,
}
_MARKERS = "start", "end", "message", "channel", "constrain", "return", "call"
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}"
    "<|start|>assistant"
)
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def write_gpt_oss(folder, *, packed=True, zeroed=(), **overrides):
    """Tensors whose names end in one of `zeroed` are all zero."""
    config = CONFIG | overrides
    if packed:
        config["quantization_config"] = {"quant_method": "mxfp4"}
    width, vocabulary = config["hidden_size"], config["vocab_size"]
    recipes = {
        "model.embed_tokens.weight": normal(vocabulary, width),
        "model.norm.weight": norm_weight(width),
    }
    if not config.get("tie_word_embeddings"):
        recipes["lm_head.weight"] = matrix(vocabulary, width, gain=2)
    for index in range(config["num_hidden_layers"]):
        layer = {
            f"{name}_layernorm.weight": norm_weight(width) for name in ("input", "post_attention")
        }
        layer |= prefixed("self_attn", _attention(config))
        layer |= prefixed("mlp", _moe(config, packed, np.random.default_rng(index)))
        recipes |= prefixed(f"model.layers.{index}", layer)
    for name, recipe in recipes.items():
        if name.endswith(zeroed):
            recipes[name] = normal(*recipe.shape, spread=0)
    write_single_file(folder, config, recipes)
    write_tokenizer_json_files(folder, _TEMPLATE, [f"<|{name}|>" for name in _MARKERS])
    return folder


def _attention(config):
    width, heads, dim = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    kv = config["num_key_value_heads"] * dim, width
    shapes = {"q": (heads * dim, width), "k": kv, "v": kv, "o": (width, heads * dim)}
    recipes = {"sinks": normal(heads, mean=2)}
    for role, shape in shapes.items():
        recipes[f"{role}_proj.weight"] = matrix(*shape)
        if config.get("attention_bias", True):
            recipes[f"{role}_proj.bias"] = normal(shape[0], spread=0.3)
    return recipes


def _moe(config, packed, rng):
    count, width = config["num_local_experts"], config["hidden_size"]
    hidden = config["intermediate_size"]
    recipes = {
        "router.weight": matrix(count, width, gain=2),
        "router.bias": normal(count, spread=0.5),
    }
    for role, rows, cols in ("gate_up", 2 * hidden, width), ("down", width, hidden):
        name = f"experts.{role}_proj"
        recipes[f"{name}_bias"] = normal(count, rows, spread=0.3)
        if cols % 32:
            recipes[name] = normal(count, cols, rows, spread=cols**-0.5)
            continue
        codes, scales = (part.draw(rng) for part in mxfp4_matrix(count * rows, cols, 1).values())
        blocks, scales = codes.reshape(count, rows, -1, 16), scales.reshape(count, rows, -1)
        if packed:
            recipes |= {
                f"{name}_blocks": _given("U8", blocks),
                f"{name}_scales": _given("U8", scales),
            }
        else:
            recipes[name] = _given("BF16", _values(blocks, scales).swapaxes(1, 2))
    return recipes


def _values(blocks, scales):
    codes = np.stack([blocks & 15, blocks >> 4], axis=-1).reshape(*scales.shape, 32)
    values = np.concatenate([_MAGNITUDES, -_MAGNITUDES])[codes]
    return np.ldexp(values, scales[..., None].astype(int) - 127).reshape(*scales.shape[:2], -1)


def _given(dtype, values):
    return Recipe(dtype, values.shape, lambda rng: np.ascontiguousarray(values))
