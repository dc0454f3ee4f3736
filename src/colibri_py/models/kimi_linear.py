"""Kimi Linear: KDA and MLA layers with plain residuals. Kimi K3 builds on these parts."""

from colibri_py._native import Activation
from colibri_py.checkpoint.config import Config
from colibri_py.models.decoder import Decoder, Sublayers, layer_indices, layer_name, require_silu
from colibri_py.models.indexer import Indexer
from colibri_py.models.kda import Kda
from colibri_py.models.layers import GatedMlp
from colibri_py.models.mla import Mla
from colibri_py.models.moe import Moe, RoutedExperts, separate_experts, sigmoid_router
from colibri_py.models.weights import Weights
from colibri_py.runtime.graph import SILU


def is_kda_layer(config: Config, index: int) -> bool:
    return index + 1 in config.section("linear_attn_config").integers("kda_layers")  # from 1


def is_moe_layer(config: Config, index: int) -> bool:
    first = config.size("first_k_dense_replace", 0, minimum=0)
    return index >= first and index % config.size("moe_layer_freq", 1) == 0


def attention(
    config: Config, weights: Weights, index: int, indexer: Indexer | None = None
) -> Kda | Mla:
    name = f"{layer_name(index)}.self_attn"
    if is_kda_layer(config, index):
        return Kda(config, weights, name)
    if not config.flag("mla_use_nope", False):
        raise config.refuse("mla_use_nope", "only MLA without positions is supported")
    return Mla(config, weights, name, selection=indexer)


def dense_mlp(config: Config, weights: Weights, index: int, activation: Activation) -> GatedMlp:
    sizes = config.size("hidden_size"), config.size("intermediate_size")
    name = f"{layer_name(index)}.mlp"
    renamed = f"{layer_name(index)}.block_sparse_moe"  # as transformers saves it
    if not weights.has(f"{name}.up_proj.weight") and weights.has(f"{renamed}.up_proj.weight"):
        name = renamed
    return GatedMlp(weights, name, *sizes, activation)


def moe_parts(
    config: Config, weights: Weights, name: str, expert_width: int, activation: Activation
) -> tuple[RoutedExperts, GatedMlp]:
    """The routed experts, whose inputs are `expert_width` wide, and the shared one."""
    if config.size("num_expert_group", 1) != 1:
        raise config.refuse("num_expert_group", "grouped routing is not supported")
    if config.text("moe_router_activation_func", "sigmoid") != "sigmoid":
        raise config.refuse("moe_router_activation_func", "only sigmoid is supported")
    width, hidden = config.size("hidden_size"), config.size("moe_intermediate_size")
    count = weights.rows_of(f"{name}.gate")  # pruning may leave each layer its own count
    router = sigmoid_router(config, weights, f"{name}.gate", count, "num_experts_per_token")
    shared_hidden = hidden * config.size("num_shared_experts")
    shared = GatedMlp(weights, f"{name}.shared_experts", width, shared_hidden, activation)
    parts = separate_experts(name, expert_width, hidden, ("w1", "w2", "w3"))
    normalize = config.flag("moe_renormalize", True) and router.top_k > 1
    scale = config.number("routed_scaling_factor", 1.0)
    return RoutedExperts(
        router, weights.experts(count, parts), activation, normalize, scale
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
        layers = (_sublayers(config, weights, index) for index in layer_indices(config))
        super().__init__(config, weights, layers)
