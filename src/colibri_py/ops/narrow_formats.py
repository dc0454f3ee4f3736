"""Formats 2, 3 and 5, which kernels meet as INT4_GROUPED: the same numbers, in nibbles."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from colibri_py.runtime.backend import round_up

Bytes = NDArray[np.uint8]

_INT3_GROUP = 64
_INT3_GROUP_BYTES = 24
_KERNEL_GROUP = 32  # the tuned kernels take groups in multiples of this
_LEAST_SCALE = np.float32(1e-8)


class NarrowFormat(IntEnum):
    INT4_ROW = 2
    INT2_ROW = 3
    INT3_G64 = 5

    @property
    def bits(self) -> int:
        return {self.INT4_ROW: 4, self.INT2_ROW: 2, self.INT3_G64: 3}[self]

    @property
    def offset(self) -> int:
        """The code of zero."""
        return 1 << (self.bits - 1)

    def group(self, cols: int) -> int:
        return _INT3_GROUP if self == self.INT3_G64 else round_up(cols, _KERNEL_GROUP)

    def row_bytes(self, cols: int) -> int:
        if self == self.INT3_G64:
            return round_up(cols, _INT3_GROUP) // _INT3_GROUP * _INT3_GROUP_BYTES
        return round_up(cols * self.bits, 8) // 8


def widen(format: NarrowFormat, stored: Bytes, cols: int) -> Bytes:
    """The code plane of INT4_GROUPED."""
    if format == NarrowFormat.INT4_ROW:
        return stored
    codes: Bytes
    if format == NarrowFormat.INT3_G64:
        groups = stored.reshape(-1, _INT3_GROUP_BYTES)
        low, high = np.hsplit(groups, [_INT3_GROUP // 4])
        codes = (_unpack(low, 2) | _unpack(high, 1) << np.uint8(2)).reshape(len(stored), -1)
    else:
        codes = _unpack(stored, format.bits)
    return _pack(codes[:, :cols] + np.uint8(8 - format.offset), 4)


def encode(format: NarrowFormat, values: NDArray[np.float32]) -> tuple[Bytes, NDArray[np.float32]]:
    """Codes and scales as they are stored. The bytes depend on dividing in float32."""
    rows, cols = values.shape
    group, largest = format.group(cols), format.offset - 1
    groups = np.pad(values, [(0, 0), (0, -cols % group)]).reshape(rows, -1, group)
    scales = np.maximum(np.abs(groups).max(axis=-1) / np.float32(largest), _LEAST_SCALE)
    rounded = np.clip(np.rint(groups / scales[..., None]), -format.offset, largest)
    codes = (rounded + format.offset).astype(np.uint8).reshape(-1, group)
    if format == NarrowFormat.INT3_G64:
        return np.hstack([_pack(codes & 3, 2), _pack(codes >> 2, 1)]).reshape(rows, -1), scales
    return _pack(codes[:, :cols], format.bits), scales


def _unpack(packed: Bytes, bits: int) -> Bytes:
    shifted = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)
    fields: Bytes = shifted & np.uint8((1 << bits) - 1)
    return fields.reshape(len(packed), -1)


def _pack(fields: Bytes, bits: int) -> Bytes:
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    padded = np.pad(fields, [(0, 0), (0, -fields.shape[1] % len(shifts))])
    packed: Bytes = (padded.reshape(len(fields), -1, len(shifts)) << shifts).sum(-1, np.uint8)
    return packed
