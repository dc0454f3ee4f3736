"""GLM-5.2: MLA with rotary positions and a sparse indexer, and experts beside a shared one.

The layer after the last, which predicts further tokens, is not read.
"""

from collections.abc import Iterator

from colibri_py.nn.decoder import (
    Decoder,
    Mlp,
    is_moe_layer,
    layer_indices,
    layer_kinds,
    layer_name,
    require_silu,
)
from colibri_py.nn.indexer import (
    Indexer,
    IndexerShape,
    Selection,
    SharedSelection,
    has_indexers,
    indexer_name,
)
from colibri_py.nn.layers import GatedMlp, Rope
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

_KEY_EPSILON = 1e-6  # fixed in the model's code, whatever rms_norm_eps is
_SELECTS = {"full": True, "shared": False, "F": True, "S": False}


def _selecting_layers(config: Config) -> list[bool]:
    """For each layer, whether it has its own indexer. A config says so in one of three ways."""
    if config.has(key := "indexer_types") or config.has(key := "index_topk_pattern"):
        selects = [_SELECTS[kind] for kind in layer_kinds(config, key, _SELECTS)]
    else:
        offset = config.size(key := "index_skip_topk_offset", minimum=0)
        period = config.size("index_topk_freq", minimum=0) or 1
        selects = [max(index - offset + 1, 0) % period == 0 for index in layer_indices(config)]
    if not selects[0]:
        raise config.refuse(key, "the first layer needs an indexer of its own")
    return selects


def _selections(config: Config, weights: Weights, rope: Rope) -> Iterator[Selection | None]:
    heads, dim, top_k = map(config.size, ("index_n_heads", "index_head_dim", "index_topk"))
    shape = IndexerShape(heads, dim, top_k, _KEY_EPSILON)
    selecting = _selecting_layers(config)
    present = has_indexers(config, weights.has)
    for index, selects in enumerate(selecting):
        if not present:
            yield None
        elif selects:
            yield Indexer(config, weights, indexer_name(index), shape, rope)
        else:
            yield SharedSelection(shape)


def _mlp(config: Config, weights: Weights, index: int) -> Mlp:
    name, width = f"{layer_name(index)}.mlp", config.size("hidden_size")
    if not is_moe_layer(config, index):
        return GatedMlp(weights, name, width, config.size("intermediate_size"), SILU)
    count, hidden = config.size("n_routed_experts"), config.size("moe_intermediate_size")
    router = sigmoid_router(config, weights, f"{name}.gate", count)
    experts = weights.experts(count, separate_experts(name, width, hidden))
    weighting = config.flag("norm_topk_prob"), config.number("routed_scaling_factor")
    shared = shared_experts(config, weights, name, "n_shared_experts", SILU)
    return Moe(RoutedExperts(router, experts, SILU, *weighting), shared)


def _refuse_other_mathematics(config: Config) -> None:
    require_silu(config)
    refuse_grouped_routing(config, "n_group")
    if not config.has("mlp_layer_types") and config.size("moe_layer_freq", 1) != 1:
        raise config.refuse("moe_layer_freq", "only 1 is supported")
    if config.has("layer_types"):
        layer_kinds(config, "layer_types", ("indexed_attention", "deepseek_sparse_attention"))
    if config.text("scoring_func", "sigmoid") != "sigmoid":
        raise config.refuse("scoring_func", "only sigmoid is supported")
    for key in ("rope_interleave", "indexer_rope_interleave"):
        if not config.flag(key, True):
            raise config.refuse(key, "only RoPE on neighbouring pairs is supported")


class Glm(Decoder):
    def __init__(self, config: Config, weights: Weights) -> None:
        _refuse_other_mathematics(config)
        rope = Rope(config, weights, config.size("qk_rope_head_dim"), interleaved=True)
        layers = (
            (
                Mla(config, weights, f"{layer_name(index)}.self_attn", rope, selection),
                _mlp(config, weights, index),
            )
            for index, selection in enumerate(_selections(config, weights, rope))
        )
        super().__init__(config, weights, layers)
