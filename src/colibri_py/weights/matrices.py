"""Where a matrix's bytes lie on disk, and the format that it is held in once loaded."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Protocol

from colibri_py._native import File, Format, Matrix, MatrixLayout, Transfer
from colibri_py.errors import CheckpointError
from colibri_py.weights.loading import Loading
from colibri_py.weights.sources.safetensors import StoredTensor
from colibri_py.weights.sources.upstream import Numbered
from colibri_py.weights.sources.wide_scales import WideScales

FLOAT_FORMATS = {"F32": Format.F32, "BF16": Format.BF16, "F16": Format.F16}
_GROUP = 32  # columns for one scale, in MXFP4 and in our own formats
_PIECE_BYTES = 4 << 20  # read and quantized at once: this bounds the memory that loading takes


class Tensors(Protocol):
    """A `Checkpoint`, perhaps with prepared weights in front of its own."""

    wide_scales: WideScales

    def __contains__(self, name: str) -> bool: ...

    def tensor(self, name: str, shape: Sequence[int] | None = None) -> StoredTensor: ...

    def stamp(self, name: str) -> Numbered | None: ...


class Part(NamedTuple):
    """A matrix of the checkpoint, as a model asks for it.

    Attributes:
        name: The tensor's name without ".weight".
        within: The tensor's shape, if it holds more than this matrix.
        first_row: Where the matrix starts in such a tensor, taken as rows of `cols`.
        row_step: 2 if only every other row from there on belongs to it.
        transposed: If the tensor is of floats, its last two axes are the other way round than in
            `within`. Only for experts.
    """

    name: str
    rows: int
    cols: int
    within: tuple[int, ...] | None = None
    first_row: int = 0
    row_step: int = 1
    transposed: bool = False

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
    file: File
    offset: int
    size: int

    @property
    def path(self) -> Path:
        return self.file.path


class Stored(Protocol):
    """A matrix as a source has it. Only `fill` knows how its bytes lie there."""

    @property
    def layout(self) -> MatrixLayout:
        """Packed, and in the format that holds its values unchanged."""

    def fill(self, target: Matrix, loading: Loading) -> None:
        """Have it put into `target`, whose format may be another if this one is of floats."""


class BlockScales(NamedTuple):
    """Scales that 128 rows share on disk, as they do not in memory."""

    dtype: str
    wide: WideScales

    def as_f32(self, stored: Extent) -> tuple[File, int]:
        place = stored.file, stored.offset
        return place if self.dtype == "F32" else self.wide.place_of(*place)


class StoredMatrix(NamedTuple):
    """A `Stored` matrix whose codes and scales each lie within one run of a file.

    Attributes:
        narrow_bits: 2 or 3 if the codes on disk are narrower than the nibbles that hold them.
        row_step: 2 if its rows take turns with those of another matrix.
        column_bytes: If it lies transposed, how far each column is from the next. No read can
            bring such a matrix in.
        in_blocks: As in a GGUF file: `codes` holds the scales too, one in each block.
    """

    name: str
    layout: MatrixLayout
    codes: Extent
    scales: Extent | None
    narrow_bits: int = 0
    block_scales: BlockScales | None = None
    row_step: int = 1
    column_bytes: int = 0
    in_blocks: bool = False
    biases: Extent | None = None

    @property
    def is_verbatim(self) -> bool:
        """Whether its planes lie on disk as `layout` holds them."""
        rearranged = self.narrow_bits or self.block_scales or self.column_bytes or self.in_blocks
        return not rearranged and self.row_step == 1

    @property
    def code_row_bytes(self) -> int:
        """Of a row of `codes`, unless they are narrow."""
        return self.layout.code_row_bytes + self.in_blocks * self.layout.scale_row_bytes

    def rows(self, first: int, count: int, step: int = 1) -> "StoredMatrix":
        """Some of its rows, unless it has narrow codes, block scales or `column_bytes`."""
        first, step = first * self.row_step, step * self.row_step
        spanned = (count - 1) * step + 1

        def cut(plane: Extent, row_bytes: int) -> Extent:
            return Extent(plane.file, plane.offset + first * row_bytes, spanned * row_bytes)

        layout = self.layout
        return StoredMatrix(
            self.name,
            MatrixLayout.packed(layout.format, count, layout.cols, layout.group),
            cut(self.codes, self.code_row_bytes),
            cut(self.scales, layout.scale_row_bytes) if self.scales else None,
            row_step=step if count > 1 else 1,
            in_blocks=self.in_blocks,
            biases=cut(self.biases, layout.scale_row_bytes) if self.biases else None,
        )

    def planes(self, held: MatrixLayout) -> Iterator[tuple[Extent, int]]:
        """Each run of bytes with its offset in `held`, which has the same format."""
        yield self.codes, held.codes
        if self.scales:
            yield self.scales, held.scales
        if self.biases:
            yield self.biases, held.scales + held.bias_distance

    def fill(self, target: Matrix, loading: Loading) -> None:
        loading.read(self.transfers(target))

    def transfers(self, target: Matrix, *, whole_planes: bool = False) -> Iterator[Transfer]:
        """The reads that fill `target`, converting floats if its format is another."""
        assert not self.column_bytes
        if self.row_step > 1:  # no read can skip bytes
            for row in range(self.layout.rows):
                place = Matrix(target.buffer, target.layout.row_range(row, 1))
                yield from self.rows(row, 1).transfers(place)
            return
        is_kept = same_format(target.layout, self.layout)
        if is_kept and not self.in_blocks:
            yield from self._unconverted(target, whole_planes)
            return
        if is_quantized(self.layout) and not is_kept:
            raise CheckpointError(
                f"{self.codes.path}: {self.name} is not in the format of the matrices beside it"
            )
        row_bytes = self.code_row_bytes
        step = self.layout.rows if whole_planes else max(1, _PIECE_BYTES // row_bytes)
        for first in range(0, self.layout.rows, step):
            rows = target.layout.row_range(first, min(step, self.layout.rows - first))
            source = self.codes.file, self.codes.offset + first * row_bytes
            piece = Matrix(target.buffer, rows)
            if self.in_blocks:
                yield Transfer.split_blocks(*source, piece)
            else:
                yield Transfer.convert(*source, self.layout.format, piece, self.name)

    def _unconverted(self, target: Matrix, whole_planes: bool) -> Iterator[Transfer]:
        for extent, offset in self.planes(target.layout):
            if extent is self.codes and self.narrow_bits:
                yield Transfer.widen(extent.file, extent.offset, self.narrow_bits, target)
            elif extent is self.scales and self.block_scales:
                yield Transfer.block_scales(*self.block_scales.as_f32(extent), target)
            else:
                step = extent.size if whole_planes else _PIECE_BYTES
                for start in range(0, extent.size, step):
                    size = min(step, extent.size - start)
                    source = extent.file, extent.offset + start
                    yield Transfer.copy(*source, size, target.buffer, offset + start)


def interleaved(even: StoredMatrix, odd: StoredMatrix) -> StoredMatrix | None:
    """The one matrix in which the rows of these two take turns, if there is one."""
    if even.row_step != 2 or even.column_bytes:
        return None
    both = even._replace(row_step=1).rows(0, 2 * even.layout.rows)
    second = both.rows(1, even.layout.rows, 2)
    return both if (second.codes, second.scales) == (odd.codes, odd.scales) else None


def is_quantized(layout: MatrixLayout) -> bool:
    return layout.format not in FLOAT_FORMATS.values()


def same_format(first: MatrixLayout, second: MatrixLayout) -> bool:
    return (first.format, first.group) == (second.format, second.group)


def held_runs(stored: Sequence[Stored], bits: int, precision: Precision) -> list[MatrixLayout]:
    """How to hold a stack of matrices: neighbours that can be held alike make one run.

    Floats beside a quantized matrix stay as they are, since its maker chose to spare them.
    """
    if not any(is_quantized(matrix.layout) for matrix in stored):
        return [held_layout(stored, bits, precision)]
    runs = groupby(stored, lambda matrix: (matrix.layout.format, matrix.layout.group))
    return [held_layout([*run], bits, Precision.FULL) for _, run in runs]


def held_layout(stored: Sequence[Stored], bits: int, precision: Precision) -> MatrixLayout:
    """For floats, or matrices of one quantized format, stacked. Those are never re-encoded."""
    first = stored[0].layout
    rows = sum(matrix.layout.rows for matrix in stored)
    if is_quantized(first):
        return MatrixLayout.packed(first.format, rows, first.cols, first.group)
    alike = all(matrix.layout.format == first.format for matrix in stored)
    held = format_for_floats(first.format if alike else Format.F32, first.cols, bits, precision)
    return MatrixLayout.packed(held, rows, first.cols)


def format_for_floats(stored: Format, cols: int, bits: int, precision: Precision) -> Format:
    if bits == 32:
        return Format.F32
    if bits == 16 or precision is Precision.FULL:
        return stored
    if cols % _GROUP:
        return Format.INT8_ROW
    return Format.Q4 if bits == 4 and precision is Precision.ORDINARY else Format.Q8
