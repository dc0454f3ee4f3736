"""Random matrices in every format, scaled so that a product is about as large as its input."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from colibri_py import _native, ops
from colibri_py._native import MatrixLayout, format_info
from colibri_py.errors import InputError
from colibri_py.ops import Format, Weights
from colibri_py.ops.call import Floats

_GROUP = 64  # where a format leaves it open
_CANDIDATES = 1 << 14  # about one in 300 has a scale that suits, in the format with the fewest


def random_weights(rng: np.random.Generator, format: Format, rows: int, cols: int) -> Weights:
    info = format_info(format)
    if info.has_biases:
        return _affine(rng, format, rows, cols)
    if info.is_in_blocks:
        return _from_random_bytes(rng, format, rows, cols)
    values = (rng.standard_normal((rows, cols)) / np.sqrt(cols)).astype(np.float32)
    if format == Format.BF16:
        return Weights(format, (values.view(np.uint32) >> 16).astype(np.uint16), cols=cols)
    if format == Format.F16:
        return Weights(format, values.astype(np.float16), cols=cols)
    try:
        return ops.quantize(values, format, group=_GROUP)
    except InputError:  # the format has no encoder
        return _from_random_bytes(rng, format, rows, cols)


def _affine(rng: np.random.Generator, format: Format, rows: int, cols: int) -> Weights:
    """As a quantizer makes them: the scales have either sign, and the biases about centre them."""
    layout = MatrixLayout.packed(format, rows, cols, _GROUP)
    codes = rng.integers(256, size=(rows, layout.code_row_bytes), dtype=np.uint8)
    levels, shape = 2 ** (8 * layout.code_row_bytes // cols), (rows, -(-cols // _GROUP))
    spans = rng.uniform(2, 5, shape) * rng.choice([-1, 1], shape) / np.sqrt(cols)
    factors = np.array([spans / levels, -spans * rng.uniform(0.3, 0.7, shape)], np.float32)
    dtype = np.dtype(format_info(format).scale_dtype)
    stored = factors.view(np.uint32) >> 16 if dtype == np.uint16 else factors
    return Weights(format, codes, stored.astype(dtype), cols=cols, group=_GROUP)


@cache
def _candidates(format: Format, width: int) -> tuple[MatrixLayout, NDArray[np.uint8], Floats]:
    """Random bytes as a matrix with a group in each row, and the lengths of those rows."""
    pool = MatrixLayout.packed(format, _CANDIDATES, width, _GROUP)
    stored = np.frombuffer(np.random.default_rng(0).bytes(pool.end), np.uint8)
    values = np.empty((pool.rows, width), np.float32)
    _native.decode(stored, pool, values)
    with np.errstate(all="ignore"):
        return pool, stored, np.sqrt(np.einsum("ij,ij->i", values, values))


def _from_random_bytes(rng: np.random.Generator, format: Format, rows: int, cols: int) -> Weights:
    """Builds the matrix from those of many random groups that are of about the right size."""
    info = format_info(format)
    layout = MatrixLayout.packed(format, rows, cols, _GROUP)
    width = max(layout.group, info.column_step)
    pool, stored, lengths = _candidates(format, width)
    wanted = np.sqrt(width / cols)
    suitable = np.flatnonzero((lengths > wanted / 2) & (lengths < 2 * wanted))
    picks = rng.choice(suitable, (rows, -(-cols // width)))

    def picked(offset: int, group_bytes: int) -> NDArray[np.uint8]:
        groups = stored[offset:][: pool.rows * group_bytes].reshape(pool.rows, -1)
        return np.take(groups, picks, axis=0).reshape(rows, -1)

    codes = picked(pool.codes, pool.code_row_bytes)[:, : layout.code_row_bytes]
    scales = None
    if info.scale_dtype:
        step = layout.group if info.has_block_scales else 1
        scales = picked(pool.scales, pool.scale_row_bytes).view(info.scale_dtype)[::step]
    return Weights(format, codes, scales, cols=cols, group=_GROUP)
