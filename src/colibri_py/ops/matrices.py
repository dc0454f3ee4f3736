"""Weights in every format, and products with them."""

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from colibri_py import _native
from colibri_py._native import Format, Matrix, MatrixLayout, format_info
from colibri_py.errors import InputError
from colibri_py.ops.call import Call, Floats, as_array, checked_array
from colibri_py.ops.guards import checked, operation
from colibri_py.ops.narrow_formats import NarrowFormat, encode
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.checks import check_integer

_LARGEST_WEIGHT = 65504  # as in the native quantizers
_FLOAT_CODES: dict[Format, type[np.generic]] = {
    Format.F32: np.float32,
    Format.F16: np.float16,
    Format.BF16: np.uint16,
}


class Weights:
    """A matrix [rows, cols] as it is stored. docs/formats.md gives the encodings.

    Args:
        format: A `Format`, or its number, or one of the numbers 2, 3 and 5.
        codes: [rows, bytes of a row] of uint8; for float formats [rows, cols], BF16 as uint16.
        scales: [rows, groups of a row] in any shape, for the formats that have them. In
            format 8, one row for every 128 of the matrix. In an affine format, all the scales
            and then all the biases, BF16 as uint16.
        cols: The matrix's columns, which the bytes alone do not settle.
        group: Columns for one scale, in format 4 and the affine formats.
    """

    @checked
    def __init__(
        self,
        format: Format | int,
        codes: ArrayLike,
        scales: ArrayLike | None = None,
        *,
        cols: int,
        group: int = 64,
    ) -> None:
        self.format = _checked_format(format)
        if isinstance(codes, np.ndarray) and codes.dtype == np.int8:
            codes = codes.view(np.uint8)
        code_type = _FLOAT_CODES.get(_held_format(self.format), np.uint8)
        self.codes = _stored_array("codes", codes, code_type, (None, None))
        self._layout = _layout(self.format, len(self.codes), cols, group)
        self.shape = len(self.codes), cols
        row_bytes = self._layout.code_row_bytes
        if isinstance(self.format, NarrowFormat):
            row_bytes = self.format.row_bytes(cols)
        _require_bytes("codes", self.codes, row_bytes, self.shape)
        self.scales = None
        info = format_info(self._layout.format)
        if info.scale_dtype:
            if scales is None:
                raise InputError(f"[weights] need scales for {self.format.name}")
            self.scales = _stored_array("scales", scales, np.dtype(info.scale_dtype).type, None)
            step = self._layout.group if info.has_block_scales else 1
            row_bytes = self._layout.scale_row_bytes * (2 if info.has_biases else 1)
            _require_bytes("scales", self.scales, row_bytes, self.shape, step)


def pack(weights: Weights | ArrayLike) -> tuple[MatrixLayout, NDArray[np.uint8]]:
    """The matrix as one run of bytes. An array is taken as float32 weights."""
    if not isinstance(weights, Weights):
        weights = quantize(weights, Format.F32)
    layout = weights._layout
    packed = np.zeros(layout.end, np.uint8)
    codes = weights.codes.reshape(-1).view(np.uint8)
    if weights.format in (NarrowFormat.INT2_ROW, NarrowFormat.INT3_G64):
        _native.widen_codes(codes, NarrowFormat(weights.format).bits, layout, packed)
    else:
        packed[: codes.size] = codes
    if weights.scales is not None:
        scales = weights.scales.reshape(-1).view(np.uint8)
        if format_info(layout.format).has_block_scales:
            _native.repeat_block_scales(scales, layout, packed)
        else:
            packed[layout.scales :] = scales
    return layout, packed


@checked
def quantize(values: ArrayLike, format: Format | int, *, group: int = 64) -> Weights:
    """Encode a matrix [rows, cols] in format 0 to 6, Q8 or Q4. Format 6 rotates it first."""
    values = checked_array("quantize", "values", values, (None, None))
    format = _checked_format(format)
    rows, cols = values.shape
    layout = _layout(format, rows, cols, group)
    if isinstance(format, NarrowFormat):
        largest = np.abs(values).max()
        if not largest <= _LARGEST_WEIGHT:
            raise InputError(
                f"[quantize] need finite weights of at most {_LARGEST_WEIGHT}, got {largest}"
            )
        return Weights(format, *encode(format, values), cols=cols)
    packed = np.zeros(layout.end, np.uint8)
    _native.encode(values, layout, packed)
    return _unpacked(layout, packed, group)


@checked
def from_gguf(format: Format, blocks: ArrayLike, *, cols: int) -> Weights:
    """A matrix from `blocks` [rows, bytes of a row] of uint8, as a GGUF file has them.

    Its Q8_0 and Q4_0 are the formats Q8 and Q4. The other types have their own names.
    """
    stored = _stored_array("blocks", blocks, np.uint8, (None, None))
    layout = _layout(_checked_format(format), len(stored), cols, 0)
    if not layout.group:
        _require_bytes("blocks", stored, layout.code_row_bytes, (len(stored), cols))
        return Weights(format, stored.view(_FLOAT_CODES.get(format, np.uint8)), cols=cols)
    packed = np.zeros(layout.end, np.uint8)
    _native.split_blocks(stored.reshape(-1), layout, packed)
    return _unpacked(layout, packed, 0)


def _unpacked(layout: MatrixLayout, packed: NDArray[np.uint8], group: int) -> Weights:
    format, rows, cols = layout.format, layout.rows, layout.cols
    codes = packed[: rows * layout.code_row_bytes].view(_FLOAT_CODES.get(format, np.uint8))
    scales = None
    if scale_dtype := format_info(format).scale_dtype:
        scales = packed[layout.scales :].view(scale_dtype).reshape(rows, -1)
    return Weights(format, codes.reshape(rows, -1), scales, cols=cols, group=group)


@checked
def dequantize(weights: Weights) -> Floats:
    """The values that the codes stand for. Those of format 6 are in its rotated space."""
    layout, packed = pack(weights)
    values = np.empty((layout.rows, layout.cols), np.float32)
    _native.decode(packed, layout, values)
    return values


@checked
def rotate(x: ArrayLike) -> Floats:
    """Format 6's orthogonal map of the last axis."""
    rotated: Floats = checked_array("rotate", "x", x, None).copy()
    _native.rotate_in_place(rotated.reshape(-1, rotated.shape[-1]))
    return rotated


@operation
def matmul(
    x: ArrayLike, weights: Weights | ArrayLike, *, heads: int = 1, backend: Backend | None = None
) -> Floats:
    """x [..., cols] times the transposed weights. For format 6, x is rotated on the way.

    With `heads`, the weights are that many stacked matrices, and row r of x meets number r % heads.
    """
    call = Call("matmul", backend)
    check_integer("heads", heads, minimum=1)
    x = call.floats("x", x)
    matrix = upload_matrix(call, weights)
    rows = matrix.layout.rows
    call.require(rows % heads == 0, f"weight rows in multiples of {heads}, got {rows}")
    out = call.g.matmul(call.upload(x), matrix, heads=heads)
    return call.result(out, *x.shape[:-1], out.cols)


@operation
def embed(table: Weights | ArrayLike, ids: ArrayLike, *, backend: Backend | None = None) -> Floats:
    """The table's rows for ids [rows]."""
    call = Call("embed", backend)
    matrix = upload_matrix(call, table)
    ids = call.ids(ids, matrix.layout.rows, None)
    out = call.g.embed(matrix, call.upload(ids, len(ids)))
    return call.result(out, out.rows, out.cols)


def upload_matrix(call: Call, weights: Weights | ArrayLike) -> Matrix:
    layout, packed = pack(weights)
    buffer = call.backend.buffer(layout.end)
    call.backend.write_bytes(buffer, 0, packed)
    return Matrix(buffer, layout)


def _checked_format(format: Format | int) -> Format | NarrowFormat:
    formats: list[Format | NarrowFormat] = [*Format, *NarrowFormat]
    for known in formats:
        if isinstance(format, Format | Integral) and known == format:
            return known
    names = ", ".join(f"{known.value} ({known.name})" for known in sorted(formats))
    raise InputError(f"[weights] need one of the formats {names}, got {format!r}")


def _held_format(format: Format | NarrowFormat) -> Format:
    return Format.INT4_GROUPED if isinstance(format, NarrowFormat) else format


def _layout(format: Format | NarrowFormat, rows: int, cols: int, group: int) -> MatrixLayout:
    check_integer("cols", cols, minimum=1)
    check_integer("group", group, minimum=0)
    if isinstance(format, NarrowFormat):
        group = format.group(cols)
    return MatrixLayout.packed(_held_format(format), rows, cols, group)


def _stored_array(
    name: str, values: ArrayLike, dtype: type[np.generic], shape: tuple[None, None] | None
) -> NDArray[Any]:
    """Bit patterns must come in their own type: a conversion would change their meaning."""
    array = as_array("weights", name, values)
    if np.issubdtype(dtype, np.integer) and array.dtype != dtype:
        raise InputError(f"[weights] need {name} of {np.dtype(dtype)}, got {array.dtype}")
    return checked_array("weights", name, array, shape, dtype)


def _require_bytes(
    name: str, plane: NDArray[Any], row_bytes: int, shape: tuple[int, int], step: int = 1
) -> None:
    """A row of the plane serves `step` rows of the matrix."""
    if plane.nbytes != -(-shape[0] // step) * row_bytes:
        unit = "row" if step == 1 else f"{step} rows"
        raise InputError(
            f"[weights] need {row_bytes} bytes of {name} for each {unit} of a matrix "
            f"{list(shape)}, got {plane.nbytes} bytes in all"
        )
