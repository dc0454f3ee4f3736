"""The metadata that describes a model, with errors in the file's own terms."""

import math
import reprlib
from typing import Any

import numpy as np

from colibri_py.errors import CheckpointError
from colibri_py.weights.sources.gguf.header import Header

_MOST_ITEMS = 4096  # of an array that describes layers
_MOST_COUNT = 2**31 - 1


class Keys:
    """A key is given without its architecture: "block_count" is "llama.block_count"."""

    def __init__(self, header: Header, architecture: str) -> None:
        self._header = header
        self._architecture = architecture

    def __contains__(self, key: str) -> bool:
        return f"{self._architecture}.{key}" in self._header.metadata

    def get(self, key: str, default: Any = None) -> Any:
        """As JSON would have it, and so unchecked. An array is a list."""
        value = self._header.metadata.get(f"{self._architecture}.{key}", default)
        if not isinstance(value, np.ndarray | list):
            return _as_written(value)
        if len(value) > _MOST_ITEMS:
            raise self._error(key, f"{len(value):,} items long", f"the limit is {_MOST_ITEMS:,}")
        if isinstance(value, list) and not all(np.isscalar(item) for item in value):
            raise self._error(key, "an array of arrays", "need single values")
        return [*map(_as_written, value.tolist() if isinstance(value, np.ndarray) else value)]

    def count(self, key: str, default: int | None = None) -> int:
        """A whole number. If it is given by layer, all layers must agree."""
        value = self.get(key, default)
        values = self._counts(key, value if isinstance(value, list) else [value])
        if len(set(values)) != 1:
            raise self.refuse(key, "all layers must have the same")
        return values[0]

    def size(self, key: str, default: int | None = None) -> int:
        """A count that is not 0."""
        if not (size := self.count(key, default)):
            raise self.refuse(key, "need at least 1")
        return size

    def by_layer(self, key: str, layers: int, default: int | None = None) -> list[int]:
        """A count or a flag for each layer, whether the file has one for all or an array."""
        value = self.get(key, default)
        values = self._counts(key, value if isinstance(value, list) else [value] * layers)
        if len(values) < layers:
            raise self.refuse(key, f"need a value for each of the {layers} layers")
        return values[:layers]

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not math.isfinite(value):
            raise self.refuse(key, "need a finite number")
        return float(value)

    def only(self, key: str, *supported: object, reason: str) -> None:
        """For a key whose other values ask for mathematics that we do not have."""
        if key in self and self.get(key) not in supported:
            raise self.refuse(key, reason)

    def refuse(self, key: str, reason: str) -> CheckpointError:
        return self._error(key, reprlib.repr(self.get(key)) if key in self else "missing", reason)

    def _counts(self, key: str, values: list[Any]) -> list[int]:
        if not all(isinstance(value, int) and 0 <= value <= _MOST_COUNT for value in values):
            raise self.refuse(key, "need a whole number below 2^31")
        return [*map(int, values)]

    def _error(self, key: str, shown: str, reason: str) -> CheckpointError:
        name = f"{self._architecture}.{key}"
        return CheckpointError(f"{self._header.path}: {name} is {shown}: {reason}")


def _as_written(value: Any) -> Any:
    """A config's 0.22 is stored as the nearest float32, whose shortest spelling is 0.22 again."""
    if isinstance(value, float) and abs(value) < 3e38 and float(np.float32(value)) == value:
        return float(str(np.float32(value)))
    return value
