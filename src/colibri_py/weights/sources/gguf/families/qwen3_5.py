"""Qwen3.5, dense and with experts.

The converter reorders the value heads, even along the quantized rows of `out_proj`. That cannot be
undone, so the model is told to compute in the file's order.
"""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from colibri_py.weights.manifest import Array
from colibri_py.weights.sources.gguf.families.decay import log_rates
from colibri_py.weights.sources.gguf.families.gqa import HeadsTranslation
from colibri_py.weights.sources.gguf.families.joined import Joins, joined_qkv
from colibri_py.weights.sources.gguf.tensors import LazyFloats

_HEAD = re.compile(r"^mtp\.(layers\.0\.)?")


class _Hybrid(HeadsTranslation):
    layer_names: ClassVar[Mapping[str, str]] = {
        **HeadsTranslation.layer_names,
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
        "mlp.shared_expert.up_proj": "ffn_up_shexp",
        "mlp.shared_expert.down_proj": "ffn_down_shexp",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        # A prediction head's, which the converter makes one more layer
        "fc": "nextn.eh_proj",
        "pre_fc_norm_embedding": "nextn.enorm",
        "pre_fc_norm_hidden": "nextn.hnorm",
        "norm": "nextn.shared_head_norm",
    }

    def config(self) -> dict[str, Any]:
        keys, config = self.keys, super().config()
        key_heads, heads, dim = self._linear_heads()
        keys.only("ssm.inner_size", heads * dim, reason="values must be as wide as keys")
        if "attention.recurrent_layers" in keys:
            flags = keys.by_layer("attention.recurrent_layers", self.layers)
            config["layer_types"] = [f"{'linear' if f else 'full'}_attention" for f in flags]
        return config | {
            "partial_rotary_factor": keys.size("rope.dimension_count") / config["head_dim"],
            "full_attention_interval": keys.size("full_attention_interval", 4),
            "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
            "linear_key_head_dim": dim,
            "linear_value_head_dim": dim,
            "linear_num_key_heads": key_heads,
            "linear_num_value_heads": heads,
            "gguf_cyclic_keys": True,
            "mtp_num_hidden_layers": self.head_layers,
        }

    def stored_name(self, name: str) -> str | None:
        return super().stored_name(_HEAD.sub(f"model.layers.{self.layers}.", name))

    def joins(self, layer: int) -> Joins:
        heads, kv_heads, dim = self.heads()
        key_heads, value_heads, linear_dim = self._linear_heads()
        inner = value_heads * linear_dim
        return {
            **joined_qkv(2 * heads * dim, kv_heads * dim),  # each query has its gate
            "attn_qkv_gate": {"attn_qkv": 2 * key_heads * linear_dim + inner, "attn_gate": inner},
            "ssm_beta_alpha": {"ssm_beta": value_heads, "ssm_alpha": value_heads},
        }

    def floats(self, array: Array) -> LazyFloats:
        if array.name.endswith(".A_log"):
            return log_rates(self, array)
        stored = super().floats(array)
        if "norm" in array.name and ".linear_attn." not in array.name:
            return lambda: stored() - 1  # The converter has added what the model adds.
        return stored

    def _linear_heads(self) -> tuple[int, int, int]:
        """Those of keys, those of values, and the width of each."""
        size = self.keys.size
        return size("ssm.group_count"), size("ssm.time_step_rank"), size("ssm.state_size")


class Dense(_Hybrid):
    model_type = "qwen3_5_text"

    def config(self) -> dict[str, Any]:
        return super().config() | {"intermediate_size": self.keys.size("feed_forward_length")}


class Moe(_Hybrid):
    model_type = "qwen3_5_moe_text"

    def config(self) -> dict[str, Any]:
        size = self.keys.size
        return super().config() | {
            "num_experts": size("expert_count"),
            "num_experts_per_tok": size("expert_used_count"),
            "moe_intermediate_size": size("expert_feed_forward_length"),
            "shared_expert_intermediate_size": size("expert_shared_feed_forward_length"),
        }
