"""A stored matrix as an array: the bytes that it is held as, or the values that they stand for."""

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from colibri_py import _native
from colibri_py._native import MatrixLayout
from colibri_py.errors import CheckpointError, InputError
from colibri_py.weights.matrices import Extent, StoredMatrix, same_format
from colibri_py.weights.sources.open_files import Bytes, read_bytes, read_floats


def read_extent(extent: Extent, start: int, size: int) -> Bytes:
    return read_bytes(extent.file, extent.offset + start, size)


def held_bytes(stored: StoredMatrix) -> Bytes:
    """What `stored.transfers` would put into memory of `stored.layout`."""
    layout = stored.layout
    held = np.zeros(layout.end, np.uint8)
    if stored.column_bytes:
        codes = _turned(stored)
    else:
        codes = _plane(stored.codes, stored.code_row_bytes, stored.row_step)
    if stored.narrow_bits:
        _native.widen_codes(codes, stored.narrow_bits, layout, held)
    elif stored.in_blocks:
        _native.split_blocks(codes, layout, held)
    else:
        held[: codes.size] = codes
    if stored.scales and stored.block_scales:
        scales = read_floats(*stored.scales, stored.block_scales.dtype)
        _native.repeat_block_scales(scales.view(np.uint8), layout, held)
    elif stored.scales:
        planes = [stored.scales, stored.biases] if stored.biases else [stored.scales]
        held[layout.scales :] = np.concatenate(
            [_plane(plane, layout.scale_row_bytes, stored.row_step) for plane in planes]
        )
    return held


def bytes_as(stored: StoredMatrix, packed: MatrixLayout) -> Bytes:
    """As `held_bytes`, but floats are converted if `packed` has another format."""
    if same_format(stored.layout, packed):
        return held_bytes(stored)
    held = np.zeros(packed.end, np.uint8)
    try:
        _native.encode(decoded(stored), packed, held)
    except InputError as error:
        raise CheckpointError(f"{stored.codes.path}: tensor {stored.name}: {error}") from None
    return held


def _turned(stored: StoredMatrix) -> Bytes:
    layout = stored.layout
    value_bytes = layout.code_row_bytes // layout.cols
    values = read_bytes(*stored.codes).view(f"u{value_bytes}")
    strides = stored.row_step * value_bytes, stored.column_bytes
    return as_strided(values, (layout.rows, layout.cols), strides).flatten().view(np.uint8)


def _plane(extent: Extent, row_bytes: int, row_step: int) -> Bytes:
    content = read_extent(extent, 0, extent.size)
    return content if row_step == 1 else content.reshape(-1, row_bytes)[::row_step].ravel()


def decoded(stored: StoredMatrix) -> NDArray[np.float32]:
    layout = stored.layout
    values = np.empty((layout.rows, layout.cols), np.float32)
    _native.decode(held_bytes(stored), layout, values)
    if not _native.format_info(layout.format).is_rotated:
        return values
    rotation = np.eye(layout.cols, dtype=np.float32)
    _native.rotate_in_place(rotation)
    return values @ rotation.T  # it is orthogonal
