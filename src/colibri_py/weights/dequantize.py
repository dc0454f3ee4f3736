"""A stored matrix as an array: the bytes that it is held as, or the values that they stand for."""

import numpy as np
from numpy.typing import NDArray

from colibri_py import _native
from colibri_py._native import Format
from colibri_py.weights.matrices import Extent, StoredMatrix
from colibri_py.weights.sources.open_files import Bytes, read_bytes
from colibri_py.weights.sources.upstream import FP8_BLOCK, INT3_GROUP

_LOW_BITS_BYTES = INT3_GROUP // 4  # a group of 3-bit codes starts with two bits of each


def read_extent(extent: Extent, start: int, size: int) -> Bytes:
    return read_bytes(extent.file, extent.offset + start, size)


def held_bytes(stored: StoredMatrix) -> Bytes:
    """What `stored.transfers` would put into memory of `stored.layout`."""
    layout = stored.layout
    held = np.zeros(layout.end, np.uint8)
    codes = read_extent(stored.codes, 0, stored.codes.size)
    if stored.narrow_bits:
        codes = _as_nibbles(codes.reshape(layout.rows, -1), stored.narrow_bits, layout.cols).ravel()
    held[: codes.size] = codes
    if stored.scales:
        scales = read_extent(stored.scales, 0, stored.scales.size)
        if stored.has_block_scales:
            by_block = scales.reshape(-1, layout.scale_row_bytes)
            scales = by_block[np.arange(layout.rows) // FP8_BLOCK].ravel()
        held[layout.scales :] = scales
    return held


def decoded(stored: StoredMatrix) -> NDArray[np.float32]:
    layout = stored.layout
    values = np.empty((layout.rows, layout.cols), np.float32)
    _native.decode(held_bytes(stored), layout, values)
    if layout.format != Format.LATTICE:
        return values
    rotation = np.eye(layout.cols, dtype=np.float32)
    _native.rotate_in_place(rotation)
    return values @ rotation.T  # it is orthogonal


def _as_nibbles(codes: Bytes, bits: int, cols: int) -> Bytes:
    """`codes` is [rows, bytes]. They count from 2^(bits - 1), and nibbles from 8."""
    rows = len(codes)
    if bits == 2:
        wide = _fields(codes, 2)
    else:
        groups = codes.reshape(-1, INT3_GROUP * bits // 8)
        low, high = groups[:, :_LOW_BITS_BYTES], groups[:, _LOW_BITS_BYTES:]
        wide = (_fields(low, 2) | _fields(high, 1) << 2).astype(np.uint8).reshape(rows, -1)
    wide = wide[:, : cols + cols % 2] + np.uint8(8 - 2 ** (bits - 1))
    return (wide[:, 0::2] | wide[:, 1::2] << 4).astype(np.uint8)


def _fields(packed: Bytes, bits: int) -> Bytes:
    """Each row's bytes cut into numbers of so many bits, the lowest first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    fields = packed[..., None] >> shifts & np.uint8(2**bits - 1)
    return fields.astype(np.uint8, copy=False).reshape(len(packed), -1)
