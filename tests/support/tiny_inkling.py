"""A small random checkpoint of Inkling, in the layout of its release."""

import tokenizers

from colibri_py.text.syntaxes.inkling.tokens import NEEDED
from tests.support.random_tensors import matrix, norm_weight, normal, prefixed
from tests.support.tiny_models import write_single_file

TEXT = {
    "max_position_embeddings": 4096,
    "vocab_size": 352,
    "unpadded_vocab_size": 323,
    "hidden_size": 96,
    "num_hidden_layers": 4,
    "logits_mup_width_multiplier": 3.0,
    "sconv_kernel_size": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 32,
    "sliding_window_size": 24,
    "local_layer_ids": [0, 2],
    "d_rel": 16,
    "rel_extent": 40,
    "log_scaling_n_floor": 20,
    "log_scaling_alpha": 0.3,
    "dense_mlp_idx": 1,
    "dense_intermediate_size": 128,
    "intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "route_scale": 2.5,
}


def write_inkling(folder, *, replaced=None, **overrides):
    """`replaced` maps the end of a name to a function from that tensor's recipe to another."""
    text = TEXT | overrides
    vocabulary, hidden = text["vocab_size"], text["hidden_size"]
    model = {
        "embed.weight": normal(vocabulary, hidden, spread=0.5),
        "embed_norm.weight": norm_weight(hidden),
        "norm.weight": norm_weight(hidden),
        "unembed.weight": matrix(vocabulary, hidden, gain=6),
    }
    for index in range(text["num_hidden_layers"]):
        layer = prefixed("attn", _attention(text, index in text["local_layer_ids"]))
        layer |= prefixed("mlp", _dense(text) if index < text["dense_mlp_idx"] else _moe(text))
        for sublayer in "attn", "mlp":
            layer[f"{sublayer}_norm.weight"] = norm_weight(hidden)
            layer[f"{sublayer}_sconv.weight"] = _filters(text, hidden)
        model |= prefixed(f"layers.{index}", layer)
    recipes = prefixed("model.llm", model)
    for unused in "visual.final_norm", "audio.final_norm", "mtp.layers.0.embed_norm":
        recipes[f"model.{unused}.weight"] = norm_weight(hidden)
    for ending, replace in (replaced or {}).items():
        recipes |= {name: replace(old) for name, old in recipes.items() if name.endswith(ending)}
    config = {
        "model_type": "inkling_mm_model",
        "eos_token_id": 0,
        "text_config": text,
        "audio_config": {"mel_vocab_size": 2},
        "vision_config": {"patch_size": 2, "n_layers": 3},  # For fewer, transformers needs SciPy.
    }
    path = str(write_single_file(folder, config, recipes) / "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.add_special_tokens(list(NEEDED))
    tokenizer.save(path)
    return folder


def _filters(text, channels):
    return normal(channels, 1, text["sconv_kernel_size"], spread=0.3)


def _attention(text, has_window):
    keys = "num_attention_heads", "num_key_value_heads", "head_dim"
    heads, kv_heads, dim = (text[f"swa_{key}" if has_window else key] for key in keys)
    hidden, d_rel = text["hidden_size"], text["d_rel"]
    extent = text["sliding_window_size" if has_window else "rel_extent"]
    return {
        "wq_du.weight": matrix(heads * dim, hidden),
        "wk_dv.weight": matrix(kv_heads * dim, hidden),
        "wv_dv.weight": matrix(kv_heads * dim, hidden),
        "wr_du.weight": matrix(heads * d_rel, hidden),
        "wo_ud.weight": matrix(hidden, heads * dim),
        "rel_logits_proj.proj": normal(d_rel, extent, spread=d_rel**-0.5),
        # Scores are divided by the head's size, so norms near one would leave them all alike.
        **{f"{part}_norm.weight": normal(dim, mean=2.5, spread=0.5) for part in "qk"},
        **{f"{part}_sconv.weight": _filters(text, kv_heads * dim) for part in "kv"},
    }


def _dense(text):
    hidden, width = text["hidden_size"], text["dense_intermediate_size"]
    return {
        "w13_dn.weight": matrix(2 * width, hidden),
        "w2_md.weight": matrix(hidden, width),
        "global_scale": normal(1, mean=0.6, spread=0.1),
    }


def _moe(text):
    hidden, width = text["hidden_size"], text["intermediate_size"]
    routed, shared = text["n_routed_experts"], text["n_shared_experts"]
    return {
        "gate.weight": matrix(routed + shared, hidden),
        "gate.bias": normal(routed, spread=1 / routed, dtype="F32"),
        "gate.global_scale": normal(1, mean=0.6, spread=0.1, dtype="F32"),
        "experts.w13_weight": matrix(routed, 2 * width, hidden),
        "experts.w2_weight": matrix(routed, hidden, width),
        "shared_experts.shared_w13_weight": matrix(shared, 2 * width, hidden),
        "shared_experts.shared_w2_weight": matrix(shared, hidden, width),
    }
