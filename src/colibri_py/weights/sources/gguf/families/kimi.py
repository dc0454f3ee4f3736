"""Kimi Linear, K3 and K3.1. A layer with no key heads is one of KDA."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from colibri_py.weights.manifest import Array
from colibri_py.weights.sources.gguf.families.decay import log_rates
from colibri_py.weights.sources.gguf.families.joined import JoinedTranslation, Joins, joined_qkv
from colibri_py.weights.sources.gguf.families.mla import MlaTranslation, moe_names
from colibri_py.weights.sources.gguf.tensors import LazyFloats


class KimiLinear(MlaTranslation, JoinedTranslation):
    model_type = "kimi_linear"
    layer_names: ClassVar[Mapping[str, str]] = {
        **MlaTranslation.layer_names,
        **moe_names("block_sparse_moe"),
        **{f"self_attn.{part}_conv1d": f"ssm_conv1d_{part}" for part in "qkv"},
        **{f"self_attn.{part}_proj": f"ssm_{part}" for part in ("f_a", "f_b", "g_a", "g_b", "g")},
        "self_attn.b_proj": "ssm_beta",
        "self_attn.dt_bias": "ssm_dt.bias",
        "self_attn.A_log": "ssm_a",
        "self_attn.o_norm": "ssm_norm",
    }

    def config(self) -> dict[str, Any]:
        keys = self.keys
        return super().config() | {
            "mla_use_nope": True,
            "linear_attn_config": {
                "kda_layers": [layer + 1 for layer in self._layers_of(kda=True)],
                "num_heads": self._kda_heads(),
                "head_dim": keys.size("kda.head_dim"),
                "short_conv_kernel_size": keys.size("ssm.conv_kernel"),
                "gate_lower_bound": keys.get("kda.gate_lower_bound"),
            },
            "num_experts_per_token": keys.size("expert_used_count"),
            "num_shared_experts": keys.count("expert_shared_count"),
            "num_expert_group": keys.count("expert_group_count", 0) or 1,
            "moe_renormalize": keys.get("expert_weights_norm", True),
        }

    def joins(self, layer: int) -> Joins:
        inner = self._kda_heads() * self.keys.size("kda.head_dim")
        return joined_qkv(inner, inner) if layer in self._layers_of(kda=True) else {}

    def floats(self, array: Array) -> LazyFloats:
        return log_rates(self, array) if array.name.endswith(".A_log") else super().floats(array)

    def _layers_of(self, *, kda: bool) -> list[int]:
        key_heads = self.keys.by_layer("attention.head_count_kv", self.layers)
        return [layer for layer, count in enumerate(key_heads) if (count == 0) == kda]

    def _kda_heads(self) -> int:
        """No key has their number, which in every release is that of MLA's heads."""
        return self.rows_of("model.layers.0.self_attn.b_proj") or self.keys.size(
            "attention.head_count"
        )


class KimiK3(KimiLinear):
    model_type = "kimi_k3"
    top_names: ClassVar[Mapping[str, str]] = {
        **KimiLinear.top_names,
        "model.output_attn_res_proj": "output_res_score",
    }
    layer_names: ClassVar[Mapping[str, str]] = {
        **KimiLinear.layer_names,
        "self_attention_res_proj": "attn_res_score",
        "mlp_res_proj": "ffn_res_score",
        "block_sparse_moe.routed_expert_down_proj": "ffn_routed_down",
        "block_sparse_moe.routed_expert_up_proj": "ffn_routed_up",
        "block_sparse_moe.routed_expert_norm": "ffn_routed_norm",
    }

    def config(self) -> dict[str, Any]:
        keys, config = self.keys, super().config()
        config["linear_attn_config"]["use_full_rank_gate"] = True
        latent_layers = [f"blk.{layer}" for layer in self._layers_of(kda=False)]
        is_gated, is_present = (
            any(f"{layer}.{module}.weight" in self.tensors for layer in latent_layers)
            for module in ("attn_gate", "attn_output")
        )
        return config | {
            "mla_use_output_gate": is_gated or not is_present,  # as in the release
            "attn_res_block_size": keys.size("attn_res.block_size"),
            "routed_expert_hidden_size": keys.size("expert_latent_length"),
            "latent_moe_use_norm": True,
            "hidden_act": "situ",
            "activation_situ_beta": keys.number("activation.situ_beta"),
            "activation_situ_linear_beta": keys.number("activation.situ_linear_beta"),
        }

    def stored_name(self, name: str) -> str | None:
        """The gates of KDA and of MLA have one name in the release, and two here."""
        stored = super().stored_name(name)
        if (
            stored
            and ".ssm_g." in stored
            and int(stored.split(".")[1]) in self._layers_of(kda=False)
        ):
            return stored.replace("ssm_g", "attn_gate")
        return stored

    def floats(self, array: Array) -> LazyFloats:
        if array.name.endswith("_res_norm.weight"):  # which is multiplied into its projection
            return lambda: np.ones(array.shape, np.float32)
        return super().floats(array)


class KimiK31(KimiK3):
    model_type = "kimi_k31"

    def config(self) -> dict[str, Any]:
        keys, config = self.keys, super().config()
        reason = "the indexer's norm must have the epsilon of the others"
        keys.only("attention.layer_norm_epsilon", config["rms_norm_eps"], reason=reason)
        own = keys.by_layer("attention.indexer.types", self.layers, True)
        indexers = {
            "dsa_layers": [layer + 1 for layer in self._layers_of(kda=False) if own[layer]],
            "index_num_heads": keys.size("attention.indexer.head_count"),
            "index_head_dim": keys.size("attention.indexer.key_length"),
            "index_topk": keys.size("attention.indexer.top_k"),
        }
        return config | {"dsa_config": indexers}
