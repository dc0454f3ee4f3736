"""What the families with plain grouped-query attention have in common."""

from typing import Any

from colibri_py.weights.matrices import Part, StoredMatrix
from colibri_py.weights.sources.gguf.translation import Translation

_FUSED_ORDER = "q_proj", "k_proj", "v_proj"


class GqaTranslation(Translation):
    def config(self) -> dict[str, Any]:
        keys = self.keys
        heads, kv_heads, dim = self._heads()
        keys.only("rope.dimension_count", dim, reason=f"RoPE must turn a whole head of {dim}")
        keys.only("attention.sliding_window", 0, reason="windows are not supported in this family")
        return super().config() | {
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": dim,
            "attention_bias": "blk.0.attn_q.bias" in self.tensors,
            "intermediate_size": keys.size("feed_forward_length"),
            "rope_parameters": self.rope_parameters(),
        }

    def routing(self) -> dict[str, Any]:
        """The keys of a family that has experts."""
        return {
            "num_local_experts": self.keys.size("expert_count"),
            "num_experts_per_tok": self.keys.size("expert_used_count"),
        }

    def matrix(self, part: Part) -> StoredMatrix:
        """Queries, keys and values may be one tensor."""
        role = part.name.rpartition(".")[2]
        if role in _FUSED_ORDER:
            fused = self.needed_name(part.name + ".weight").replace(f"attn_{role[0]}", "attn_qkv")
            if fused in self.tensors:
                heads, kv_heads, dim = self._heads()
                rows = heads * dim, kv_heads * dim, kv_heads * dim
                whole = self.tensors.matrix(fused, (sum(rows), part.cols))
                return whole.rows(sum(rows[: _FUSED_ORDER.index(role)]), part.rows)
        return super().matrix(part)

    def _heads(self) -> tuple[int, int, int]:
        """Those of queries, those of keys, and the width of each."""
        keys = self.keys
        heads = keys.size("attention.head_count")
        dim = keys.size("attention.key_length", keys.size("embedding_length") // heads)
        return heads, keys.size("attention.head_count_kv", heads), dim
