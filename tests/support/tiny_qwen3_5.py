"""Small random checkpoints of Qwen3.5, in the layout of its releases and in that of text alone."""

from tests.support.random_tensors import (
    matrix,
    norm_weight,
    normal,
    prefixed,
)
from tests.support.tiny_models import write_single_file

VOCABULARY, HIDDEN, WIDTH, EXPERTS = 323, 96, 32, 8
KEY_HEADS, LINEAR_DIM, HEAD_DIM = 2, 32, 32
ROPE = {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.25}
ROPE |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": HEAD_DIM,
    "linear_key_head_dim": LINEAR_DIM,
    "linear_value_head_dim": LINEAR_DIM,
    "linear_num_key_heads": KEY_HEADS,
    "linear_num_value_heads": 6,
    "rope_parameters": ROPE,
    "max_position_embeddings": 4096,
    "eos_token_id": 0,
}
MOE = {"num_experts": EXPERTS, "num_experts_per_tok": 3, "moe_intermediate_size": WIDTH}
MOE |= {"shared_expert_intermediate_size": 64}


def write_qwen3_5(folder, *, text_only=False, head=False, **overrides):
    config = TEXT | {"intermediate_size": 128} | overrides
    return _write(folder, "qwen3_5", config, _mlp(128), text_only, head)


def write_qwen3_5_moe(folder, *, text_only=False, head=False, **overrides):
    """A release stacks its experts, and the model of text alone does not."""
    moe = {"gate.weight": matrix(EXPERTS, HIDDEN, gain=2), **prefixed("shared_expert", _mlp(64))}
    moe["shared_expert_gate.weight"] = matrix(1, HIDDEN)
    if text_only:
        for expert in range(EXPERTS):
            moe |= prefixed(f"experts.{expert}", _mlp(WIDTH))
    else:
        moe["experts.gate_up_proj"] = normal(EXPERTS, 2 * WIDTH, HIDDEN, spread=HIDDEN**-0.5)
        moe["experts.down_proj"] = normal(EXPERTS, HIDDEN, WIDTH, spread=WIDTH**-0.5)
    return _write(folder, "qwen3_5_moe", TEXT | MOE | overrides, moe, text_only, head)


def _write(folder, model_type, text, mlp, text_only, head):
    model = {"embed_tokens.weight": normal(VOCABULARY, HIDDEN), "norm.weight": _offset(HIDDEN)}
    norms = {f"{name}_layernorm.weight": _offset(HIDDEN) for name in ("input", "post_attention")}
    for index in range(text["num_hidden_layers"]):
        attention = _full_attention() if index % 4 == 3 else _delta(text["linear_num_value_heads"])
        model |= prefixed(f"layers.{index}", norms | attention | prefixed("mlp", mlp))
    recipes = prefixed("model" if text_only else "model.language_model", model)
    if not text.get("tie_word_embeddings"):
        recipes["lm_head.weight"] = matrix(VOCABULARY, HIDDEN, gain=2)
    if head:
        text = text | {"mtp_num_hidden_layers": 1}
        names = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
        recipes |= {f"mtp.{name}.weight": _offset(HIDDEN) for name in names}
        recipes["mtp.fc.weight"] = matrix(HIDDEN, 2 * HIDDEN)
        recipes |= prefixed("mtp.layers.0", norms | _full_attention() | prefixed("mlp", mlp))
    config = text | {"model_type": f"{model_type}_text"}
    if not text_only:
        config = {"model_type": model_type, "text_config": config}
        recipes["model.visual.pos_embed.weight"] = normal(4, 8)
    return write_single_file(folder, config, recipes)


def _offset(size):
    """A norm's weight, less one."""
    return normal(size, spread=0.2)


def _mlp(width):
    inputs = {f"{part}_proj.weight": matrix(width, HIDDEN) for part in ("gate", "up")}
    return inputs | {"down_proj.weight": matrix(HIDDEN, width)}


def _full_attention():
    recipes = {
        "q_proj.weight": matrix(8 * HEAD_DIM, HIDDEN),
        "o_proj.weight": matrix(HIDDEN, 4 * HEAD_DIM, gain=2),
    }
    recipes |= {f"{part}_proj.weight": matrix(2 * HEAD_DIM, HIDDEN) for part in "kv"}
    recipes |= {f"{part}_norm.weight": _offset(HEAD_DIM) for part in "qk"}
    return prefixed("self_attn", recipes)


def _delta(heads):
    inner, convolved = heads * LINEAR_DIM, (2 * KEY_HEADS + heads) * LINEAR_DIM
    recipes = {
        "in_proj_qkv.weight": matrix(convolved, HIDDEN),
        "in_proj_z.weight": matrix(inner, HIDDEN),
        **{f"in_proj_{part}.weight": matrix(heads, HIDDEN) for part in "ab"},
        "conv1d.weight": normal(convolved, 1, 4, spread=0.5),
        "dt_bias": normal(heads, mean=-2),
        "A_log": normal(heads, spread=0.5, dtype="F32"),
        "norm.weight": norm_weight(LINEAR_DIM),
        "out_proj.weight": matrix(HIDDEN, inner),
    }
    return prefixed("linear_attn", recipes)
