"""GLM-5.2: MLA with rotary positions and a sparse indexer, and experts beside a shared one.

The layers after the last, which predict further tokens, are not read.
"""

from colibri_py.nn.decoder import (
    Decoder,
    Mlp,
    Sublayers,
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
from colibri_py.weights.matrices import Part, Precision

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


def _mlp(config: Config, weights: Weights, index: int) -> Mlp:
    name, width = f"{layer_name(index)}.mlp", config.size("hidden_size")
    if not is_moe_layer(config, index):
        return GatedMlp(weights, name, width, config.size("intermediate_size"), SILU)
    count, hidden = config.size("n_routed_experts"), config.size("moe_intermediate_size")
    router = sigmoid_router(config, weights, f"{name}.gate", count)
    experts = weights.experts(count, router.top_k, separate_experts(name, width, hidden))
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
        heads, dim, top_k = map(config.size, ("index_n_heads", "index_head_dim", "index_topk"))
        shape = IndexerShape(heads, dim, top_k, _KEY_EPSILON)
        selecting = _selecting_layers(config)
        if not has_indexers(config, weights.has):
            self.dense_limit = top_k

        def sublayers(weights: Weights, index: int, *, selects: bool) -> Sublayers:
            selection: Selection | None = None
            if self.dense_limit is None:
                selection = SharedSelection(shape)
                if selects:
                    selection = Indexer(config, weights, indexer_name(index), shape, rope)
            attention = Mla(config, weights, f"{layer_name(index)}.self_attn", rope, selection)
            return attention, _mlp(config, weights, index)

        super().__init__(config, weights, lambda i: sublayers(weights, i, selects=selecting[i]))

        # A layer that predicts is like the last, with an indexer and a projection of two inputs.
        unread = weights.unread(config.size("num_nextn_predict_layers", 0, minimum=0))
        last, width = len(selecting) - 1, config.size("hidden_size")
        with unread.layer(last):
            sublayers(unread, last, selects=True)
            unread.matrix(Part("eh_proj", width, 2 * width), precision=Precision.FULL)
