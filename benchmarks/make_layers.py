"""Write four layers of gpt-oss-20b or Qwen3.5-35B-A3B at their real widths, with random weights.

Each vocabulary is cut to about the four layers' share of the model, so that the head takes its
true part of a token's time.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tests.support.k3_layout import write_shards
from tests.support.random_tensors import (
    Recipe,
    Recipes,
    matrix,
    mxfp4_matrix,
    norm_weight,
    normal,
    prefixed,
    write_json,
)

Settings = dict[str, Any]
# What all tokens have in common must stay small beside their embeddings, or they would all take
# the same experts. So biases are slight, and a sublayer adds less than it is given.
_BIAS, _OUTPUT_GAIN = 0.02, 0.5

GPT_OSS: Settings = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size": 32768,
    "hidden_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "intermediate_size": 2880,
    "swiglu_limit": 7.0,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
    },
    "quantization_config": {"quant_method": "mxfp4"},
    "tie_word_embeddings": False,
}

QWEN: Settings = {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "model_type": "qwen3_5_moe",
    "text_config": {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "vocab_size": 24576,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 262144,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000_000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
    },
    "tie_word_embeddings": False,
}


def _biased(name: str, rows: int, columns: int, gain: float = 1) -> Recipes:
    weight, bias = matrix(rows, columns, gain=gain), normal(rows, spread=_BIAS)
    return {f"{name}.weight": weight, f"{name}.bias": bias}


def _mxfp4_stack(name: str, count: int, rows: int, columns: int, gain: float = 1) -> Recipes:
    flat, groups = mxfp4_matrix(count * rows, columns, gain), columns // 32
    return {
        f"{name}_blocks": flat["weight_packed"]._replace(shape=(count, rows, groups, 16)),
        f"{name}_scales": flat["weight_scale"]._replace(shape=(count, rows, groups)),
        f"{name}_bias": normal(count, rows, spread=_BIAS),
    }


def _float_stack(count: int, rows: int, columns: int, gain: float = 1) -> Recipe:
    """Overlapping stretches of one draw, since drawing every expert would take minutes."""
    size, step = rows * columns, columns + 1
    pool = normal(size + (count - 1) * step, spread=gain / math.sqrt(columns))

    def draw(rng: np.random.Generator) -> NDArray[np.float32]:
        return sliding_window_view(pool.draw(rng), size)[::step]

    return Recipe("BF16", (count, rows, columns), draw)


def _gpt_oss_layer(settings: Settings, kind: str) -> Recipes:
    width, hidden = settings["hidden_size"], settings["intermediate_size"]
    heads, dim = settings["num_attention_heads"], settings["head_dim"]
    keys, experts = settings["num_key_value_heads"] * dim, settings["num_local_experts"]
    return {
        "input_layernorm.weight": norm_weight(width),
        "post_attention_layernorm.weight": norm_weight(width),
        "self_attn.sinks": normal(heads),
        **_biased("self_attn.q_proj", heads * dim, width),
        **_biased("self_attn.k_proj", keys, width),
        **_biased("self_attn.v_proj", keys, width),
        **_biased("self_attn.o_proj", width, heads * dim, _OUTPUT_GAIN),
        **_biased("mlp.router", experts, width),
        **_mxfp4_stack("mlp.experts.gate_up_proj", experts, 2 * hidden, width),
        **_mxfp4_stack("mlp.experts.down_proj", experts, width, hidden, _OUTPUT_GAIN / 2),
    }


def _offset_norm(width: int) -> Recipe:
    """Qwen3.5 adds one to it."""
    return normal(width, spread=0.2)


def _qwen_linear_attention(settings: Settings) -> Recipes:
    width, heads = settings["hidden_size"], settings["linear_num_value_heads"]
    dim = settings["linear_value_head_dim"]
    qkv = 2 * settings["linear_num_key_heads"] * settings["linear_key_head_dim"] + heads * dim
    return {
        "in_proj_qkv.weight": matrix(qkv, width),
        "in_proj_z.weight": matrix(heads * dim, width),
        "in_proj_a.weight": matrix(heads, width),
        "in_proj_b.weight": matrix(heads, width),
        "conv1d.weight": matrix(qkv, 1, settings["linear_conv_kernel_dim"]),
        "dt_bias": normal(heads, mean=-3),
        "A_log": normal(heads, dtype="F32"),
        "norm.weight": norm_weight(dim, "F32"),
        "out_proj.weight": matrix(width, heads * dim, gain=_OUTPUT_GAIN / 2),
    }


def _qwen_full_attention(settings: Settings) -> Recipes:
    width, dim = settings["hidden_size"], settings["head_dim"]
    queries, keys = settings["num_attention_heads"] * dim, settings["num_key_value_heads"] * dim
    return {
        "q_proj.weight": matrix(2 * queries, width),  # with the gates
        "k_proj.weight": matrix(keys, width),
        "v_proj.weight": matrix(keys, width),
        "o_proj.weight": matrix(width, queries, gain=_OUTPUT_GAIN),
        "q_norm.weight": _offset_norm(dim),
        "k_norm.weight": _offset_norm(dim),
    }


def _qwen_layer(settings: Settings, kind: str) -> Recipes:
    width, experts = settings["hidden_size"], settings["num_experts"]
    hidden, shared = settings["moe_intermediate_size"], settings["shared_expert_intermediate_size"]
    if kind == "linear_attention":
        attention = prefixed("linear_attn", _qwen_linear_attention(settings))
    else:
        attention = prefixed("self_attn", _qwen_full_attention(settings))
    return attention | {
        "input_layernorm.weight": _offset_norm(width),
        "post_attention_layernorm.weight": _offset_norm(width),
        "mlp.gate.weight": matrix(experts, width),
        "mlp.experts.gate_up_proj": _float_stack(experts, 2 * hidden, width),
        "mlp.experts.down_proj": _float_stack(experts, width, hidden, _OUTPUT_GAIN),
        "mlp.shared_expert.gate_proj.weight": matrix(shared, width),
        "mlp.shared_expert.up_proj.weight": matrix(shared, width),
        "mlp.shared_expert.down_proj.weight": matrix(width, shared, gain=_OUTPUT_GAIN),
        "mlp.shared_expert_gate.weight": matrix(1, width),
    }


class Model(NamedTuple):
    config: Settings
    prefix: str  # of every tensor but the head
    layer: Callable[[Settings, str], Recipes]
    norm: Callable[[int], Recipe]

    def shards(self) -> list[Recipes]:
        settings = self.config.get("text_config", self.config)
        vocabulary, width = settings["vocab_size"], settings["hidden_size"]
        layers = [
            prefixed(f"{self.prefix}.layers.{index}", self.layer(settings, kind))
            for index, kind in enumerate(settings["layer_types"])
        ]
        ends = {
            f"{self.prefix}.embed_tokens.weight": normal(vocabulary, width),
            f"{self.prefix}.norm.weight": self.norm(width),
            "lm_head.weight": matrix(vocabulary, width),
        }
        return [ends, *layers]


MODELS = {
    "gpt-oss": Model(GPT_OSS, "model", _gpt_oss_layer, norm_weight),
    "qwen3.5": Model(QWEN, "model.language_model", _qwen_layer, _offset_norm),
}


@click.command()
@click.argument("name", type=click.Choice(list(MODELS)))
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def main(name: str, folder: Path) -> None:
    """Write gpt-oss (2.3 GB) or qwen3.5 (6.9 GB) to FOLDER. Neither has a tokenizer."""
    if folder.exists() and any(folder.iterdir()):
        raise click.ClickException(f"{folder} is not empty")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_shards(folder, MODELS[name].shards())
        write_json(folder / "config.json", MODELS[name].config)
    except OSError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
