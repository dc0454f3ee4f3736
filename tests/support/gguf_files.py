"""Write a tiny checkpoint as llama.cpp's converter would, with tensors of any type.

A family is a subclass of `Converter`, which need not be in this file.
"""

import json
import re
import shutil
import zlib

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import save_file

from tests.reference.formats import decode_bf16
from tests.reference.weights import read_safetensors

# Where a block has its halves that scale the rest. IQ1_M spreads its own over four words.
_SCALES_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def encoded(values, kind, seed=0):
    """Rows of blocks. Where `gguf` has no quantizer they are random, with the values' spread."""
    try:
        return gguf.quantize(values, kind)
    except NotImplementedError:
        return random_blocks(values.shape, kind, float(values.std()), seed)


def random_blocks(shape, kind, spread, seed=0):
    cols, size = gguf.GGML_QUANT_SIZES[kind]
    rng = np.random.default_rng(seed)
    blocks = rng.integers(0, 256, (int(np.prod(shape)) // cols, size), np.uint8)
    halves = blocks.view(np.uint16)

    def set_scales(scales):
        bits = scales.astype(np.float16).view(np.uint16)
        if kind == Type.IQ1_M:
            nibbles = bits[:, None] >> np.arange(0, 16, 4, dtype=np.uint16) & 15
            halves[:, -4:] = halves[:, -4:] & 0x0FFF | nibbles << 12
        else:
            for offset in _SCALES_AT.get(kind.name, (0,)):
                halves[:, offset // 2] = bits

    scales = rng.uniform(0.5, 1, len(blocks)) * rng.choice([-1, 1], len(blocks))
    set_scales(scales)
    set_scales(scales * spread / gguf.dequantize(blocks[:64], kind).std())
    return blocks.reshape(*shape[:-1], -1)


def write_file(path, architecture, metadata, tensors, *, tensors_per_part=0):
    """`tensors` maps names to (type, rows of blocks). Returns the path of the first part."""
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part)
    for key, value in metadata.items():
        if isinstance(value, list):
            writer.add_array(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (kind, blocks) in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(blocks).view(np.uint8), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


class Converter:
    """Holds a checkpoint, whose matrices it quantizes. `write_twin` saves what they became.

    Args:
        types: A type's name, or a function from a matrix's name in the GGUF file to one. A row
            that does not hold whole blocks of it is Q8_0, or else F32, as are vectors and routers.

    Attributes:
        weights: The checkpoint's, as float32.
        metadata, tensors: What `write` writes. A test may change them first.
    """

    architecture = ""
    permutes = False

    def __init__(self, folder, types="F32", *, fuse_experts=False):
        self.folder = folder
        self.config = json.loads((folder / "config.json").read_text())
        self.config |= self.config.get("text_config", {})
        self.weights = {
            name: (decode_bf16(stored) if stored.dtype == np.uint16 else stored).astype(np.float32)
            for shard in sorted(folder.glob("*.safetensors"))
            for name, stored in read_safetensors(shard)[0].items()
        }
        self._types = types if callable(types) else lambda name: types
        self._fuse_experts = fuse_experts
        self.tensors = {}
        self.metadata = {f"{self.architecture}.{key}": value for key, value in self.keys().items()}
        self.metadata["tokenizer.ggml.eos_token_id"] = self.config.get("eos_token_id")
        self.convert()

    def write(self, path, **options):
        return write_file(path, self.architecture, self.metadata, self.tensors, **options)

    def write_twin(self, folder):
        """The checkpoint again, in float32, with the values that the GGUF file stands for."""
        shutil.copytree(self.folder, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
        tensors = {name: np.ascontiguousarray(values) for name, values in self.weights.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    def add(self, name, values):
        """Store a tensor of the file, and return the values that it then stands for."""
        kind = Type.F32
        if values.ndim > 1 and "ffn_gate_inp" not in name:
            choices = Type[self._types(name)], Type.Q8_0, Type.F32
            kind = next(k for k in choices if values.shape[-1] % gguf.GGML_QUANT_SIZES[k][0] == 0)
        blocks = encoded(np.ascontiguousarray(values, np.float32), kind, zlib.crc32(name.encode()))
        self.tensors[name] = kind, blocks
        return gguf.dequantize(blocks, kind).reshape(values.shape)

    def add_views(self, name, views, shape=None):
        """Store views of `weights` end to end, and round them in place."""
        values = np.stack(views)
        rounded = self.add(name, values.reshape(shape or values.shape)).reshape(values.shape)
        for view, new in zip(views, rounded, strict=True):
            view[...] = new

    def keys(self):
        """The metadata, without the architecture in front."""
        config, rope = self.config, self.rope
        keys = {
            "block_count": config["num_hidden_layers"],
            "context_length": config.get("max_position_embeddings", 4096),
            "embedding_length": config["hidden_size"],
            "feed_forward_length": config.get("intermediate_size"),
            "attention.head_count": config["num_attention_heads"],
            "attention.head_count_kv": config.get("num_key_value_heads"),
            "attention.key_length": config.get("head_dim"),
            "attention.value_length": config.get("head_dim"),
            "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
            "rope.freq_base": rope.get("rope_theta"),
            "expert_count": config.get("num_local_experts", config.get("num_experts")),
            "expert_used_count": config.get("num_experts_per_tok"),
            "expert_feed_forward_length": config.get("moe_intermediate_size"),
        }
        if rope.get("rope_type") in ("linear", "yarn"):
            keys["rope.scaling.type"] = rope["rope_type"]
            keys["rope.scaling.factor"] = rope["factor"]
            trained = rope.get("original_max_position_embeddings")
            keys["rope.scaling.original_context_length"] = trained
        return keys

    @property
    def rope(self):
        section = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        return {"rope_theta": self.config.get("rope_theta"), **section}

    @property
    def head_dim(self):
        config = self.config
        return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]

    def convert(self):
        """Names come from the `gguf` package's table, and so owe nothing to colibri's."""
        numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
        layers = self.config["num_hidden_layers"]
        names = gguf.get_tensor_name_map(numbers[self.architecture], layers)
        for name, values in self.weights.items():
            if re.search(r"\.experts\.|(input|output)_linear", name):
                continue
            view = values
            if self.permutes and re.search("[qk]_proj", name):
                view = values.reshape(-1, 2, self.head_dim // 2, *values.shape[1:]).swapaxes(1, 2)
            stored = names.get_name(name, (".weight", ".bias")) or name.replace(
                "model.layers", "blk"
            ).replace("mlp.", "ffn_").replace("_proj", "")
            self.add_views(stored, [view], values.shape)
        for layer in range(layers):
            if stacks := self.expert_views(layer):
                self.add_experts(layer, *stacks)

    def expert_views(self, layer):
        """The gate, up and down matrices of each expert, if the layer has experts."""
        prefix, weights = f"model.layers.{layer}", self.weights
        if f"{prefix}.mlp.experts.0.up_proj.weight" not in weights:
            return None
        experts = range(self.metadata[f"{self.architecture}.expert_count"])
        return [
            [weights[f"{prefix}.mlp.experts.{expert}.{role}_proj.weight"] for expert in experts]
            for role in ("gate", "up", "down")
        ]

    def add_experts(self, layer, gates, ups, downs):
        name = f"blk.{layer}.ffn_{{}}_exps.weight".format
        self.add_views(name("down"), downs)
        if self._fuse_experts:
            pairs = [matrix for pair in zip(gates, ups, strict=True) for matrix in pair]
            self.add_views(name("gate_up"), pairs, (len(gates), -1, gates[0].shape[1]))
        else:
            self.add_views(name("gate"), gates)
            self.add_views(name("up"), ups)


class Llama(Converter):
    architecture = "llama"
    permutes = True

    def keys(self):
        own = {"vocab_size": self.config["vocab_size"], "rope.dimension_count": self.head_dim}
        return super().keys() | own

    def convert(self):
        super().convert()
        if (rope := self.rope).get("rope_type") == "llama3":
            radians = rope["rope_theta"] ** -(np.arange(0, self.head_dim, 2) / self.head_dim)
            turns = rope["original_max_position_embeddings"] * radians / (2 * np.pi)
            bounds = rope["low_freq_factor"], rope["high_freq_factor"]
            self.add("rope_freqs.weight", 1 / np.interp(turns, bounds, (1 / rope["factor"], 1)))


class Granite(Llama):
    architecture = "granite"

    def keys(self):
        return super().keys() | {
            "attention.scale": self.config["attention_multiplier"],
            "embedding_scale": self.config["embedding_multiplier"],
            "residual_scale": self.config["residual_multiplier"],
            "logit_scale": self.config["logits_scaling"],
        }


class GraniteMoe(Granite):
    architecture = "granitemoe"

    def expert_views(self, layer):
        name = f"model.layers.{layer}.block_sparse_moe.{{}}_linear.weight".format
        stacks = *np.split(self.weights[name("input")], 2, axis=1), self.weights[name("output")]
        return [list(stack) for stack in stacks]


class Olmoe(Converter):
    architecture = "olmoe"

    def keys(self):
        return super().keys() | {"attention.clamp_kqv": self.config.get("clip_qkv")}


class Qwen3(Converter):
    architecture = "qwen3"


class Qwen3Moe(Converter):
    architecture = "qwen3moe"
