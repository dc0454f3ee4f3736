"""Write random weights under Kimi K3's published names, dtypes and shards, at any size."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tests.support.random_tensors import (
    Recipe,
    Recipes,
    matrix,
    mxfp4_matrix,
    norm_weight,
    normal,
    prefixed,
    write_json,
    write_safetensors,
)

Settings = Mapping[str, Any]  # the text_config of config.json

# Large enough that both of SiTU's caps bend their inputs; the down matrix undoes the growth.
GATE_GAIN, UP_GAIN, DOWN_GAIN = 2, 6, 1 / 8


def moe_layers(settings: Settings) -> list[int]:
    candidates = range(settings["first_k_dense_replace"], settings["num_hidden_layers"])
    return [layer for layer in candidates if layer % settings["moe_layer_freq"] == 0]


def k3_shards(settings: Settings, experts: Mapping[int, int]) -> list[Recipes]:
    """The text model's tensors: a shard for each layer, and one for the rest."""
    shards = [
        prefixed(f"model.layers.{layer}", _layer(settings, layer, experts.get(layer)))
        for layer in range(settings["num_hidden_layers"])
    ]
    shards.append(_embedding_and_head(settings))
    return [prefixed("language_model", shard) for shard in shards]


def shard_name(number: int, total: int) -> str:
    return f"model-{number:05}-of-{total:06}.safetensors"


def write_k3_weights(
    folder: Path,
    settings: Settings,
    experts: Mapping[int, int],
    seed: int = 0,
    scatter_experts: bool = False,
) -> None:
    """Write a shard for each layer, one for the rest, and the index.

    `experts` maps each MoE layer to its number of experts. `scatter_experts` changes only the
    order within a shard, so that an expert's six tensors are not adjacent.
    """
    shards = k3_shards(settings, experts)
    write_shards(folder, shards, seed, _backwards if scatter_experts else str)


def write_shards(
    folder: Path, shards: list[Recipes], seed: int = 0, order: Callable[[str], str] = str
) -> None:
    """Side by side, and with their index."""
    named = {shard_name(number, len(shards)): each for number, each in enumerate(shards, start=1)}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sizes = pool.map(lambda f: write_safetensors(folder / f, named[f], seed, order), named)
    weight_map = {name: file for file, recipes in named.items() for name in recipes}
    index = {"metadata": {"total_size": sum(sizes)}, "weight_map": weight_map}
    write_json(folder / "model.safetensors.index.json", index)


def _backwards(name: str) -> str:
    return name[::-1]


def _embedding_and_head(settings: Settings) -> Recipes:
    vocabulary, hidden = settings["vocab_size"], settings["hidden_size"]
    return {
        "model.embed_tokens.weight": normal(vocabulary, hidden),
        "model.norm.weight": norm_weight(hidden),
        "lm_head.weight": matrix(vocabulary, hidden, gain=2),
        **_mixer("model.output_attn_res", hidden),
    }


def _layer(settings: Settings, layer: int, experts: int | None) -> Recipes:
    hidden = settings["hidden_size"]
    is_kda = layer + 1 in settings["linear_attn_config"]["kda_layers"]
    recipes = {
        "input_layernorm.weight": norm_weight(hidden),
        "post_attention_layernorm.weight": norm_weight(hidden),
        **_mixer("self_attention_res", hidden),
        **_mixer("mlp_res", hidden),
        **prefixed("self_attn", _kda(settings) if is_kda else _mla(settings)),
    }
    if experts is None:
        return recipes | prefixed("mlp", _mlp(hidden, settings["intermediate_size"]))
    return recipes | prefixed("block_sparse_moe", _moe(settings, experts))


def _mixer(name: str, hidden: int) -> Recipes:
    return {f"{name}_norm.weight": norm_weight(hidden), f"{name}_proj.weight": matrix(1, hidden)}


def _kda(settings: Settings) -> Recipes:
    hidden, linear = settings["hidden_size"], settings["linear_attn_config"]
    heads, head_dim = linear["num_heads"], linear["head_dim"]
    width = heads * head_dim
    taps = normal(width, 1, linear["short_conv_kernel_size"], spread=0.5, dtype="F32")
    return {
        **{f"{part}_proj.weight": matrix(width, hidden) for part in "qkvg"},
        **{f"{part}_conv1d.weight": taps for part in "qkv"},
        "f_a_proj.weight": matrix(head_dim, hidden),
        "f_b_proj.weight": matrix(width, head_dim),
        "b_proj.weight": matrix(heads, hidden),
        "A_log": _decay_rates(heads, head_dim),
        # Mostly negative, so that many channels remember for tens of tokens.
        "dt_bias": normal(width, mean=-3, spread=1.5, dtype="F32"),
        "o_norm.weight": norm_weight(head_dim, "F32"),
        "o_proj.weight": matrix(hidden, width),
    }


def _decay_rates(heads: int, head_dim: int) -> Recipe:
    """One value a head, padded with zeros to the head's width as in the release."""
    length = max(heads, head_dim)

    def draw(rng: np.random.Generator) -> NDArray[np.float32]:
        values = np.zeros(length, np.float32)
        values[:heads] = rng.uniform(-0.5, 0.5, heads)
        return values

    return Recipe("F32", (length,), draw)


def _mla(settings: Settings) -> Recipes:
    hidden, heads = settings["hidden_size"], settings["num_attention_heads"]
    query_rank, kv_rank = settings["q_lora_rank"], settings["kv_lora_rank"]
    own, shared = settings["qk_nope_head_dim"], settings["qk_rope_head_dim"]
    value = settings["v_head_dim"]
    return {
        "q_a_proj.weight": matrix(query_rank, hidden),
        "q_a_layernorm.weight": norm_weight(query_rank),
        "q_b_proj.weight": matrix(heads * (own + shared), query_rank, gain=1.5),
        "kv_a_proj_with_mqa.weight": matrix(kv_rank + shared, hidden),
        "kv_a_layernorm.weight": norm_weight(kv_rank),
        "kv_b_proj.weight": matrix(heads * (own + value), kv_rank),
        "g_proj.weight": matrix(heads * value, hidden),
        "o_proj.weight": matrix(hidden, heads * value, gain=1.5),
    }


def _mlp(hidden: int, width: int) -> Recipes:
    return {
        "gate_proj.weight": matrix(width, hidden, gain=GATE_GAIN),
        "up_proj.weight": matrix(width, hidden, gain=UP_GAIN),
        "down_proj.weight": matrix(hidden, width, gain=DOWN_GAIN),
    }


def _moe(settings: Settings, experts: int) -> Recipes:
    hidden, latent = settings["hidden_size"], settings["routed_expert_hidden_size"]
    width = settings["moe_intermediate_size"]
    recipes = {
        "gate.weight": matrix(experts, hidden),
        # About the gap between neighbouring scores: it changes choices without dictating them.
        "gate.e_score_correction_bias": normal(experts, spread=1 / experts, dtype="F32"),
        "routed_expert_down_proj.weight": matrix(latent, hidden),
        "routed_expert_norm.weight": norm_weight(latent),
        "routed_expert_up_proj.weight": matrix(hidden, latent, gain=0.5),
        **prefixed("shared_experts", _mlp(hidden, width * settings["num_shared_experts"])),
    }
    expert = {
        **prefixed("w1", mxfp4_matrix(width, latent, GATE_GAIN)),
        **prefixed("w2", mxfp4_matrix(latent, width, DOWN_GAIN)),
        **prefixed("w3", mxfp4_matrix(width, latent, UP_GAIN)),
    }
    for number in range(experts):
        recipes |= prefixed(f"experts.{number}", expert)
    return recipes
