"""Every tensor that a model reads at given bits, and the format in which it holds each."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from colibri_py._native import Matrix, MatrixLayout
from colibri_py.errors import CheckpointError, InputError
from colibri_py.files import unreadable
from colibri_py.models.families import family_of
from colibri_py.runtime.backend import Memory
from colibri_py.runtime.moe_block import Experts
from colibri_py.weights.builder import Room, Weights
from colibri_py.weights.config import Config
from colibri_py.weights.experts import ExpertGroup, ExpertParts
from colibri_py.weights.loading import Loading
from colibri_py.weights.matrices import (
    Part,
    Precision,
    StoredMatrix,
    held_layout,
    is_mixed,
)
from colibri_py.weights.sources.lookup import find_matrix
from colibri_py.weights.sources.open_files import FileStamp, opened_stamp
from colibri_py.weights.sources.safetensors import StoredTensor
from colibri_py.weights.sources.shards import Checkpoint
from colibri_py.weights.store import FileStore, LazyFloats


class HeldMatrix(NamedTuple):
    name: str  # of its tensor in a container
    layout: MatrixLayout
    source: StoredMatrix | LazyFloats

    @property
    def is_copy(self) -> bool:
        """Whether the source has this very format, so that nothing is quantized."""
        source = self.source
        return isinstance(source, StoredMatrix) and source.layout.format == self.layout.format


class Inventory(FileStore):
    """Builds the model on memory that is only counted, and notes what it asks for.

    Attributes:
        matrices: The trunk's, by name, in the order of use.
        tensors: Those that are read as plain floats, by name.
    """

    def __init__(self, config: Config, checkpoint: Checkpoint, bits: int) -> None:
        super().__init__(checkpoint)
        self.matrices: dict[str, HeldMatrix] = {}
        self.tensors: dict[str, StoredTensor] = {}
        self._decoded: list[StoredMatrix] = []  # quantized, but asked for as floats
        self._config = config
        self._bits = bits
        self._expert_layers: list[tuple[int, Callable[[int], ExpertParts]]] = []
        memory, loading = Memory(), Loading()

        def place_experts(group: ExpertGroup) -> Experts:
            return Experts(group.layout, memory.lasting_tensor(1, 2 * group.count), [], None)

        def place_in_layer(layer: int, size: int) -> Room:
            return Room(*memory.lasting(size), loading)

        weights = Weights(self, bits, memory, loading, place_experts, place_in_layer)
        try:
            family_of(config)(config, weights)
        except InputError as error:
            raise CheckpointError(f"{config.path} has sizes that cannot be run: {error}") from None

    def routed_experts(self, *, skip_copied_layers: bool = False) -> Iterator[list[HeldMatrix]]:
        """Each expert's matrices, in the order in which they are held."""
        for count, parts in self._expert_layers:
            if skip_copied_layers and all(matrix.is_copy for matrix in self._expert(parts(0))):
                continue
            for expert in range(count):
                yield self._expert(parts(expert))

    def first_experts(self) -> Iterator[list[HeldMatrix]]:
        """One for each layer, whose other experts must be held alike."""
        return (self._expert(parts(0)) for _, parts in self._expert_layers)

    def fingerprint(self, runs: Sequence[Sequence[HeldMatrix]], config_stamp: FileStamp) -> str:
        """Changes with the config, and with any file that `runs` or the plain tensors come from."""
        files = {tensor.file for tensor in self.tensors.values()}
        sources = [*self._decoded, *(matrix.source for run in runs for matrix in run)]
        for stored in sources:
            if isinstance(stored, StoredMatrix):
                files.update(extent.file for extent in (stored.codes, stored.scales) if extent)
        return digest(sorted([config_stamp, *map(opened_stamp, files)]))

    def matrix_layout(self, parts: Sequence[Part], bits: int, precision: Precision) -> MatrixLayout:
        stack = [find_matrix(self._checkpoint, part) for part in parts]
        held = held_layout(stack, bits, precision)
        for part, stored in zip(parts, stack, strict=True):
            # Mixed parts are kept as they are: as floats, they would be quantized on loading.
            self._note(part, stored.layout if is_mixed(stack) else held, stored)
        return held

    def fill_derived(
        self, part: Part, values: LazyFloats, target: Matrix, loading: Loading
    ) -> None:
        self._note(part, target.layout, values)

    def floats(self, name: str, shape: tuple[int, ...]) -> LazyFloats:
        if stored := self._quantized(name, shape):
            self._decoded.append(stored)
            self.matrices[name] = HeldMatrix(name, stored.layout, stored)
        else:
            self.tensors[name] = self._checkpoint.tensor(name)
        return super().floats(name, shape)

    def leading_floats(self, name: str, count: int) -> LazyFloats:
        self.tensors[name] = self._checkpoint.tensor(name)
        return super().leading_floats(name, count)

    def experts(self, count: int, parts: Callable[[int], ExpertParts], bits: int) -> ExpertGroup:
        self._expert_layers.append((count, parts))
        return super().experts(count, parts, bits)

    def _note(self, part: Part, held: MatrixLayout, source: StoredMatrix | LazyFloats) -> None:
        self.matrices[part.own_tensor] = _held(part, held, source)

    def _expert(self, parts: ExpertParts) -> list[HeldMatrix]:
        matrices = []
        for part in parts:
            stored = find_matrix(self._checkpoint, part)
            held = held_layout([stored], self._bits, Precision.ORDINARY)
            matrices.append(_held(part, held, stored))
        return matrices


def digest(value: object) -> str:
    """A short name for nested strings and numbers."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _held(part: Part, held: MatrixLayout, source: StoredMatrix | LazyFloats) -> HeldMatrix:
    layout = MatrixLayout.packed(held.format, part.rows, part.cols, held.group)
    return HeldMatrix(part.own_tensor, layout, source)


def file_stamp(path: Path) -> FileStamp:
    """Tools that copy a file may keep its mtime, but none can keep its ctime."""
    try:
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from None
    return path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns
