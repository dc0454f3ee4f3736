"""What the families with grouped-query attention have in common."""

from typing import Any

from colibri_py.weights.sources.gguf.families.joined import JoinedTranslation, Joins, joined_qkv


class HeadsTranslation(JoinedTranslation):
    """For a family whose attention has the same heads in every layer."""

    def config(self) -> dict[str, Any]:
        heads, kv_heads, dim = self.heads()
        return super().config() | {
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": dim,
            "attention_bias": any(f"blk.0.attn_{x}.bias" in self.tensors for x in ("q", "qkv")),
            "rope_parameters": self.rope_parameters(),
        }

    def routing(self) -> dict[str, Any]:
        """The keys of a family that has experts."""
        return {
            "num_local_experts": self.keys.size("expert_count"),
            "num_experts_per_tok": self.keys.size("expert_used_count"),
        }

    def joins(self, layer: int) -> Joins:
        heads, kv_heads, dim = self.heads()
        return joined_qkv(heads * dim, kv_heads * dim)

    def heads(self) -> tuple[int, int, int]:
        """Those of queries, those of keys, and the width of each."""
        keys = self.keys
        heads = keys.size("attention.head_count")
        dim = keys.size("attention.key_length", keys.size("embedding_length") // heads)
        return heads, keys.size("attention.head_count_kv", heads), dim


class GqaTranslation(HeadsTranslation):
    """For one that has no windows, and turns whole heads."""

    def config(self) -> dict[str, Any]:
        keys, (_, _, dim) = self.keys, self.heads()
        keys.only("rope.dimension_count", dim, reason=f"RoPE must turn a whole head of {dim}")
        keys.only("attention.sliding_window", 0, reason="windows are not supported in this family")
        return super().config() | {"intermediate_size": keys.size("feed_forward_length")}
