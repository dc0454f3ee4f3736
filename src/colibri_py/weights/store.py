"""Where a model's weights come from, and the usual answer: its files."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from colibri_py._native import Matrix, MatrixLayout, Reader, encode
from colibri_py.errors import CheckpointError, InputError
from colibri_py.runtime.backend import Backend
from colibri_py.weights.config import Config
from colibri_py.weights.dequantize import decoded
from colibri_py.weights.experts import ExpertGroup, ExpertParts, ExpertSource
from colibri_py.weights.loading import Loading
from colibri_py.weights.matrices import (
    FLOAT_FORMATS,
    Part,
    Precision,
    StoredMatrix,
    held_layout,
    is_mixed,
    same_format,
)
from colibri_py.weights.sources.container import CONFIG_KEY
from colibri_py.weights.sources.drives import open_reader
from colibri_py.weights.sources.lookup import find_matrix
from colibri_py.weights.sources.safetensors import StoredTensor
from colibri_py.weights.sources.shards import Checkpoint, require_floats
from colibri_py.weights.sources.upstream import Numbered

LazyFloats = Callable[[], NDArray[np.float32]]


class WeightStore(Protocol):
    """Every method checks shapes at once, and leaves the values for later.

    Attributes:
        name: What messages call the model.
        can_stream: Whether experts can be fetched when a token needs them.
        can_stream_trunk: Likewise for layers, which `fill` must then fill by reads alone.
    """

    name: str
    can_stream: bool
    can_stream_trunk: bool

    def has(self, name: str) -> bool: ...

    def matrix_layout(self, parts: Sequence[Part], bits: int, precision: Precision) -> MatrixLayout:
        """How to hold these parts, stacked."""

    def is_mixed(self, parts: Sequence[Part]) -> bool:
        """Whether the parts share no format, so that `fill` decodes them: not by reads alone."""

    def fill(self, part: Part, target: Matrix, loading: Loading) -> None: ...

    def fill_derived(
        self, part: Part, values: LazyFloats, target: Matrix, loading: Loading
    ) -> None:
        """`fill` for a matrix that no release has: `values` computes it, unless it was kept."""

    def open_reader(self) -> Reader:
        """An unbuffered reader that knows the store's drives and copies."""

    def floats(self, name: str, shape: tuple[int, ...]) -> LazyFloats: ...

    def leading_floats(self, name: str, count: int) -> LazyFloats: ...

    def rows_of(self, name: str) -> int: ...

    def experts(
        self, count: int, parts: Callable[[int], ExpertParts], bits: int
    ) -> ExpertGroup: ...


class _Overlay:
    def __init__(self, checkpoint: Checkpoint, prepared: Mapping[str, StoredTensor]) -> None:
        self._checkpoint = checkpoint
        self._prepared = prepared

    def __contains__(self, name: str) -> bool:
        return name in self._prepared or name in self._checkpoint

    def tensor(self, name: str, shape: Sequence[int] | None = None) -> StoredTensor:
        return self._prepared.get(name) or self._checkpoint.tensor(name, shape)

    def stamp(self, name: str) -> Numbered | None:
        return self._checkpoint.stamp(name)


class FileStore:
    """The `WeightStore` of a checkpoint.

    Args:
        prepared: Matrices already quantized from it, which are read in place of its own.
    """

    can_stream = True
    can_stream_trunk = True

    def __init__(
        self, checkpoint: Checkpoint, prepared: Mapping[str, StoredTensor] | None = None
    ) -> None:
        self.name = str(checkpoint.folder)
        self._checkpoint = checkpoint
        self._matrices = _Overlay(checkpoint, prepared) if prepared else checkpoint

    def has(self, name: str) -> bool:
        return name in self._matrices

    def matrix_layout(self, parts: Sequence[Part], bits: int, precision: Precision) -> MatrixLayout:
        return held_layout([find_matrix(self._matrices, part) for part in parts], bits, precision)

    def is_mixed(self, parts: Sequence[Part]) -> bool:
        return is_mixed([find_matrix(self._matrices, part) for part in parts])

    def fill(self, part: Part, target: Matrix, loading: Loading) -> None:
        stored = find_matrix(self._matrices, part)
        if stored.is_quantized and not same_format(stored.layout, target.layout):
            self._fill_computed(part, partial(decoded, stored), target, loading)
        else:
            loading.read(stored.transfers(target))

    def fill_derived(
        self, part: Part, values: LazyFloats, target: Matrix, loading: Loading
    ) -> None:
        if part.own_tensor in self._matrices:
            self.fill(part, target, loading)
        else:
            self._fill_computed(part, values, target, loading)

    def _fill_computed(
        self, part: Part, values: LazyFloats, target: Matrix, loading: Loading
    ) -> None:
        def write(backend: Backend) -> None:
            packed = MatrixLayout.packed(target.layout.format, part.rows, part.cols)
            floats = np.ascontiguousarray(values().reshape(part.rows, part.cols))
            encoded = np.zeros(packed.end, np.uint8)
            try:
                encode(floats, packed, encoded)
            except InputError as error:
                raise CheckpointError(f"{self.name}: {error}") from None
            backend.write_bytes(target.buffer, target.layout.codes, encoded)

        loading.write(write)

    def open_reader(self) -> Reader:
        return open_reader(self._checkpoint.files)

    def floats(self, name: str, shape: tuple[int, ...]) -> LazyFloats:
        if stored := self._quantized(name, shape):
            return partial(decoded, stored)
        require_floats(self._checkpoint.tensor(name, shape))
        checkpoint = self._checkpoint  # not `self`, which may keep the result and so the files open
        return lambda: checkpoint.floats(name, shape)

    def _quantized(self, name: str, shape: tuple[int, ...]) -> StoredMatrix | None:
        if len(shape) != 2 or self._checkpoint.tensor(name).dtype in FLOAT_FORMATS:
            return None
        return find_matrix(self._checkpoint, Part(name.removesuffix(".weight"), shape[0], shape[1]))

    def leading_floats(self, name: str, count: int) -> LazyFloats:
        tensor = self._checkpoint.tensor(name)
        require_floats(tensor)
        if math.prod(tensor.shape) < count:
            raise CheckpointError(f"{tensor.path}: tensor {name} has fewer than {count} values")
        checkpoint = self._checkpoint
        return lambda: checkpoint.floats(name).ravel()[:count]

    def rows_of(self, name: str) -> int:
        return next(iter(self._checkpoint.tensor(f"{name}.weight").shape), 0)

    def experts(self, count: int, parts: Callable[[int], ExpertParts], bits: int) -> ExpertGroup:
        return ExpertSource(self._matrices, count, parts, bits)


def converted_bits(config: Config, asked: int | None) -> int | None:
    """The bits that a container holds, which `asked` must not contradict; None for a release."""
    if not config.has(CONFIG_KEY):
        return None
    bits = config.section(CONFIG_KEY).size("bits")
    if asked not in (None, bits):
        raise InputError(
            f"{config.path.parent} was converted at {bits} bits and cannot give --bits {asked}: "
            "leave that out, or use the original model"
        )
    return bits


def describe_conversion(config: Config) -> str:
    """What follows a container's bits in a summary."""
    expert_format = config.section(CONFIG_KEY).size("expert_format", 0)
    return f" (as converted{f', experts in format {expert_format}' if expert_format else ''})"
