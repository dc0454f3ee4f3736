"""Llama and Granite. The rows of their q and k are in the order in which RoPE pairs neighbours."""

from collections.abc import Mapping
from typing import Any, ClassVar

from colibri_py.weights.sources.gguf.families.gqa import GqaTranslation


class _Permuted(GqaTranslation):
    top_names: ClassVar[Mapping[str, str]] = {
        **GqaTranslation.top_names,
        "model.rope_divisors": "rope_freqs.weight",
    }

    def config(self) -> dict[str, Any]:
        return super().config() | {
            "gguf_rope_interleaved": True,
            "gguf_rope_divisors": "rope_freqs.weight" in self.tensors,
        }


class Llama(_Permuted):
    model_type = "llama"

    def config(self) -> dict[str, Any]:
        self.keys.only("expert_count", 0, reason="this is a Mixtral, which colibri does not run")
        return super().config()


class Granite(_Permuted):
    model_type = "granite"

    def config(self) -> dict[str, Any]:
        keys, config = self.keys, super().config()
        keys.only("rope.scaling.finetuned", True, reason="Granite without RoPE is not supported")
        # To llama.cpp, a scale of 0 is none.
        return config | {
            "attention_multiplier": keys.number("attention.scale", 0) or config["head_dim"] ** -0.5,
            "embedding_multiplier": keys.number("embedding_scale", 0) or 1.0,
            "residual_multiplier": keys.number("residual_scale", 0) or 1.0,
            "logits_scaling": keys.number("logit_scale"),
        }


class GraniteMoe(Granite):
    model_type = "granitemoe"
    layer_names: ClassVar[Mapping[str, str]] = {
        **Granite.layer_names,
        "block_sparse_moe.router.layer": "ffn_gate_inp",
    }

    def config(self) -> dict[str, Any]:
        return super().config() | self.routing()
