"""Where a matrix's bytes lie on disk, and the format that it is held in once loaded."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple, Protocol

from colibri_py._native import Format, Matrix, MatrixLayout, Transfer
from colibri_py.checkpoint.container import QUANTIZED_FORMATS
from colibri_py.checkpoint.safetensors import StoredTensor
from colibri_py.errors import CheckpointError

FLOAT_FORMATS = {"F32": Format.F32, "BF16": Format.BF16, "F16": Format.F16}
_STORED_FORMATS = FLOAT_FORMATS | QUANTIZED_FORMATS
_GROUP = 32  # columns for one scale, in MXFP4 and in our own formats
_PIECE_BYTES = 4 << 20  # read and quantized at once: this bounds the memory that loading takes


class Tensors(Protocol):
    """A `Checkpoint`, perhaps with prepared weights in front of its own."""

    def __contains__(self, name: str) -> bool: ...

    def tensor(self, name: str, shape: Sequence[int] | None = None) -> StoredTensor: ...


class Part(NamedTuple):
    """A matrix of the checkpoint, as a model asks for it.

    Attributes:
        name: The tensor's name without ".weight".
        within: The tensor's shape, if it holds more than this matrix.
        first_row: Where the matrix starts in such a tensor, taken as rows of `cols`.
    """

    name: str
    rows: int
    cols: int
    within: tuple[int, ...] | None = None
    first_row: int = 0

    @property
    def own_tensor(self) -> str:
        """The name of a tensor that holds just this matrix, as a container's do."""
        if self.within:
            return f"{self.name}.from_row_{self.first_row}.weight"
        return f"{self.name}.weight"


class Precision(Enum):
    """How far `bits` may reduce a matrix that is stored as floats."""

    ORDINARY = auto()
    SENSITIVE = auto()  # not below 8 bits
    FULL = auto()  # never quantized


class Extent(NamedTuple):
    path: Path
    offset: int
    size: int


class StoredMatrix(NamedTuple):
    name: str
    layout: MatrixLayout  # its offsets mean nothing here
    codes: Extent
    scales: Extent | None

    def planes(self, held: MatrixLayout) -> Iterator[tuple[Extent, int]]:
        """Each run of bytes with its offset in `held`, which has the same format."""
        yield self.codes, held.codes
        if self.scales:
            yield self.scales, held.scales

    def transfers(self, target: Matrix) -> Iterator[Transfer]:
        """The reads that fill `target`, converting if its format is another."""
        if target.layout.format == self.layout.format:
            for extent, offset in self.planes(target.layout):
                for start in range(0, extent.size, _PIECE_BYTES):
                    size = min(_PIECE_BYTES, extent.size - start)
                    source = extent.path, extent.offset + start
                    yield Transfer.copy(*source, size, target.buffer, offset + start)
            return
        row_bytes = self.layout.code_row_bytes
        step = max(1, _PIECE_BYTES // row_bytes)
        for first in range(0, self.layout.rows, step):
            rows = target.layout.row_range(first, min(step, self.layout.rows - first))
            source = self.codes.path, self.codes.offset + first * row_bytes
            piece = Matrix(target.buffer, rows)
            yield Transfer.convert(*source, self.layout.format, piece, self.name)


def find_matrix(checkpoint: Tensors, part: Part) -> StoredMatrix:
    """Each tensor's name and dtype decide its format; a config's word on that is not reliable."""
    if f"{part.name}.weight_packed" in checkpoint:
        return _find_mxfp4(checkpoint, part)
    if part.within and part.own_tensor in checkpoint:
        part = Part(part.own_tensor.removesuffix(".weight"), part.rows, part.cols)
    tensor = checkpoint.tensor(f"{part.name}.weight", part.within or (part.rows, part.cols))
    if tensor.dtype not in _STORED_FORMATS:
        raise CheckpointError(
            f"{tensor.path}: tensor {tensor.name} is {tensor.dtype}, but must be BF16, F16 or F32"
        )
    layout = MatrixLayout.packed(_STORED_FORMATS[tensor.dtype], part.rows, part.cols)
    offset = tensor.offset + part.first_row * layout.code_row_bytes
    codes = Extent(tensor.path, offset, part.rows * layout.code_row_bytes)
    scales = Extent(tensor.path, offset + layout.scales, part.rows * layout.scale_row_bytes)
    return StoredMatrix(tensor.name, layout, codes, scales if scales.size else None)


def _find_mxfp4(checkpoint: Tensors, part: Part) -> StoredMatrix:
    layout = MatrixLayout.packed(Format.MXFP4, part.rows, part.cols)
    extents = []
    for suffix, cols in ("packed", layout.code_row_bytes), ("scale", layout.scale_row_bytes):
        tensor = checkpoint.tensor(f"{part.name}.weight_{suffix}", (part.rows, cols))
        if tensor.dtype not in ("U8", "F8_E8M0"):
            raise CheckpointError(
                f"{tensor.path}: tensor {tensor.name} is {tensor.dtype}, but MXFP4 needs U8"
            )
        extents.append(Extent(tensor.path, tensor.offset, tensor.nbytes))
    return StoredMatrix(part.name, layout, *extents)


def held_format(stored: Sequence[StoredMatrix], bits: int, precision: Precision) -> Format:
    """The one format for some matrices of equal width. Quantized ones are never re-encoded."""
    formats = {matrix.layout.format for matrix in stored}
    if formats.issubset(FLOAT_FORMATS.values()):
        as_stored = formats.pop() if len(formats) == 1 else Format.F32
        return format_for_floats(as_stored, stored[0].layout.cols, bits, precision)
    if len(formats) > 1:
        names = ", ".join(matrix.name for matrix in stored)
        raise CheckpointError(f"{stored[0].codes.path}: {names} must be stored in one format")
    return formats.pop()


def format_for_floats(stored: Format, cols: int, bits: int, precision: Precision) -> Format:
    if bits == 32:
        return Format.F32
    if bits == 16 or precision is Precision.FULL:
        return stored
    if cols % _GROUP:
        return Format.INT8_ROW
    return Format.Q4 if bits == 4 and precision is Precision.ORDINARY else Format.Q8
