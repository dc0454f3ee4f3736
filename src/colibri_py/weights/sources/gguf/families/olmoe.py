"""OLMoE. The converter drops `norm_topk_prob` and `clip_qkv`, which no release sets."""

from typing import Any

from colibri_py.weights.sources.gguf.families.gqa import GqaTranslation


class Olmoe(GqaTranslation):
    model_type = "olmoe"

    def config(self) -> dict[str, Any]:
        own = {
            "norm_topk_prob": self.keys.get("expert_weights_norm", False),
            "clip_qkv": self.keys.number("attention.clamp_kqv", 0) or None,
        }
        return super().config() | self.routing() | own
