"""The keys of config.json that every family has. Each layer's own stand beside that layer."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar

from colibri_py.weights.config_schema import (
    EMPTY_IS_ABSENT,
    ConfigSchema,
    Kinds,
    LayerCount,
    Positions,
    Size,
    only,
)

NoBias = Annotated[bool, only(False, reason="biases are not supported")]


class ModelConfig(ConfigSchema):
    """A family inherits the schemas of its layers, and repeats each key that has a default."""

    norm_offset: ClassVar[float] = 0  # what the family adds to the weights of its norms

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: LayerCount
    rms_norm_eps: float
    max_position_embeddings: Positions | None = None
    tie_word_embeddings: bool = False
    layer_types: Kinds | None = None
    # transformers obeys these two in every family.
    is_causal: Annotated[bool, only(True, reason="only causal attention is supported")] = True
    per_layer_config: Annotated[
        Any, only(None, reason="settings for single layers are not supported"), EMPTY_IS_ABSENT
    ] = None

    @property
    def context_limit(self) -> int | None:
        return self.max_position_embeddings

    @property
    def is_tied(self) -> bool:
        """A multimodal model ties by its top level, and may be saved with false in text_config."""
        return self.tie_word_embeddings or self._file.levels[-1].get("tie_word_embeddings") is True

    @property
    def layer_indices(self) -> range:
        return range(self.num_hidden_layers)

    def layer_kinds(self, field: str, known: Collection[str]) -> list[str]:
        """A list that says what each layer is."""
        count = self.num_hidden_layers
        kinds: list[str] = getattr(self, field)[:count]
        if len(kinds) < count or not set(kinds) <= set(known):
            raise self.refuse(field, f"need each of the {count} layers as {' or '.join(known)}")
        return kinds
