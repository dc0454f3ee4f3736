"""Find a matrix in any of the layouts that colibri reads.

Each tensor's name, dtype and size decide its format; a config's word on that is not reliable.
"""

from math import ceil, prod

from colibri_py._native import Format, MatrixLayout
from colibri_py.errors import CheckpointError
from colibri_py.runtime.backend import round_up
from colibri_py.weights.matrices import (
    FLOAT_FORMATS,
    BlockScales,
    Extent,
    Part,
    StoredMatrix,
    Tensors,
)
from colibri_py.weights.sources import upstream
from colibri_py.weights.sources.container import QUANTIZED_FORMATS
from colibri_py.weights.sources.mlx.names import Place, matrix_place
from colibri_py.weights.sources.mlx.tensors import CODES_DTYPE, mlx_matrix
from colibri_py.weights.sources.safetensors import StoredTensor
from colibri_py.weights.sources.shards import BLOCKS_SUFFIX, require_floats, text_name
from colibri_py.weights.sources.upstream import Numbered
from colibri_py.weights.sources.wide_scales import FP8_SCALES_SUFFIX

_STORED_FORMATS = FLOAT_FORMATS | QUANTIZED_FORMATS
_STACKED_SCALES_SUFFIX = "_scales"
_MERGED_ORDER = ("gate_proj", "up_proj", "down_proj")
_NARROW_BITS = {Numbered.INT2_ROW: 2, Numbered.INT3_G64: 3}
_ROW_GROUP_STEP = 32  # a scale for a row is held as one group, which kernels want in whole blocks


def find_matrix(checkpoint: Tensors, part: Part) -> StoredMatrix:
    if f"{part.name}.weight_packed" in checkpoint:
        return _find_mxfp4(checkpoint, part)
    if place := matrix_place(checkpoint, part):
        return mlx_matrix(checkpoint, place, part)
    if part.within and part.own_tensor in checkpoint:
        part = Part(part.own_tensor.removesuffix(".weight"), part.rows, part.cols)
    name = f"{part.name}.weight"
    if not part.within:
        expert, _, role = part.name.rpartition(".")
        if name in checkpoint:
            tensor = checkpoint.tensor(name)
            if tensor.dtype in ("U8", "I8", "F8_E4M3"):
                return _find_with_scales(checkpoint, part, tensor)
            if tensor.dtype == CODES_DTYPE:
                return mlx_matrix(checkpoint, Place(part.name), part)
        elif role in _MERGED_ORDER and f"{expert}.merged_weight" in checkpoint:
            return _find_merged(checkpoint, part, expert, role)
    elif part.name + _STACKED_SCALES_SUFFIX in checkpoint or (
        name in checkpoint and checkpoint.tensor(name).dtype == "U8"
    ):
        return _find_stacked_mxfp4(checkpoint, part, part.within)
    elif part.transposed:
        *stack, rows, cols = part.within
        return _as_transposed(checkpoint.tensor(name, (*stack, cols, rows)), part, rows)
    return as_declared(checkpoint.tensor(name, part.within or (part.rows, part.cols)), part)


def as_declared(tensor: StoredTensor, part: Part) -> StoredMatrix:
    """Floats, or a matrix that one of our containers records."""
    if tensor.dtype not in _STORED_FORMATS:
        raise _wrong_dtype(tensor, "must be BF16, F16 or F32")
    rows = prod(part.within) // part.cols if part.within else part.rows
    layout = MatrixLayout.packed(_STORED_FORMATS[tensor.dtype], rows, part.cols, tensor.group)
    codes = Extent(tensor.file, tensor.offset, rows * layout.code_row_bytes)
    scales = Extent(tensor.file, tensor.offset + layout.scales, rows * layout.scale_row_bytes)
    whole = StoredMatrix(tensor.name, layout, codes, scales if scales.size else None)
    if layout.bias_distance:
        whole = whole._replace(biases=scales._replace(offset=scales.offset + layout.bias_distance))
    return whole.rows(part.first_row, part.rows, part.row_step) if part.within else whole


def _as_transposed(tensor: StoredTensor, part: Part, stacked_rows: int) -> StoredMatrix:
    """Each matrix of the stack has `stacked_rows`, and lies column after column."""
    require_floats(tensor)
    layout = MatrixLayout.packed(FLOAT_FORMATS[tensor.dtype], part.rows, part.cols)
    value_bytes = layout.code_row_bytes // part.cols
    matrix, row = divmod(part.first_row, stacked_rows)
    first = matrix * stacked_rows * part.cols + row
    spanned = (part.cols - 1) * stacked_rows + (part.rows - 1) * part.row_step + 1
    codes = Extent(tensor.file, tensor.offset + first * value_bytes, spanned * value_bytes)
    column_bytes = stacked_rows * value_bytes
    return StoredMatrix(
        tensor.name, layout, codes, None, row_step=part.row_step, column_bytes=column_bytes
    )


def _find_stacked_mxfp4(checkpoint: Tensors, part: Part, within: tuple[int, ...]) -> StoredMatrix:
    """gpt-oss's release, whose last axes are a row's groups and each group's bytes."""
    blocks_name = part.name + BLOCKS_SUFFIX
    layout = MatrixLayout.packed(Format.MXFP4, prod(within[:-1]), part.cols)
    groups = *within[:-1], layout.scale_row_bytes
    scales = checkpoint.tensor(part.name + _STACKED_SCALES_SUFFIX, groups)
    known_as = text_name(blocks_name)  # If it is missing, the error should have the release's name.
    blocks = checkpoint.tensor(
        known_as if known_as in checkpoint else blocks_name, (*groups, layout.group // 2)
    )
    for tensor in blocks, scales:
        _require_bytes(tensor)
    whole = StoredMatrix(blocks_name, layout, _whole(blocks), _whole(scales))
    return whole.rows(part.first_row, part.rows, part.row_step)


def _find_mxfp4(checkpoint: Tensors, part: Part) -> StoredMatrix:
    layout = MatrixLayout.packed(Format.MXFP4, part.rows, part.cols)
    extents = []
    for suffix, cols in ("packed", layout.code_row_bytes), ("scale", layout.scale_row_bytes):
        tensor = checkpoint.tensor(f"{part.name}.weight_{suffix}", (part.rows, cols))
        _require_bytes(tensor)
        extents.append(_whole(tensor))
    return StoredMatrix(part.name, layout, extents[0], extents[1])


def _find_with_scales(checkpoint: Tensors, part: Part, codes: StoredTensor) -> StoredMatrix:
    """From an FP8 release, or else from one of upstream's containers."""
    shape = part.rows, part.cols
    if codes.dtype == "F8_E4M3" and codes.name + upstream.SCALES_SUFFIX not in checkpoint:
        checkpoint.tensor(codes.name, shape)
        blocks = [ceil(side / upstream.FP8_BLOCK) for side in shape]
        scales = checkpoint.tensor(codes.name + FP8_SCALES_SUFFIX, blocks)
        require_floats(scales)
        number = Numbered.FP8_E4M3_B128
    else:
        scales = checkpoint.tensor(codes.name + upstream.SCALES_SUFFIX)
        stamp = checkpoint.stamp(codes.name)
        try:
            number = upstream.infer_format(codes.name, shape, codes.nbytes, scales.nbytes, stamp)
        except CheckpointError as error:
            raise CheckpointError(f"{codes.path}: tensor {error}") from None
        if len(codes.shape) != 1:
            checkpoint.tensor(codes.name, (part.rows, codes.nbytes // part.rows))
        _require_f32(scales)
    if number is Numbered.E8_IQ3_LATTICE and part.cols % upstream.LATTICE_BLOCK:
        raise CheckpointError(
            f"{codes.path}: tensor {codes.name} is in format 6, "
            f"but its {part.cols} columns are no multiple of {upstream.LATTICE_BLOCK}"
        )
    layout = _held_layout(number, *shape, scales.nbytes)
    is_fp8 = number is Numbered.FP8_E4M3_B128
    return StoredMatrix(
        codes.name,
        layout,
        _whole(codes),
        _whole(scales) if layout.group else None,  # format 6 has only a tag there
        narrow_bits=_NARROW_BITS.get(number, 0),
        block_scales=BlockScales(scales.dtype, checkpoint.wide_scales) if is_fp8 else None,
    )


def _held_layout(number: Numbered, rows: int, cols: int, scale_bytes: int) -> MatrixLayout:
    held, group = Format.INT4_GROUPED, 0
    if number in (Numbered.INT4_ROW, Numbered.INT2_ROW):
        group = round_up(cols, _ROW_GROUP_STEP)
    elif number is Numbered.INT4_GROUPED:
        group = upstream.int4_group(rows, cols, scale_bytes)
    elif number is Numbered.INT3_G64:
        group = upstream.INT3_GROUP
    else:
        held = Format(number)
    return MatrixLayout.packed(held, rows, cols, group)


def _find_merged(checkpoint: Tensors, part: Part, expert: str, role: str) -> StoredMatrix:
    """Upstream's OLMoE container has one tensor for an expert's codes, and one for its scales."""
    hidden, width = (part.cols, part.rows) if role == "down_proj" else (part.rows, part.cols)
    size, place = hidden * width, _MERGED_ORDER.index(role)
    codes = checkpoint.tensor(f"{expert}.merged_weight", (3 * size,))
    scales = checkpoint.tensor(f"{expert}.qs", (2 * hidden + width,))
    if codes.dtype not in ("I8", "U8"):
        raise _wrong_dtype(codes, "must be I8")
    _require_f32(scales)
    return StoredMatrix(
        codes.name,
        MatrixLayout.packed(Format.INT8_ROW, part.rows, part.cols),
        Extent(codes.file, codes.offset + place * size, size),
        Extent(scales.file, scales.offset + 4 * place * hidden, 4 * part.rows),
    )


def _whole(tensor: StoredTensor) -> Extent:
    return Extent(tensor.file, tensor.offset, tensor.nbytes)


def _require_bytes(tensor: StoredTensor) -> None:
    if tensor.dtype not in ("U8", "F8_E8M0"):
        raise _wrong_dtype(tensor, "MXFP4 needs U8")


def _require_f32(scales: StoredTensor) -> None:
    if scales.dtype != "F32":
        raise _wrong_dtype(scales, "must be F32")


def _wrong_dtype(tensor: StoredTensor, need: str) -> CheckpointError:
    return CheckpointError(f"{tensor.path}: tensor {tensor.name} is {tensor.dtype}, but {need}")
