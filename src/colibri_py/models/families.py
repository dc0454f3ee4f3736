"""The families that colibri runs, by the `model_type` of their config."""

from importlib import import_module
from typing import Any, NamedTuple

from colibri_py.errors import CheckpointError
from colibri_py.models.family import Family, Network
from colibri_py.nn.decoder import Decoder
from colibri_py.nn.head import Head
from colibri_py.weights.builder import Weights
from colibri_py.weights.config import Config
from colibri_py.weights.manifest import Manifest
from colibri_py.weights.problems import tensor_problems
from colibri_py.weights.source import Source
from colibri_py.weights.sources.gguf.source import GgufSource

# Each type's file in this package. Only the one that is used gets imported.
FAMILIES = {
    "gemma4": "gemma4",
    "gemma4_text": "gemma4",
    "glm_moe_dsa": "glm",
    "gpt_oss": "gpt_oss",
    "granite": "granite_dense",
    "granitemoe": "granite",
    "inkling_mm_model": "inkling",
    "inkling_text": "inkling",
    "kimi_k3": "kimi_k3",
    "kimi_k31": "kimi_k31",
    "kimi_linear": "kimi_linear",
    "llama": "llama",
    "olmoe": "olmoe",
    "qwen3": "qwen3",
    "qwen3_5": "qwen3_5",
    "qwen3_5_moe": "qwen3_5_moe",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "qwen3_5_text": "qwen3_5",
    "qwen3_moe": "qwen3_moe",
}


class Architecture(NamedTuple):
    """A model without its values. It serves any bits, backend and context."""

    model_type: str
    network: Network
    manifest: Manifest
    vocab_size: int
    context_limit: int | None  # if the config states one


def family_named(model_type: str) -> Family[Any]:
    family: Family[Any] = import_module(f"{__package__}.{FAMILIES[model_type]}").FAMILY
    return family


def family_of(config: Config) -> Family[Any]:
    return family_named(_true_type(config))


def build(source: Source) -> Architecture:
    """The one time in a load that a family's code asks for its weights."""
    model_type, weights = _true_type(source.config), Weights(source)
    family = family_named(model_type)
    config = family.schema.of(source.config)
    network = family.network(config, weights)
    if isinstance(source, GgufSource):
        source.refuse_unread(weights.manifest)
    return Architecture(
        model_type, network, weights.manifest, config.vocab_size, config.context_limit
    )


def stored_head(model: Architecture, source: Source) -> Head | None:
    """The model's prediction head, if the source has all of it."""
    head = model.network.head if isinstance(model.network, Decoder) else None
    # mlx-lm drops it. Other converters keep it, but nothing says whether they shifted its norms.
    if head is None or source.config.mlx_quantization():
        return None
    return None if tensor_problems(head.manifest, source) else head


def _true_type(config: Config) -> str:
    named = config.model_type
    if named not in FAMILIES:
        raise CheckpointError(
            f"{config.path}: unknown model type {named!r}; colibri runs {', '.join(FAMILIES)}"
        )
    descendant = family_named(named).descendant
    return (descendant and descendant(config)) or named
