"""The tensors of a GGUF model, under the file's own names."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from colibri_py._native import File, MatrixLayout, WriteWatch
from colibri_py.errors import CheckpointError
from colibri_py.weights.dequantize import decoded
from colibri_py.weights.matrices import Extent, StoredMatrix
from colibri_py.weights.sources.copies import check_copy
from colibri_py.weights.sources.gguf.header import TensorInfo, read_header
from colibri_py.weights.sources.gguf.parts import (
    check_part,
    check_tensor_count,
    model_header,
    part_copies,
)
from colibri_py.weights.sources.open_files import (
    file_stamp,
    make_room_for,
    opened_stamp,
    read_floats,
)

LazyFloats = Callable[[], NDArray[np.float32]]


class GgufTensors:
    """Construction opens every part that it can. Shapes are slowest first, as NumPy has them.

    Args:
        dirs: More folders, which hold other parts or copies of parts.

    Attributes:
        files: Each part's copies, opened. The first is the one that its tensors name.
        problems: A line for each part that is missing, damaged or of another set.
        asked: The tensors that `matrix` or `floats` has been asked for.
    """

    def __init__(self, path: Path, dirs: Sequence[Path] = ()) -> None:
        self.path = path
        self.header = model_header(path)
        self.files: list[tuple[File, ...]] = []
        self.problems: list[str] = []
        self.asked: set[str] = set()
        self._table: dict[str, tuple[File, TensorInfo]] = {}
        copies, watch = part_copies(path, dirs), WriteWatch()
        make_room_for(sum(map(len, copies)), str(path))
        for number, paths in enumerate(copies):
            try:
                self._add_part(number, tuple(File(path, watch) for path in paths))
            except CheckpointError as error:
                self.problems.append(str(error))
        if not self.problems:
            check_tensor_count(self.header, len(self._table))

    def require_whole(self) -> None:
        count = len(self.problems)
        heading = [f"{count} parts of {self.path} cannot be used:"] if count > 1 else []
        if count:
            raise CheckpointError("\n  ".join(heading + self.problems))

    def __contains__(self, name: str) -> bool:
        return name in self._table

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._find(name)[1].shape

    def quantized_types(self) -> tuple[str, ...]:
        """The one with the most bytes first."""
        sizes: Counter[str] = Counter()
        for _, tensor in self._table.values():
            if tensor.type.block_cols > 1:
                sizes[tensor.type.name] += tensor.nbytes
        return tuple(name for name, _ in sizes.most_common())

    def matrix(self, name: str, shape: Sequence[int]) -> StoredMatrix:
        """A tensor that must have `shape`, as rows of its last axis."""
        file, tensor = self._shaped(name, shape)
        if shape[-1] % tensor.type.block_cols:
            raise self._misshapen(name, shape)
        layout = MatrixLayout.packed(tensor.type.format, math.prod(shape[:-1]), shape[-1])
        codes = Extent(file, tensor.offset, tensor.nbytes)
        return StoredMatrix(name, layout, codes, None, in_blocks=bool(layout.group))

    def floats(self, name: str, shape: Sequence[int]) -> LazyFloats:
        """What reads the values of a tensor of any type, which must have `shape`."""
        file, tensor = self._shaped(name, shape)
        if tensor.type.block_cols > 1:
            stored = self.matrix(name, tensor.shape)
            return lambda: decoded(stored).reshape(shape)
        place = file, tensor.offset, tensor.nbytes
        return lambda: read_floats(*place, tensor.type.name).reshape(shape)

    def _shaped(self, name: str, shape: Sequence[int]) -> tuple[File, TensorInfo]:
        """Converters add and drop axes of one, so those do not count."""
        self.asked.add(name)
        file, tensor = self._find(name)
        if [side for side in tensor.shape if side != 1] != [side for side in shape if side != 1]:
            raise self._misshapen(name, shape)
        return file, tensor

    def _misshapen(self, name: str, shape: Sequence[int]) -> CheckpointError:
        file, tensor = self._find(name)
        return CheckpointError(
            f"{file.path}: tensor {name} has shape {list(tensor.shape)}, "
            f"but the model's configuration needs {list(shape)}"
        )

    def _find(self, name: str) -> tuple[File, TensorInfo]:
        if name not in self._table:
            self.require_whole()
            raise CheckpointError(f"{self.path} has no tensor {name}")
        return self._table[name]

    def _add_part(self, number: int, files: tuple[File, ...]) -> None:
        file, *others = files
        header = read_header(file.path)
        if file_stamp(file.path) != opened_stamp(file):
            raise CheckpointError(f"{file.path} changed while it was being opened")
        check_part(self.header, header, number)
        for other in others:
            check_copy(file, other, header.size)
        for name, tensor in header.tensors.items():
            if name in self._table:
                earlier = self._table[name][0].path.name
                raise CheckpointError(f"{file.path} repeats tensor {name} of {earlier}")
            self._table[name] = file, tensor
        self.files.append(files)
