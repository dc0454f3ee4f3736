"""Gemma 4. A tensor of divisors, 1 or 1e30, says which pairs of a global layer's heads turn."""

from collections.abc import Mapping
from typing import Any, ClassVar

from colibri_py.weights.sources.gguf.families.joined import JoinedTranslation, Joins, joined_qkv


class Gemma4(JoinedTranslation):
    model_type = "gemma4_text"
    top_names: ClassVar[Mapping[str, str]] = {
        **JoinedTranslation.top_names,
        "model.rope_divisors": "rope_freqs.weight",
    }
    layer_names: ClassVar[Mapping[str, str]] = {
        **JoinedTranslation.layer_names,
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm": "post_ffw_norm",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }

    def config(self) -> dict[str, Any]:
        keys, slides = self.keys, self._slides()
        keys.only(
            "embedding_length_per_layer_input", 0, reason="per-layer inputs are not supported"
        )
        keys.only(
            "attention.shared_kv_layers", 0, reason="layers that share keys are not supported"
        )
        for kind in "", "_swa":
            dim = keys.size(f"attention.key_length{kind}")
            keys.only(f"rope.dimension_count{kind}", dim, reason=f"RoPE must span a head of {dim}")
        if slides[-1]:
            raise keys.refuse("attention.sliding_window_pattern", "the last layer must be global")
        global_values = (
            f"blk.{layer}.{module}.weight"
            for layer in range(self.layers)
            for module in ("attn_v", "attn_qkv")
            if not slides[layer]
        )
        config = super().config() | {
            "intermediate_size": keys.size("feed_forward_length"),
            "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
            "layer_types": [f"{'sliding' if each else 'full'}_attention" for each in slides],
            "sliding_window": keys.size("attention.sliding_window"),
            "num_attention_heads": keys.size("attention.head_count"),
            "per_layer_config": {
                str(layer): {"num_key_value_heads": count, "head_dim": dim}
                for layer, (count, dim) in enumerate(self._key_heads())
            },
            "attention_k_eq_v": not any(name in self.tensors for name in global_values),
            "rope_parameters": {
                "full_attention": self.rope_parameters(),
                "sliding_attention": {"rope_theta": keys.number("rope.freq_base_swa", 10000)},
            },
            "gguf_rope_divisors": True,
            "hidden_size_per_layer_input": 0,
        }
        if not keys.count("expert_count", 0):
            return config
        return config | {
            "enable_moe_block": True,
            "num_experts": keys.size("expert_count"),
            "top_k_experts": keys.size("expert_used_count"),
            "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        }

    def joins(self, layer: int) -> Joins:
        count, dim = self._key_heads()[layer]
        return joined_qkv(self.keys.size("attention.head_count") * dim, count * dim)

    def _slides(self) -> list[int]:
        return self.keys.by_layer("attention.sliding_window_pattern", self.layers)

    def _key_heads(self) -> list[tuple[int, int]]:
        """How many each layer has, and the width of each of its heads."""
        keys = self.keys
        dims = keys.size("attention.key_length"), keys.size("attention.key_length_swa")
        counts = keys.by_layer("attention.head_count_kv", self.layers)
        return [(n, dims[bool(slides)]) for n, slides in zip(counts, self._slides(), strict=True)]
