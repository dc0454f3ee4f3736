"""A folder of safetensors files as a source: a release, a container or an MLX conversion."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from colibri_py._native import File, Reader
from colibri_py.errors import CheckpointError, InputError
from colibri_py.weights.config import Config
from colibri_py.weights.config_schema import ConfigSchema, Count, Section, Size, spelled
from colibri_py.weights.dequantize import decoded
from colibri_py.weights.experts import StoredExperts
from colibri_py.weights.manifest import Array, Entry, ExpertsEntry
from colibri_py.weights.matrices import FLOAT_FORMATS, Part, StoredMatrix
from colibri_py.weights.source import LazyFloats
from colibri_py.weights.sources.container import CONFIG_KEY
from colibri_py.weights.sources.drives import open_reader
from colibri_py.weights.sources.lookup import find_matrix
from colibri_py.weights.sources.mlx.names import array_place, parted, renamed
from colibri_py.weights.sources.mlx.tensors import array_tensor, is_raised
from colibri_py.weights.sources.open_files import read_floats
from colibri_py.weights.sources.safetensors import StoredTensor
from colibri_py.weights.sources.shards import Checkpoint, require_floats
from colibri_py.weights.sources.upstream import Numbered


class _Overlay:
    def __init__(self, checkpoint: Checkpoint, prepared: Mapping[str, StoredTensor]) -> None:
        self._checkpoint = checkpoint
        self._prepared = prepared
        self.wide_scales = checkpoint.wide_scales

    def __contains__(self, name: str) -> bool:
        return name in self._prepared or name in self._checkpoint

    def tensor(self, name: str, shape: Sequence[int] | None = None) -> StoredTensor:
        return self._prepared.get(name) or self._checkpoint.tensor(name, shape)

    def stamp(self, name: str) -> Numbered | None:
        return self._checkpoint.stamp(name)


class FolderSource:
    """The `Source` of a checkpoint.

    Args:
        prepared: Matrices already quantized from it, which are read in place of its own.
    """

    can_stream = True
    can_stream_trunk = True

    def __init__(
        self,
        config: Config,
        checkpoint: Checkpoint,
        prepared: Mapping[str, StoredTensor] | None = None,
    ) -> None:
        self.name = str(checkpoint.folder)
        self.config = config
        self.checkpoint = checkpoint
        self.path = checkpoint.folder
        self.files = checkpoint.files
        self._matrices = _Overlay(checkpoint, prepared) if prepared else checkpoint

    @property
    def head_files(self) -> list[File]:
        return self.checkpoint.head_files

    def with_prepared(self, prepared: Mapping[str, StoredTensor]) -> "FolderSource":
        return FolderSource(self.config, self.checkpoint, prepared)

    def has(self, name: str) -> bool:
        return name in self._matrices or renamed(name) in self._matrices

    def rows_of(self, name: str) -> int | None:
        stored = array_place(self.checkpoint, f"{name}.weight").name
        if stored not in self.checkpoint:
            return None
        return next(iter(self.checkpoint.tensor(stored).shape), 0)

    def find(self, part: Part, entry: Entry) -> StoredMatrix:
        return find_matrix(self._matrices, part)

    def find_array(self, array: Array) -> StoredTensor | StoredMatrix:
        """A matrix, if the array is stored quantized."""
        name, shape, leading = array
        if len(shape) == 2 and self.checkpoint.tensor(name).dtype not in FLOAT_FORMATS:
            part = Part(name.removesuffix(".weight"), shape[0], shape[1])
            return find_matrix(self.checkpoint, part)
        tensor = array_tensor(self.checkpoint, name, None if leading else shape)
        require_floats(tensor)
        if leading and math.prod(tensor.shape) < shape[0]:
            raise CheckpointError(f"{tensor.path}: tensor {name} has fewer than {shape[0]} values")
        return tensor

    def floats(self, array: Array) -> LazyFloats:
        parts = parted(self.checkpoint, array)
        reads = [partial(self._values, part, self.find_array(part)) for part in parts]
        if len(reads) == 1:
            return reads[0]
        return lambda: np.stack([read() for read in reads], axis=-1).reshape(array.shape)

    def _values(self, array: Array, stored: StoredTensor | StoredMatrix) -> NDArray[np.float32]:
        if isinstance(stored, StoredMatrix):
            return decoded(stored)
        values = read_floats(stored.file, stored.offset, stored.nbytes, stored.dtype)
        if is_raised(self.checkpoint, array.name):
            values -= 1
        return values[: array.shape[0]] if array.leading else values.reshape(array.shape)

    def experts(self, entry: ExpertsEntry, bits: int) -> StoredExperts:
        return StoredExperts(partial(find_matrix, self._matrices), entry.count, entry.parts, bits)

    def open_reader(self) -> Reader:
        return open_reader(self.checkpoint.files)


class _Conversion(Section):
    bits: Size
    expert_format: Count = 0


class _Container(ConfigSchema):
    conversion: Annotated[_Conversion, spelled(CONFIG_KEY)]


def converted_bits(config: Config, asked: int | None) -> int | None:
    """The bits that a container holds, which `asked` must not contradict; None for a release."""
    if not config.has(CONFIG_KEY):
        return None
    bits = _Container.of(config).conversion.bits
    if asked not in (None, bits):
        raise InputError(
            f"{config.path.parent} was converted at {bits} bits and cannot give --bits {asked}: "
            "leave that out, or use the original model"
        )
    return bits


def describe_conversion(config: Config) -> str:
    """What follows a container's bits in a summary."""
    expert_format = _Container.of(config).conversion.expert_format
    return f" (as converted{f', experts in format {expert_format}' if expert_format else ''})"
