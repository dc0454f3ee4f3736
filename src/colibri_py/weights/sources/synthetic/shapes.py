"""A model that has a config, and random numbers for weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from colibri_py.runtime.checks import check_integer
from colibri_py.weights.config import Config


@dataclass(frozen=True)
class Synthetic:
    """A model that `load_engine` takes in place of a folder.

    Attributes:
        layers: How many of the real model's layers it has, from the first on.
        experts: Routed experts in each layer, of which a token uses `top_k`.
        expert_shape: The rows and columns of an expert's gate matrix.
        other_keys: Its config, but for the counts of layers and experts.
        pool_groups: How many groups of 32 random values its weights are cut from. A prime, so
            that a matrix needs more rows than this before one repeats.
        expert_file: Where its experts are read from, if they can be streamed.
    """

    name: str
    layers: int
    experts: int
    top_k: int
    expert_shape: tuple[int, int]
    other_keys: Mapping[str, object]
    pool_groups: int
    expert_file: Path | None = None

    def __post_init__(self) -> None:
        check_integer("layers", self.layers, minimum=1)
        check_integer("experts", self.experts, minimum=self.top_k)

    def config(self) -> Config:
        counts = {"num_hidden_layers": self.layers, "num_experts": self.experts}
        return Config(Path(self.name), [{**self.other_keys, **counts}])
