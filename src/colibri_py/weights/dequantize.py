"""A stored matrix as an array: the bytes that it is held as, or the values that they stand for."""

import numpy as np
from numpy.typing import NDArray

from colibri_py import _native
from colibri_py.weights.matrices import Extent, StoredMatrix
from colibri_py.weights.sources.open_files import Bytes, read_bytes


def read_extent(extent: Extent, start: int, size: int) -> Bytes:
    return read_bytes(extent.file, extent.offset + start, size)


def held_bytes(stored: StoredMatrix) -> Bytes:
    """What `stored.transfers` would put into memory of `stored.layout`."""
    layout = stored.layout
    held = np.zeros(layout.end, np.uint8)
    codes = _plane(stored.codes, layout.code_row_bytes, stored.row_step)
    if stored.narrow_bits:
        _native.widen_codes(codes, stored.narrow_bits, layout, held)
    else:
        held[: codes.size] = codes
    if stored.scales:
        scales = _plane(stored.scales, layout.scale_row_bytes, stored.row_step)
        if stored.has_block_scales:
            _native.repeat_block_scales(scales, layout, held)
        else:
            held[layout.scales :] = scales
    return held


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
