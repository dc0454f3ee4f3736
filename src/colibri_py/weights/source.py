"""What every way of storing a model answers. The ways themselves are in `sources/`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from colibri_py._native import File, Reader
from colibri_py.errors import CheckpointError
from colibri_py.weights.config import Config
from colibri_py.weights.experts import ExpertGroup
from colibri_py.weights.manifest import Array, Entry, ExpertsEntry, Formula
from colibri_py.weights.matrices import Part, Stored, StoredMatrix
from colibri_py.weights.sources.safetensors import StoredTensor

LazyFloats = Callable[[], NDArray[np.float32]]


class Source(Protocol):
    """Keys and names are those of Hugging Face's releases: a source with others translates.

    A look-up reads no weight. It raises CheckpointError for what is missing or misshapen.

    Attributes:
        name: What messages call the model.
        can_stream: Whether experts can be fetched when a token needs them.
        can_stream_trunk: Likewise for layers, whose matrices must then be filled by reads alone.
    """

    name: str
    config: Config
    can_stream: bool
    can_stream_trunk: bool

    def has(self, name: str) -> bool: ...

    def rows_of(self, name: str) -> int | None:
        """Of a matrix, if the source knows better than its config."""

    def find(self, part: Part, entry: Entry) -> Stored:
        """One part of `entry`."""

    def floats(self, array: Array) -> LazyFloats: ...

    def experts(self, entry: ExpertsEntry, bits: int) -> ExpertGroup: ...

    def open_reader(self) -> Reader:
        """An unbuffered reader that knows the source's drives and copies."""


@runtime_checkable
class FileSource(Source, Protocol):
    """A source whose weights lie in files."""

    @property
    def path(self) -> Path:
        """The model's folder, or its GGUF file."""

    @property
    def files(self) -> Sequence[Sequence[File]]:
        """The copies of each shard or part, opened."""

    @property
    def head_files(self) -> Sequence[File]:
        """Shards that hold only a prediction head."""

    def find(self, part: Part, entry: Entry) -> StoredMatrix: ...

    def with_prepared(self, prepared: Mapping[str, StoredTensor]) -> "FileSource":
        """The same, but these matrices, which were quantized from it, stand in for its own."""


def evaluate(formula: Formula, source: Source) -> NDArray[Any]:
    inputs = [source.floats(array)() for array in formula.inputs]
    for array, values in zip(formula.inputs, inputs, strict=True):
        if not np.isfinite(values).all():
            raise not_finite(source.name, array.name)
    return formula.compute(*inputs)


def not_finite(model: str, tensor: str) -> CheckpointError:
    return CheckpointError(f"{model}: tensor {tensor} has values that are not finite")
