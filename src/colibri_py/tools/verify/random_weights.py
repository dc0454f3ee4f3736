"""Random matrices in every format, scaled so that a product is about as large as its input."""

import numpy as np

from colibri_py import ops
from colibri_py.ops import Format, Weights

_MXFP4_GROUP = 32
_MXFP4_UNIT_SCALE = 127
_MXFP4_SPREAD = 3  # the root mean square of the sixteen codes
_FP8_BLOCK = 128
_FP8_NAN = 0x7F  # with either sign
_FP8_SPREAD = 100  # the root mean square of the other codes


def random_weights(rng: np.random.Generator, format: Format, rows: int, cols: int) -> Weights:
    if format == Format.MXFP4:
        codes = rng.integers(256, size=(rows, cols // 2), dtype=np.uint8)
        exponent = _MXFP4_UNIT_SCALE - round(np.log2(_MXFP4_SPREAD * np.sqrt(cols)))
        scales = rng.integers(exponent - 1, exponent + 2, (rows, cols // _MXFP4_GROUP), np.uint8)
        return Weights(format, codes, scales, cols=cols)
    if format == Format.FP8:
        codes = rng.integers(_FP8_NAN, size=(rows, cols), dtype=np.uint8)
        codes |= rng.integers(2, size=(rows, cols), dtype=np.uint8) << 7
        blocks = -(-rows // _FP8_BLOCK), -(-cols // _FP8_BLOCK)
        factors = rng.uniform(0.5, 1.5, blocks) / (_FP8_SPREAD * np.sqrt(cols))
        return Weights(format, codes, factors, cols=cols)
    values = (rng.standard_normal((rows, cols)) / np.sqrt(cols)).astype(np.float32)
    if format == Format.BF16:
        return Weights(format, (values.view(np.uint32) >> 16).astype(np.uint16), cols=cols)
    if format == Format.F16:
        return Weights(format, values.astype(np.float16), cols=cols)
    return ops.quantize(values, format)
