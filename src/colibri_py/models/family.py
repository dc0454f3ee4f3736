"""What the file of a family must define, under the name `FAMILY`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from colibri_py.models.chat_facts import ChatFacts
from colibri_py.nn.config import ModelConfig
from colibri_py.nn.layers import Vocabulary
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config import Config

_Schema = TypeVar("_Schema", bound=ModelConfig)


class Network(Protocol):
    vocabulary: Vocabulary
    dense_limit: int | None  # if it needs an indexer and has none, the most tokens it gets right

    def forward(self, g: Graph, ids: Tensor) -> Tensor:
        """Record the pass over `ids` [rows, 1], and return the logits of `g.outputs`."""


@dataclass(frozen=True)
class Family(Generic[_Schema]):
    """Defaults and other spellings of keys are those of transformers, if it has the family.

    Attributes:
        eos_token_id: It counts if none of the model's files has that key.
        stray_eos_token_id: An ordinary token, which transformers writes as a default when it saves.
        descendant: The type of a config that only bears this family's name, or else None.
    """

    schema: type[_Schema]
    network: Callable[[_Schema, Weights], Network]
    chat: ChatFacts
    eos_token_id: int | None = None
    stray_eos_token_id: int | None = None
    descendant: Callable[[Config], str | None] | None = None
