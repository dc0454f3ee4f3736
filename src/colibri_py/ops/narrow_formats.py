"""Formats 2, 3 and 5, which kernels meet as INT4_GROUPED: the same numbers, in nibbles."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from colibri_py._native import narrow_row_bytes
from colibri_py.runtime.backend import round_up

Bytes = NDArray[np.uint8]

_INT3_GROUP = 64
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
        return -(-cols // 2) if self == self.INT4_ROW else narrow_row_bytes(self.bits, cols)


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


def _pack(fields: Bytes, bits: int) -> Bytes:
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    padded = np.pad(fields, [(0, 0), (0, -fields.shape[1] % len(shifts))])
    packed: Bytes = (padded.reshape(len(fields), -1, len(shifts)) << shifts).sum(-1, np.uint8)
    return packed
