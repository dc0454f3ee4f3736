"""gpt-oss. The converter parts each expert's gate from its up, and drops `swiglu_limit`."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from colibri_py.weights.manifest import Array
from colibri_py.weights.sources.gguf.families.gqa import HeadsTranslation
from colibri_py.weights.sources.gguf.tensors import LazyFloats


class GptOss(HeadsTranslation):
    model_type = "gpt_oss"
    layer_names: ClassVar[Mapping[str, str]] = {
        **HeadsTranslation.layer_names,
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
        "mlp.experts.gate_proj_bias": "ffn_gate_exps.bias",
        "mlp.experts.up_proj_bias": "ffn_up_exps.bias",
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    }

    def config(self) -> dict[str, Any]:
        keys, config = self.keys, super().config() | self.routing()
        rope = config["rope_parameters"]
        keys.only("attention.sliding_window_pattern", 2, reason="every other layer has a window")
        keys.only("rope.freq_base_swa", rope["rope_theta"], reason="all layers have one RoPE")
        # Older files do not say, and no release truncates.
        rope["truncate"] = keys.get("rope.scaling.yarn_truncate", False)
        return config | {
            "sliding_window": keys.size("attention.sliding_window"),
            "intermediate_size": keys.size("expert_feed_forward_length"),
        }

    def floats(self, array: Array) -> LazyFloats:
        if not array.name.endswith(".gate_up_proj_bias"):
            return super().floats(array)
        count, both = array.shape
        gate, up = (
            self.floats(Array(array.name.replace("gate_up", role), (count, both // 2)))
            for role in ("gate", "up")
        )
        return lambda: np.stack([gate(), up()], axis=-1).reshape(array.shape)
