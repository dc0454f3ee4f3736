"""What llama.cpp's converter does to the families that it changes most, for tiny checkpoints."""

import re
from typing import ClassVar

import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.reference.formats import decode_mxfp4
from tests.support.gguf_files import Converter

_TOP = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
_ROLES = "gate", "up", "down"
_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    **{f"mlp.{role}_proj": f"ffn_{role}" for role in _ROLES},
    **{name: f"nextn.{name}" for name in ("eh_proj", "enorm", "hnorm")},
    "shared_head.norm": "nextn.shared_head_norm",
}
_QWEN_HEAD = {
    "layers.0.": "",
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}


class _Tabled(Converter):
    """Names come from tables, since the `gguf` package lacks the newest families.

    Args:
        fuse_qkv: As the converter's option of that name does.
    """

    names: ClassVar[dict[str, str]] = _LAYER

    def __init__(self, *arguments, fuse_qkv=False, **options):
        self._fuse_qkv = fuse_qkv
        super().__init__(*arguments, **options)

    def convert(self):
        for name in [name for name in self.weights if name.endswith("_packed")]:
            name = name.removesuffix("_packed")
            planes = (self.weights.pop(f"{name}_{x}").astype(np.uint8) for x in ("packed", "scale"))
            self.weights[name] = decode_mxfp4(*planes).astype(np.float32)
        # The arrays are those of `weights`, so that rounding them in place reaches the twin.
        self.text = {
            self.text_name(name): values
            for name, values in self.weights.items()
            if not re.search("visual|vision", name)
        }
        for name, values in self.text.items():
            if ".experts." not in name:
                match = re.fullmatch(r"layers\.(\d+)\.(.*)", name)
                layer, name = (int(match[1]), match[2]) if match else (None, name)
                self.store(layer, name, values)
        layers = self.config["num_hidden_layers"]
        if f"layers.{layers}.eh_proj.weight" in self.text:
            layers += 1
            self.metadata[f"{self.architecture}.block_count"] = layers
            self.metadata[f"{self.architecture}.nextn_predict_layers"] = 1
        for layer in range(layers):
            if stacks := self.expert_views(layer):
                self.add_experts(layer, *stacks)
            if self._fuse_qkv:
                self.join(layer, "attn_qkv", "attn_q", "attn_k", "attn_v")

    def text_name(self, name):
        """Qwen's prediction head becomes one more layer, as GLM's is."""
        layer = f"layers.{self.config['num_hidden_layers']}."
        for own, general in _QWEN_HEAD.items():
            name = name.replace(f"mtp.{own}", layer + general)
        return re.sub(r"^((language_)?model\.)+", "", name)

    def stored_name(self, layer, name):
        prefix, names = ("", _TOP) if layer is None else (f"blk.{layer}.", self.names)
        module, _, suffix = name.rpartition(".")
        return prefix + (names.get(name) or f"{names[module]}.{suffix}")

    def store(self, layer, name, values):
        stored = self.stored_name(layer, name)
        if name.endswith("A_log"):
            self.add(stored, -np.exp(values.ravel()))
        else:
            self.add_views(stored, [values], values.shape)

    def join(self, layer, joined, *pieces):
        for suffix in "weight", "bias":
            names = [f"blk.{layer}.{piece}.{suffix}" for piece in pieces]
            found = [self.tensors[name][0] for name in names if name in self.tensors]
            if len(found) == len(names) and len(set(found)) == 1:
                kinds, blocks = zip(*map(self.tensors.pop, names), strict=True)
                self.tensors[f"blk.{layer}.{joined}.{suffix}"] = kinds[0], np.concatenate(blocks)

    def stacked_views(self, name):
        if f"{name}.gate_up_proj" not in self.text:
            return None
        gates, ups = np.split(self.text[f"{name}.gate_up_proj"], 2, axis=1)
        return list(gates), list(ups), list(self.text[f"{name}.down_proj"])

    def separate_views(self, name, roles):
        if f"{name}.0.{roles[0]}.weight" not in self.text:
            return None
        experts = range(self.metadata[f"{self.architecture}.expert_count"])
        return [[self.text[f"{name}.{n}.{role}.weight"] for n in experts] for role in roles]


class Qwen35Moe(_Tabled):
    architecture = "qwen35moe"
    names: ClassVar = _LAYER | {
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "mlp.gate": "ffn_gate_inp",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        **{f"mlp.shared_expert.{role}_proj": f"ffn_{role}_shexp" for role in _ROLES},
    }

    def keys(self):
        config = self.config
        heads, dim = config["linear_num_value_heads"], config["linear_value_head_dim"]
        return super().keys() | {
            "rope.dimension_count": int(self.head_dim * self.rope["partial_rotary_factor"]),
            "full_attention_interval": 4,
            "ssm.conv_kernel": config["linear_conv_kernel_dim"],
            "ssm.state_size": dim,
            "ssm.group_count": config["linear_num_key_heads"],
            "ssm.time_step_rank": heads,
            "ssm.inner_size": heads * dim,
            "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
        }

    def store(self, layer, name, values):
        is_linear = name.startswith("linear_attn.")
        if name.endswith("norm.weight"):
            self.add(self.stored_name(layer, name), values + (not is_linear))
        elif is_linear:
            turned = values.T if "out_proj" in name else values
            order = self._head_order(len(turned))
            turned[...] = turned[order]
            super().store(layer, name, values)
            turned[order] = turned.copy()
        else:
            super().store(layer, name, values)

    def _head_order(self, size):
        """Along an axis that ends with the value heads: each key's first, then each's second."""
        config = self.config
        heads = config["linear_num_value_heads"]
        width = 1 if size == heads else config["linear_value_head_dim"]
        front, back = np.split(np.arange(size), [size - heads * width])
        back = back.reshape(config["linear_num_key_heads"], -1, width).swapaxes(0, 1)
        return np.concatenate([front, back.ravel()])

    def expert_views(self, layer):
        return self.stacked_views(f"layers.{layer}.mlp.experts")


class Qwen35(Qwen35Moe):
    architecture = "qwen35"

    def convert(self):
        super().convert()
        for layer in range(self.config["num_hidden_layers"]):
            self.join(layer, "attn_qkv_gate", "attn_qkv", "attn_gate")
            self.join(layer, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")


class GptOss(_Tabled):
    """From a checkpoint whose experts are floats."""

    architecture = "gpt-oss"
    names: ClassVar = _LAYER | {
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
    }

    def keys(self):
        return super().keys() | {
            "attention.sliding_window": self.config["sliding_window"],
            "expert_feed_forward_length": self.config["intermediate_size"],
        }

    def expert_views(self, layer):
        name = f"layers.{layer}.mlp.experts.{{}}".format
        both = self.text[name("gate_up_proj_bias")]
        biases = both[:, ::2], both[:, 1::2], self.text[name("down_proj_bias")]
        for role, bias in zip(_ROLES, biases, strict=True):
            self.tensors[f"blk.{layer}.ffn_{role}_exps.bias"] = Type.F32, bias
        both, downs = (self.text[name(f"{x}_proj")].swapaxes(1, 2) for x in ("gate_up", "down"))
        return list(both[:, ::2]), list(both[:, 1::2]), list(downs)


class Gemma4(_Tabled):
    architecture = "gemma4"
    names: ClassVar = _LAYER | {
        "pre_feedforward_layernorm": "ffn_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        **{f"post_feedforward_layernorm{n}": f"post_ffw_norm{n}" for n in ("", "_1", "_2")},
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }

    def keys(self):
        config = self.config
        slides = [kind == "sliding_attention" for kind in config["layer_types"]]
        counts = config["num_key_value_heads"], config["num_global_key_value_heads"]
        return super().keys() | {
            "attention.head_count_kv": [counts[not each] for each in slides],
            "attention.key_length": config["global_head_dim"],
            "attention.value_length": config["global_head_dim"],
            "attention.key_length_swa": config["head_dim"],
            "attention.sliding_window": config["sliding_window"],
            "attention.sliding_window_pattern": slides,
            "rope.freq_base": self.rope["full_attention"]["rope_theta"],
            "rope.freq_base_swa": self.rope["sliding_attention"]["rope_theta"],
            "final_logit_softcapping": config["final_logit_softcapping"],
            "expert_used_count": config.get("top_k_experts"),
        }

    def convert(self):
        super().convert()
        pairs = self.config["global_head_dim"] // 2
        turning = pairs * self.rope["full_attention"]["partial_rotary_factor"]
        self.add("rope_freqs.weight", np.where(np.arange(pairs) < turning, 1, 1e30))

    def expert_views(self, layer):
        return self.stacked_views(f"layers.{layer}.experts")


def _moe_names(block):
    shared = {f"{block}.shared_experts.{role}_proj": f"ffn_{role}_shexp" for role in _ROLES}
    bias = {f"{block}.gate.e_score_correction_bias": "exp_probs_b.bias"}
    return shared | bias | {f"{block}.gate": "ffn_gate_inp"}


class _Mla(_Tabled):
    names: ClassVar = _LAYER | {
        "post_attention_layernorm": "ffn_norm",
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_b_proj": "attn_kv_b",
        "self_attn.indexer.wq_b": "indexer.attn_q_b",
        "self_attn.indexer.wk": "indexer.attn_k",
        "self_attn.indexer.k_norm": "indexer.k_norm",
        "self_attn.indexer.weights_proj": "indexer.proj",
    }

    def __init__(self, *arguments, part_maps=True, **options):
        self._part_maps = part_maps
        super().__init__(*arguments, **options)

    def keys(self):
        config = self.config
        return super().keys() | {
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": config["q_lora_rank"],
            "attention.kv_lora_rank": config["kv_lora_rank"],
            "attention.key_length_mla": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
            "attention.value_length_mla": config["v_head_dim"],
            "rope.dimension_count": config["qk_rope_head_dim"],
            "leading_dense_block_count": config["first_k_dense_replace"],
            "expert_weights_scale": config["routed_scaling_factor"],
        }

    def store(self, layer, name, values):
        if "kv_b_proj" in name and self._part_maps:
            by_head = values.reshape(self.config["num_attention_heads"], -1, values.shape[1])
            keys, maps = np.split(by_head, [self.config["qk_nope_head_dim"]], axis=1)
            self.add_views(f"blk.{layer}.attn_k_b.weight", list(keys.swapaxes(1, 2)))
            self.add_views(f"blk.{layer}.attn_v_b.weight", list(maps))
        else:
            super().store(layer, name, values)


class Glm(_Mla):
    architecture = "glm-dsa"
    names: ClassVar = _Mla.names | _moe_names("mlp")

    def keys(self):
        config = self.config
        return super().keys() | {
            "expert_count": config["n_routed_experts"],
            "expert_shared_count": config["n_shared_experts"],
            "expert_weights_norm": config["norm_topk_prob"],
            "attention.indexer.head_count": config["index_n_heads"],
            "attention.indexer.key_length": config["index_head_dim"],
            "attention.indexer.top_k": config["index_topk"],
            "attention.indexer.types": [kind == "full" for kind in config["indexer_types"]],
        }

    def expert_views(self, layer):
        return self.separate_views(f"layers.{layer}.mlp.experts", [f"{x}_proj" for x in _ROLES])


class KimiLinear(_Mla):
    architecture = "kimi-linear"
    names: ClassVar = {
        **_Mla.names,
        **_moe_names("block_sparse_moe"),
        **{f"self_attn.{x}_conv1d": f"ssm_conv1d_{x}" for x in "qkv"},
        **{f"self_attn.{x}_{y}_proj": f"ssm_{x}_{y}" for x in "fg" for y in "ab"},
        "self_attn.b_proj": "ssm_beta",
        "self_attn.dt_bias": "ssm_dt.bias",
        "self_attn.A_log": "ssm_a",
        "self_attn.o_norm": "ssm_norm",
    }

    def keys(self):
        config, linear = self.config, self.config["linear_attn_config"]
        numbers = range(1, config["num_hidden_layers"] + 1)
        return super().keys() | {
            "attention.head_count_kv": [int(n in linear["full_attn_layers"]) for n in numbers],
            "ssm.conv_kernel": linear["short_conv_kernel_size"],
            "kda.head_dim": linear["head_dim"],
            "kda.gate_lower_bound": linear.get("gate_lower_bound"),
            "expert_used_count": config["num_experts_per_token"],
            "expert_shared_count": config["num_shared_experts"],
        }

    def expert_views(self, layer):
        return self.separate_views(f"layers.{layer}.block_sparse_moe.experts", ("w1", "w3", "w2"))


class KimiK3(KimiLinear):
    architecture = "kimi-k3"
    names: ClassVar = KimiLinear.names | {
        "self_attn.g_proj": "ssm_g",
        "block_sparse_moe.routed_expert_down_proj": "ffn_routed_down",
        "block_sparse_moe.routed_expert_up_proj": "ffn_routed_up",
        "block_sparse_moe.routed_expert_norm": "ffn_routed_norm",
    }
    scores: ClassVar = {"self_attention": "attn", "mlp": "ffn", "output_attn": "output"}

    def keys(self):
        config = self.config
        return super().keys() | {
            "expert_weights_norm": config["moe_renormalize"],
            "expert_latent_length": config["routed_expert_hidden_size"],
            "activation.situ_beta": config["activation_situ_beta"],
            "activation.situ_linear_beta": config["activation_situ_linear_beta"],
            "attn_res.block_size": config["attn_res_block_size"],
        }

    def stored_name(self, layer, name):
        stored = super().stored_name(layer, name)
        is_mla = f"layers.{layer}.self_attn.kv_b_proj.weight" in self.text
        return stored.replace("ssm_g", "attn_gate") if is_mla else stored

    def store(self, layer, name, values):
        if name.endswith("_res_norm.weight"):
            ours, theirs = ("", "") if layer is None else (f"layers.{layer}.", f"blk.{layer}.")
            mixer = name.removesuffix("_res_norm.weight")
            scorer = values * self.text[f"{ours}{mixer}_res_proj.weight"][0]
            self.add(f"{theirs}{self.scores[mixer]}_res_score.weight", scorer)
        elif name.endswith("A_log"):
            super().store(layer, name, values[: self.config["num_attention_heads"]])
        elif not name.endswith("_res_proj.weight"):
            super().store(layer, name, values)


class KimiK31(KimiK3):
    architecture = "kimi-k31"

    def keys(self):
        dsa = self.config["dsa_config"]
        return super().keys() | {
            "attention.indexer.head_count": dsa["index_num_heads"],
            "attention.indexer.key_length": dsa["index_head_dim"],
            "attention.indexer.top_k": dsa["index_topk"],
        }
