"""What GLM and the Kimi families have in common: MLA, an indexer, and a shared expert."""

from collections.abc import Mapping
from typing import Any, ClassVar

from colibri_py.weights.matrices import Part, StoredMatrix
from colibri_py.weights.sources.gguf.translation import Translation

_SIGMOID = 2  # as GGUF numbers the functions of routers


def moe_names(block: str) -> dict[str, str]:
    shared = {
        f"{block}.shared_experts.{role}_proj": f"ffn_{role}_shexp"
        for role in ("gate", "up", "down")
    }
    return shared | {
        f"{block}.gate": "ffn_gate_inp",
        f"{block}.gate.e_score_correction_bias": "exp_probs_b.bias",
    }


class MlaTranslation(Translation):
    layer_names: ClassVar[Mapping[str, str]] = {
        **Translation.layer_names,
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": "attn_kv_b",  # which only old files have
        "self_attn.key_maps_transposed": "attn_k_b",
        "self_attn.value_maps": "attn_v_b",
        "self_attn.indexer.wq_b": "indexer.attn_q_b",
        "self_attn.indexer.wk": "indexer.attn_k",
        "self_attn.indexer.k_norm": "indexer.k_norm",
        "self_attn.indexer.weights_proj": "indexer.proj",
    }

    def config(self) -> dict[str, Any]:
        keys = self.keys
        keys.only("expert_gating_func", _SIGMOID, reason="only a sigmoid router is supported")
        shared_dim = keys.size("rope.dimension_count")
        return super().config() | {
            "num_attention_heads": keys.size("attention.head_count"),
            "q_lora_rank": keys.count("attention.q_lora_rank", 0) or None,
            "kv_lora_rank": keys.size("attention.kv_lora_rank"),
            "qk_nope_head_dim": keys.size("attention.key_length_mla") - shared_dim,
            "qk_rope_head_dim": shared_dim,
            "v_head_dim": keys.size("attention.value_length_mla"),
            "intermediate_size": keys.size("feed_forward_length"),
            "first_k_dense_replace": keys.count("leading_dense_block_count", 0),
            "moe_intermediate_size": keys.size("expert_feed_forward_length"),
            "num_experts": keys.size("expert_count"),
            "routed_scaling_factor": keys.number("expert_weights_scale", 0) or 1.0,
            "topk_group": keys.count("expert_group_used_count", 1),
        }

    def has(self, name: str) -> bool:
        return super().has(name) and not self._is_also_parted(self.needed_name(name))

    def matrix(self, part: Part) -> StoredMatrix:
        if not part.name.endswith((".key_maps_transposed", ".value_maps")):
            return super().matrix(part)
        heads = self.keys.size("attention.head_count")
        name = self.needed_name(f"{part.name}.weight")
        return self.tensors.matrix(name, (heads, part.rows // heads, part.cols))

    def is_spare(self, stored_name: str) -> bool:
        return self._is_also_parted(stored_name) or super().is_spare(stored_name)

    def _is_also_parted(self, stored_name: str) -> bool:
        """Some files hold MLA's maps both together and apart."""
        parted = stored_name.replace(".attn_kv_b.", ".attn_k_b.")
        return parted != stored_name and parted in self.tensors
