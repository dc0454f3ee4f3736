"""Kimi K3.1: Kimi K3 with an indexer on each MLA layer."""

from typing import Annotated

from colibri_py.models import kimi_k3
from colibri_py.models.family import Family
from colibri_py.models.kimi_k3 import KimiK3, KimiK3Config
from colibri_py.nn.indexer import Indexer, IndexerShape, has_indexers, indexer_name
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import Count, Integer, Items, Section, Size, only


class _Indexers(Section):
    dsa_layers: Items[Integer]  # counted from 1
    index_num_heads: Size
    index_head_dim: Size
    index_topk: Size
    index_rope_dim: Annotated[
        Count, only(0, reason="only an indexer without positions is supported")
    ] = 0
    index_k_norm_type: Annotated[str, only("layernorm")] = "layernorm"
    index_topk_freq: Annotated[Size, only(1, reason="every MLA layer must select for itself")] = 1


class KimiK31Config(KimiK3Config):
    q_lora_rank: Size
    dsa_config: _Indexers


class KimiK31(KimiK3):
    def __init__(self, config: KimiK31Config, weights: Weights) -> None:
        dsa = config.dsa_config
        heads, dim, top_k = dsa.index_num_heads, dsa.index_head_dim, dsa.index_topk
        shape = IndexerShape(config.q_lora_rank, heads, dim, top_k, config.rms_norm_eps)
        mla_layers = [index for index in config.layer_indices if not config.is_kda_layer(index)]
        if not {index + 1 for index in mla_layers} <= set(dsa.dsa_layers):
            raise config.refuse("dsa_config.dsa_layers", "every MLA layer must have an indexer")
        indexers = {}
        if has_indexers(config, weights.has):
            for index in mla_layers:
                with weights.layer(index):
                    indexers[index] = Indexer(config, weights, indexer_name(index), shape)
        else:
            self.dense_limit = top_k
        super().__init__(config, weights, indexers)


FAMILY = Family(KimiK31Config, KimiK31, kimi_k3.FAMILY.chat)
