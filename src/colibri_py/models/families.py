"""The families that colibri runs, by the `model_type` of their config."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from colibri_py.errors import CheckpointError
from colibri_py.models.glm import Glm
from colibri_py.models.granite import GraniteMoe
from colibri_py.models.kimi_k3 import KimiK3
from colibri_py.models.kimi_k31 import KimiK31
from colibri_py.models.kimi_linear import KimiLinear
from colibri_py.models.olmoe import Olmoe
from colibri_py.nn.layers import Vocabulary
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config import Config
from colibri_py.weights.manifest import Manifest
from colibri_py.weights.source import Source


class Network(Protocol):
    vocabulary: Vocabulary
    dense_limit: int | None  # if it needs an indexer and has none, the most tokens it gets right

    def forward(self, g: Graph, ids: Tensor) -> Tensor:
        """Record the pass over `ids` [rows, 1], and return the logits of `g.outputs`."""


class Architecture(NamedTuple):
    """A model without its values. It serves any bits, backend and context."""

    network: Network
    manifest: Manifest
    vocab_size: int
    context_limit: int | None  # if the config states one


Family = Callable[[Config, Weights], Network]

FAMILIES: dict[str, Family] = {
    "glm_moe_dsa": Glm,
    "granitemoe": GraniteMoe,
    "kimi_k3": KimiK3,
    "kimi_k31": KimiK31,
    "kimi_linear": KimiLinear,
    "olmoe": Olmoe,
}


def family_of(config: Config) -> Family:
    model_type = config.model_type
    if model_type not in FAMILIES:
        raise CheckpointError(
            f"{config.path}: unknown model type {model_type!r}; colibri runs {', '.join(FAMILIES)}"
        )
    # transformers obeys these two in every family.
    if not config.flag("is_causal", True):
        raise config.refuse("is_causal", "only causal attention is supported")
    if config.is_filled("per_layer_config"):
        raise config.refuse("per_layer_config", "settings for single layers are not supported")
    return FAMILIES[model_type]


def build(source: Source) -> Architecture:
    """The one time in a load that a family's code asks for its weights."""
    config, weights = source.config, Weights(source)
    network = family_of(config)(config, weights)
    limit = config.size("max_position_embeddings", 0) or None
    return Architecture(network, weights.manifest, network.vocabulary.size, limit)
