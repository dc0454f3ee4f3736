"""Random matrices in every format, scaled so that a product is about as large as its input."""

import numpy as np
from numpy.typing import NDArray

from colibri_py import _native, ops
from colibri_py._native import MatrixLayout, format_info
from colibri_py.errors import InputError
from colibri_py.ops import Format, Weights

_GROUP = 64  # where a format leaves it open
_CANDIDATES = 1 << 14  # about one in 300 has a scale that suits, in the format with the fewest


def random_weights(rng: np.random.Generator, format: Format, rows: int, cols: int) -> Weights:
    values = (rng.standard_normal((rows, cols)) / np.sqrt(cols)).astype(np.float32)
    if format == Format.BF16:
        return Weights(format, (values.view(np.uint32) >> 16).astype(np.uint16), cols=cols)
    if format == Format.F16:
        return Weights(format, values.astype(np.float16), cols=cols)
    try:
        return ops.quantize(values, format, group=_GROUP)
    except InputError:  # the format has no encoder
        return _from_random_bytes(rng, format, rows, cols)


def _from_random_bytes(rng: np.random.Generator, format: Format, rows: int, cols: int) -> Weights:
    """Decodes many random groups, and builds the matrix from those of about the right size."""
    info = format_info(format)
    layout = MatrixLayout.packed(format, rows, cols, _GROUP)
    width = max(layout.group, info.column_step)
    pool = MatrixLayout.packed(format, _CANDIDATES, width, _GROUP)
    stored = np.frombuffer(rng.bytes(pool.end), np.uint8)
    values = np.empty((pool.rows, width), np.float32)
    _native.decode(stored, pool, values)
    with np.errstate(all="ignore"):
        gain = np.linalg.norm(values, axis=1) * np.sqrt(cols / width)
    picks = rng.choice(np.flatnonzero((gain > 0.5) & (gain < 2)), (rows, -(-cols // width)))

    def picked(offset: int, group_bytes: int) -> NDArray[np.uint8]:
        groups = stored[offset:][: pool.rows * group_bytes].reshape(pool.rows, -1)
        return np.take(groups, picks, axis=0).reshape(rows, -1)

    codes = picked(pool.codes, pool.code_row_bytes)[:, : layout.code_row_bytes]
    scales = None
    if info.scale_dtype:
        step = layout.group if info.has_block_scales else 1
        scales = picked(pool.scales, pool.scale_row_bytes).view(info.scale_dtype)[::step]
    return Weights(format, codes, scales, cols=cols, group=_GROUP)
