"""Random matrices in every format, their float64 values, and the bounds on products with them."""

import numpy as np

from colibri_py._native import format_info
from colibri_py.ops import Format, Weights
from colibri_py.ops.narrow_formats import NarrowFormat
from tests.ops import blocks
from tests.ops.bounds import U, normal
from tests.reference import formats

INTEGER_FORMATS = [Format.INT8_ROW, Format.INT4_GROUPED, Format.MXFP4, Format.Q8, Format.Q4]
FINITE_FP8_CODES = np.setdiff1d(np.arange(256), [0x7F, 0xFF]).astype(np.uint8)
FEW_ROWS = 1  # with more, a GPU takes its matrix units
COLUMN_STEPS = {Format.LATTICE: 256, Format.Q8: 32, Format.Q4: 32}
COLUMN_STEPS |= {format: blocks.block_cols(format) for format in blocks.BLOCKS}
COLUMN_STEPS |= dict.fromkeys(blocks.AFFINE, 32)
BLOCK_FORMATS = [*blocks.BLOCKS, *blocks.AFFINE]
# The affine formats differ in their codes and in their scales. These have every kind of each.
_AFFINE_SAMPLE = ["2_F16", "3_F32", "4_BF16", "5_F16", "6_F32", "8_BF16"]
DISTINCT_FORMATS = [
    format
    for format in Format
    if format not in blocks.AFFINE or format.name.removeprefix("AFFINE") in _AFFINE_SAMPLE
]


def format_name(value):
    return value.name if isinstance(value, Format) else None


def random_weights(rng, format, rows, cols, group=64):
    """Codes are drawn as bytes, so those that no quantizer makes occur too."""
    if format in blocks.BLOCKS:
        return blocks.from_blocks(format, blocks.random_blocks(rng, format, rows, cols))
    if format in blocks.AFFINE:
        return blocks.random_affine(rng, format, rows, cols, group)
    if format in (Format.F32, Format.F16):
        return Weights(format, normal(rng, rows, cols), cols=cols)
    if format == Format.BF16:
        bits = normal(rng, rows, cols).view(np.uint32) >> 16
        return Weights(format, bits.astype(np.uint16), cols=cols)
    if format == Format.LATTICE:
        codes = rng.integers(256, size=(rows, cols // 256, 98), dtype=np.uint8)
        scales = rng.uniform(0.001, 0.01, (rows, cols // 256, 1))
        codes[..., 96:] = scales.astype(np.float16).view(np.uint8)
        return Weights(format, codes.reshape(rows, -1), cols=cols)
    if format == Format.FP8:
        codes = rng.choice(FINITE_FP8_CODES, (rows, cols))
        scales = rng.uniform(0.0005, 0.005, (-(-rows // 128), -(-cols // 128)))
        return Weights(format, codes, scales, cols=cols)

    row_bytes = cols if format in (Format.INT8_ROW, Format.Q8) else (cols + 1) // 2
    codes = rng.integers(256, size=(rows, row_bytes), dtype=np.uint8)
    span = {Format.INT8_ROW: cols, Format.INT4_GROUPED: group}.get(format, 32)
    shape = rows, -(-cols // span)
    if format == Format.MXFP4:
        scales = rng.integers(118, 124, shape, dtype=np.uint8)
    else:
        scales = rng.uniform(0.002, 0.02, shape) * rng.choice([-1, 1], shape)
    return Weights(format, codes, scales, cols=cols, group=group)


def decoded(weights, group=64):
    codes, scales, cols = weights.codes, weights.scales, weights.shape[1]
    if weights.format in BLOCK_FORMATS:
        return blocks.decoded_blocks(weights, group).astype(np.float64)
    match weights.format:
        case Format.F32 | Format.F16:
            return codes.astype(np.float64)
        case Format.BF16:
            return formats.decode_bf16(codes)
        case Format.INT8_ROW:
            return formats.decode_int8(codes, scales)
        case Format.INT4_GROUPED:
            return formats.decode_int4(codes, scales, cols, group)
        case Format.LATTICE:
            return formats.decode_lattice(codes)
        case Format.MXFP4:
            return formats.decode_mxfp4(codes, scales, cols)
        case Format.FP8:
            return formats.decode_fp8(codes, scales)
        case NarrowFormat.INT4_ROW:
            return formats.decode_int4(codes, scales, cols, cols)
        case NarrowFormat.INT2_ROW:
            return formats.decode_int2(codes, scales, cols)
        case NarrowFormat.INT3_G64:
            return formats.decode_int3(codes, scales, cols)
        case Format.Q8:
            return formats.decode_int8(codes.reshape(-1, 32), scales).reshape(weights.shape)
        case Format.Q4:
            return formats.decode_int4(codes, scales, cols, 32)
    raise AssertionError(f"no reference for {weights.format}")


def rotation_bound(x):
    """A rounding for each butterfly level and three for the factor, on sum|x| / sqrt(n) <= |x|."""
    length = np.linalg.norm(x.astype(np.float64), axis=-1, keepdims=True)
    return (np.log2(x.shape[-1]) + 3) * U * length


def int8_bound(x):
    """Half a step of each 32 columns' grid, and the roundings in finding the nearest point."""
    largest = np.abs(x).reshape(len(x), -1, 32).max(axis=-1).astype(np.float64)
    return np.repeat(largest, 32, axis=-1) * (1 / 254 + 4 * U)


def bfloat16_weight_bound(x, format):
    """AMX's rounding of weights, as if it struck the input. That of x is within `int8_bound`."""
    return 0 if format == Format.MXFP4 else 2.0**-8 * (1 + 2.0**-8) * np.abs(x)


def half_bound(x):
    """A rounding to half and eight in a chain of half sums, as if they had all struck the input.

    The floor is for subnormal sums: 2^-25, with x scaled to 32 and MXFP4's least code at 2^-15.
    """
    largest = np.abs(x).reshape(len(x), -1, 32).max(axis=-1).astype(np.float64)
    return (9 * 2.0**-11 + 4 * U) * np.abs(x) + np.repeat(largest, 32, axis=-1) * 2.0**-15


def matrix_unit_bound(x, values):
    """Both sides rounded to half, the weights twice, each with a floor set by its row's largest.

    Inputs are scaled to 2^14, and a weight's scale or value to 2^7 or more; a subnormal errs by
    2^-25, which a code of up to 2^7 may multiply.
    """
    x, values = np.abs(x).astype(np.float64), np.abs(values)
    x_error = (2.0**-11 + 4 * U) * x + 2.0**-39 * x.max(axis=-1, keepdims=True)
    weight_error = 2 * 2.0**-11 * values + 2.0**-24 * values.max(axis=-1, keepdims=True)
    return x_error @ values.T + (x + x_error) @ weight_error.T


def block_bound_on_gpu(x, weights, values, group):
    """A tuned kernel has a weight as two terms: the middle code's value, and the rest.

    Each is rounded as a whole weight is elsewhere, so where they cancel their sizes count. On the
    matrix units a row is scaled to 2^14 by a bound from its scales. That is under twice its largest
    term where a code of 2^7 may multiply a subnormal's 2^-25, and under 2^7 times where none does.
    """
    middle = blocks.middle_values(weights, group)
    terms = np.abs(values - middle) + np.abs(middle)
    if len(x) <= FEW_ROWS:
        return half_bound(x) @ terms.T if format_info(weights.format).is_tuned_on_gpu else 0
    floor = 2.0**-31 * blocks.largest_terms(weights, group).max(axis=-1)
    return matrix_unit_bound(x, terms) + np.abs(x).sum(axis=-1, keepdims=True) * floor


def product(x, weights, *, exact, backend=None, group=64, on_grid=False):
    """The float64 product and its bound. Inputs `on_grid` lose nothing by rounding to int8.

    In fast arithmetic a CPU rounds to int8. Given a GPU as `backend`, the bound is that of halves.
    """
    values = decoded(weights, group)
    cols = values.shape[1]
    input_error = np.zeros(x.shape)
    fast_on_gpu = not exact and backend is not None and backend.name != "cpu" and cols % 32 == 0
    if weights.format == Format.LATTICE:
        x, input_error = formats.rotate(x), input_error + rotation_bound(x)
    elif weights.format in INTEGER_FORMATS and cols % 32 == 0 and not exact:
        if fast_on_gpu:
            input_error = half_bound(x) if len(x) <= FEW_ROWS else input_error
        elif not on_grid:
            input_error = int8_bound(x)
        if backend and "(amx," in backend.description and len(x) > 4:
            input_error = input_error + bfloat16_weight_bound(x, weights.format)
    elif weights.format in BLOCK_FORMATS and not (exact or fast_on_gpu or on_grid):
        input_error = int8_bound(x)
    elif weights.format == Format.FP8 and fast_on_gpu and len(x) <= FEW_ROWS:
        input_error = half_bound(x)
    # The canonical order has 32 lanes of runs of 8, a butterfly, and a rounding in decoding.
    # Any other order is at worst one chain, after the scales have been multiplied.
    roundings = 8 * np.ceil(cols / 256) + 5 + 1 if exact else cols + 4
    summed = np.abs(values) + (0 if exact else _offset_terms(weights, group))
    x = x.astype(np.float64)
    bound = roundings * U * np.abs(x) @ summed.T + input_error @ np.abs(values).T
    if fast_on_gpu and weights.format in BLOCK_FORMATS:
        bound += block_bound_on_gpu(x, weights, values, group)
    elif fast_on_gpu and len(x) > FEW_ROWS:
        bound += matrix_unit_bound(x, values)
    return x @ values.T, bound


def _offset_terms(weights, group):
    """Fast kernels may add an offset to make 4-bit codes unsigned, and take it away as a float."""
    if weights.format in BLOCK_FORMATS:
        return blocks.largest_terms(weights, group)
    if weights.format == Format.MXFP4:
        codes = np.full_like(weights.codes, 0x77)  # the offset is the largest magnitude
    elif weights.format in (Format.INT4_GROUPED, Format.Q4):
        codes = np.zeros_like(weights.codes)  # -8
    else:
        return 0
    offsets = Weights(weights.format, codes, weights.scales, cols=weights.shape[1], group=group)
    return 2 * np.abs(decoded(offsets, group))
