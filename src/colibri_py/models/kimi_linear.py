"""Kimi Linear: KDA and MLA layers with plain residuals. Kimi K3 builds on these parts."""

from functools import partial

from colibri_py._native import Activation
from colibri_py.nn.decoder import (
    Decoder,
    Sublayers,
    is_moe_layer,
    layer_kinds,
    layer_name,
    require_silu,
)
from colibri_py.nn.indexer import Indexer
from colibri_py.nn.kda import Kda
from colibri_py.nn.layers import GatedMlp
from colibri_py.nn.mla import Mla
from colibri_py.nn.moe import (
    Moe,
    RoutedExperts,
    refuse_grouped_routing,
    separate_experts,
    shared_experts,
    sigmoid_router,
)
from colibri_py.runtime.graph import SILU
from colibri_py.weights.builder import Weights
from colibri_py.weights.config import Config

_IS_KDA = {"linear_attention": True, "full_attention": False, "mamba": True, "attention": False}
_MLA_PERIOD = 4  # where a config does not list its layers


def is_kda_layer(config: Config, index: int) -> bool:
    if config.has("layer_types"):
        return _IS_KDA[layer_kinds(config, "layer_types", _IS_KDA)[index]]
    linear = config.section("linear_attn_config")
    if config.model_type == "kimi_linear" and not linear.has("kda_layers"):
        return index == 0 or index % _MLA_PERIOD != 0
    return index + 1 in linear.integers("kda_layers")  # counted from 1


def attention(
    config: Config, weights: Weights, index: int, indexer: Indexer | None = None
) -> Kda | Mla:
    name = f"{layer_name(index)}.self_attn"
    if is_kda_layer(config, index):
        return Kda(config, weights, name)
    if not config.flag("mla_use_nope", False):
        raise config.refuse("mla_use_nope", "only MLA without positions is supported")
    gated = config.flag("mla_use_output_gate", False)
    return Mla(config, weights, name, selection=indexer, gated=gated)


def dense_mlp(config: Config, weights: Weights, index: int, activation: Activation) -> GatedMlp:
    sizes = config.size("hidden_size"), config.size("intermediate_size")
    name = f"{layer_name(index)}.mlp"
    renamed = f"{layer_name(index)}.block_sparse_moe"  # as transformers saves it
    if not weights.has(f"{name}.up_proj.weight") and weights.has(f"{renamed}.up_proj.weight"):
        name = renamed
    return GatedMlp(weights, name, *sizes, activation)


def moe_parts(
    config: Config, weights: Weights, name: str, expert_width: int, activation: Activation
) -> tuple[RoutedExperts, GatedMlp | None]:
    """The routed experts, whose inputs are `expert_width` wide, and the shared one."""
    refuse_grouped_routing(config, "num_expert_group")
    if config.text("moe_router_activation_func", "sigmoid") != "sigmoid":
        raise config.refuse("moe_router_activation_func", "only sigmoid is supported")
    hidden = config.size("moe_intermediate_size")
    count = weights.rows_of(f"{name}.gate")  # pruning may leave each layer its own count
    if count is None:
        count = config.size("num_experts")
    router = sigmoid_router(config, weights, f"{name}.gate", count, "num_experts_per_token")
    shared = shared_experts(config, weights, name, "num_shared_experts", activation)
    parts = separate_experts(name, expert_width, hidden, ("w1", "w2", "w3"))
    normalize = config.flag("moe_renormalize", True)
    if router.top_k == 1 and config.model_type != "kimi_linear":
        normalize = False  # Kimi K3's code leaves a single expert its score
    scale = config.number("routed_scaling_factor", 1.0)
    return RoutedExperts(
        router, weights.experts(count, router.top_k, parts), activation, normalize, scale
    ), shared


def _sublayers(config: Config, weights: Weights, index: int) -> Sublayers:
    mixer = attention(config, weights, index)
    if not is_moe_layer(config, index):
        return mixer, dense_mlp(config, weights, index, SILU)
    name = f"{layer_name(index)}.block_sparse_moe"
    return mixer, Moe(*moe_parts(config, weights, name, config.size("hidden_size"), SILU))


class KimiLinear(Decoder):
    def __init__(self, config: Config, weights: Weights) -> None:
        require_silu(config)
        if config.has("routed_expert_hidden_size"):
            raise config.refuse("routed_expert_hidden_size", "latent experts belong to Kimi K3")
        super().__init__(config, weights, partial(_sublayers, config, weights))
