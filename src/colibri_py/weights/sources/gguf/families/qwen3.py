"""Qwen3, dense and with experts."""

from typing import Any

from colibri_py.weights.sources.gguf.families.gqa import GqaTranslation


class Qwen3(GqaTranslation):
    model_type = "qwen3"


class Qwen3Moe(GqaTranslation):
    model_type = "qwen3_moe"

    def config(self) -> dict[str, Any]:
        keys, config = self.keys, super().config() | self.routing()
        share = config["intermediate_size"] // config["num_experts_per_tok"]
        dense = [n for n in range(self.layers) if f"blk.{n}.ffn_down.weight" in self.tensors]
        return config | {
            "moe_intermediate_size": keys.size("expert_feed_forward_length", share),
            "norm_topk_prob": keys.get("expert_weights_norm", True),  # as in every release
            "mlp_only_layers": dense,
        }
