"""GLM-5 and its successors."""

from collections.abc import Mapping
from typing import Any, ClassVar

from colibri_py.weights.sources.gguf.families.mla import MlaTranslation, moe_names

_GLM_5_2_CONTEXT = 2**20


class Glm(MlaTranslation):
    model_type = "glm_moe_dsa"
    layer_names: ClassVar[Mapping[str, str]] = {
        **MlaTranslation.layer_names,
        **moe_names("mlp"),
        **{name: f"nextn.{name}" for name in ("eh_proj", "enorm", "hnorm")},
        "shared_head.norm": "nextn.shared_head_norm",
    }

    def config(self) -> dict[str, Any]:
        keys = self.keys
        return super().config() | {
            "num_nextn_predict_layers": self.head_layers,
            "q_lora_rank": keys.size("attention.q_lora_rank"),
            "rope_parameters": self.rope_parameters(),
            "index_n_heads": keys.size("attention.indexer.head_count"),
            "index_head_dim": keys.size("attention.indexer.key_length"),
            "index_topk": keys.size("attention.indexer.top_k"),
            "indexer_types": ["full" if own else "shared" for own in self._own_indexers()],
            "num_experts_per_tok": keys.size("expert_used_count"),
            "n_shared_experts": keys.count("expert_shared_count"),
            "n_group": keys.count("expert_group_count", 0) or 1,
            "norm_topk_prob": keys.get("expert_weights_norm", False),
        }

    def is_spare(self, stored_name: str) -> bool:
        """A layer that shares another's choice may have been given a copy of its indexer."""
        copies = (f"blk.{n}.indexer." for n, own in enumerate(self._own_indexers()) if not own)
        return super().is_spare(stored_name) or stored_name.startswith(tuple(copies))

    def _own_indexers(self) -> list[int]:
        """Older files do not list them. As llama.cpp does, we tell GLM-5.2 by its context."""
        keys = self.keys
        if "attention.indexer.types" in keys or keys.size("context_length") < _GLM_5_2_CONTEXT:
            return keys.by_layer("attention.indexer.types", self.layers, True)
        return [layer < 2 or layer % 4 == 2 for layer in range(self.layers)]
