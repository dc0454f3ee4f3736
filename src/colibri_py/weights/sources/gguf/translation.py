"""What llama.cpp's converter did to every family, undone. A family's own changes subclass this."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from colibri_py.errors import CheckpointError
from colibri_py.weights.manifest import Array, ExpertsEntry
from colibri_py.weights.matrices import Part, StoredMatrix
from colibri_py.weights.sources.gguf.keys import Keys
from colibri_py.weights.sources.gguf.tensors import GgufTensors, LazyFloats

_OUR_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_THEIR_LAYER = re.compile(r"blk\.(\d{1,9})\.")
_EXPERT = re.compile(r"\.experts\.(\d+)\.")
_MOST_LAYERS = 512
_YARN_KEYS = {
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}


class Translation:
    """Presents one GGUF model under the keys and names of its Hugging Face release.

    A table of names maps ours to the file's. An entry without ".weight" or ".bias" serves both.
    A tensor that the model never asks for is refused, unless `is_spare` says that it may be.

    `config` may be called while later parts of a split set are absent, so it should rely on
    the metadata wherever that can tell.

    Attributes:
        top_names: Of the tensors outside the layers.
        layer_names: Of those after "model.layers.N." and "blk.N.". Routed experts need none.
        layers: How many there are, without the `head_layers` of a prediction head.
    """

    model_type: ClassVar[str]
    top_names: ClassVar[Mapping[str, str]] = {
        "model.embed_tokens": "token_embd",
        "model.norm": "output_norm",
        "lm_head": "output",
    }
    layer_names: ClassVar[Mapping[str, str]] = {
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.o_proj": "attn_output",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
        "mlp.gate": "ffn_gate_inp",
    }

    def __init__(self, keys: Keys, tensors: GgufTensors) -> None:
        self.keys = keys
        self.tensors = tensors
        self.head_layers = keys.count("nextn_predict_layers", 0)
        self.layers = keys.size("block_count") - self.head_layers
        if not 0 < self.layers <= _MOST_LAYERS:
            raise keys.refuse("block_count", f"need from 1 to {_MOST_LAYERS} layers")

    def config(self) -> dict[str, Any]:
        """The values of config.json. These are the ones that every family has."""
        keys = self.keys
        return {
            "model_type": self.model_type,
            "vocab_size": self._vocab_size(),
            "hidden_size": keys.size("embedding_length"),
            "num_hidden_layers": self.layers,
            "max_position_embeddings": keys.size("context_length"),
            "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
            "is_causal": keys.get("attention.causal"),
            "tie_word_embeddings": True,  # A head that the file has is used all the same.
        }

    def rope_parameters(self) -> dict[str, Any]:
        keys = self.keys
        keys.only("rope.scaling.attn_factor", 1, reason="it is not supported")
        keys.only("rope.scaling.yarn_ext_factor", 1, -1, reason="it is not supported")
        keys.only("rope.scaling.yarn_log_multiplier", 0, reason="it is not supported")
        section: dict[str, Any] = {"rope_theta": keys.number("rope.freq_base", 10000)}
        kind = keys.get("rope.scaling.type", "linear")
        factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0))
        if kind not in ("none", "linear", "yarn"):
            raise keys.refuse("rope.scaling.type", "only linear and yarn scaling are supported")
        if kind == "none" or not factor:
            return section
        if kind == "yarn":
            section |= {ours: keys.get(f"rope.scaling.{key}") for ours, key in _YARN_KEYS.items()}
        return section | {"rope_type": kind, "factor": factor}

    def stored_name(self, name: str) -> str | None:
        """The file's name for one of ours, whether or not it has that tensor."""
        prefix, names = "", self.top_names
        if match := _OUR_LAYER.fullmatch(name):
            prefix, names, name = f"blk.{match[1]}.", self.layer_names, match[2]
        if name in names:
            return prefix + names[name]
        module, _, suffix = name.rpartition(".")
        return f"{prefix}{names[module]}.{suffix}" if module in names else None

    def has(self, name: str) -> bool:
        stored = self.stored_name(name)
        return stored is not None and stored in self.tensors

    def rows_of(self, name: str) -> int | None:
        name = f"{name}.weight"
        return self.tensors.shape(self.needed_name(name))[0] if self.has(name) else None

    def matrix(self, part: Part) -> StoredMatrix:
        """One of the trunk."""
        name = self.needed_name(f"{part.name}.weight")
        whole = self.tensors.matrix(name, part.within or (part.rows, part.cols))
        return whole.rows(part.first_row, part.rows, part.row_step) if part.within else whole

    def floats(self, array: Array) -> LazyFloats:
        return self.tensors.floats(self.needed_name(array.name), array.shape)

    def expert_matrix(self, entry: ExpertsEntry, part: Part) -> StoredMatrix:
        """However a release stores its experts, GGUF stacks each of their three matrices."""
        expert = _expert_of(part)
        parts = entry.parts(expert)
        role = parts._fields[parts.index(part)]
        name, fused = (f"blk.{entry.layer}.ffn_{kind}_exps.weight" for kind in (role, "gate_up"))
        if role != "down" and fused in self.tensors:
            stack = self.tensors.matrix(fused, (entry.count, 2 * part.rows, part.cols))
            return stack.rows((2 * expert + (role == "up")) * part.rows, part.rows)
        stack = self.tensors.matrix(name, (entry.count, part.rows, part.cols))
        return stack.rows(expert * part.rows, part.rows)

    def is_spare(self, stored_name: str) -> bool:
        """Whether results are right without this tensor, as they are without an MTP layer's."""
        match = _THEIR_LAYER.match(stored_name)
        return match is not None and self.layers <= int(match[1]) < self.keys.size("block_count")

    def needed_name(self, name: str) -> str:
        if (stored := self.stored_name(name)) is None:
            raise CheckpointError(f"{self.tensors.path} has no tensor for {name}")
        return stored

    def _vocab_size(self) -> int:
        if "token_embd.weight" not in self.tensors:
            tokens = self.tensors.header.metadata.get("tokenizer.ggml.tokens")
            if isinstance(tokens, list) or "vocab_size" in self.keys:
                return len(tokens) if isinstance(tokens, list) else self.keys.size("vocab_size")
        return self.tensors.shape("token_embd.weight")[0]


def _expert_of(part: Part) -> int:
    if part.within:
        return part.first_row // part.within[1]
    match = _EXPERT.search(part.name)
    assert match, part.name
    return int(match[1])
