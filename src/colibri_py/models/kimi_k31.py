"""Kimi K3.1: Kimi K3 with an indexer on each MLA layer."""

from colibri_py.models.kimi_k3 import KimiK3
from colibri_py.models.kimi_linear import is_kda_layer
from colibri_py.nn.decoder import layer_indices
from colibri_py.nn.indexer import Indexer, IndexerShape, has_indexers, indexer_name
from colibri_py.weights.builder import Weights
from colibri_py.weights.config import Config


def _indexer_shape(config: Config) -> IndexerShape:
    dsa = config.section("dsa_config")
    if dsa.size("index_rope_dim", 0, minimum=0) != 0:
        raise dsa.refuse("index_rope_dim", "only an indexer without positions is supported")
    if dsa.text("index_k_norm_type", "layernorm") != "layernorm":
        raise dsa.refuse("index_k_norm_type", "only layernorm is supported")
    if dsa.size("index_topk_freq", 1) != 1:
        raise dsa.refuse("index_topk_freq", "every MLA layer must select for itself")
    heads, dim, top_k = map(dsa.size, ("index_num_heads", "index_head_dim", "index_topk"))
    return IndexerShape(heads, dim, top_k, config.number("rms_norm_eps"))


class KimiK31(KimiK3):
    def __init__(self, config: Config, weights: Weights) -> None:
        shape, dsa = _indexer_shape(config), config.section("dsa_config")
        mla_layers = [index for index in layer_indices(config) if not is_kda_layer(config, index)]
        if not {index + 1 for index in mla_layers} <= set(dsa.integers("dsa_layers")):
            raise dsa.refuse("dsa_layers", "every MLA layer must have an indexer")
        indexers = {}
        if has_indexers(config, weights.has):
            for index in mla_layers:
                with weights.layer(index):
                    indexers[index] = Indexer(config, weights, indexer_name(index), shape)
        else:
            self.dense_limit = shape.top_k
        super().__init__(config, weights, indexers)
