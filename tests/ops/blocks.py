"""Random matrices in GGUF's and MLX's formats, and their values by other code than ours."""

from typing import NamedTuple

import gguf
import numpy as np

from colibri_py import ops
from colibri_py._native import format_info
from colibri_py.ops import Format
from tests.reference import formats


class Block(NamedTuple):
    halves: tuple[int, ...]  # the bytes at which a file's block has its scale, and its offset
    reach: float  # the most that a kernel multiplies one of those by


BLOCKS = {
    Format.Q4_1: Block((0, 2), 15),
    Format.Q5_0: Block((0,), 31),
    Format.Q5_1: Block((0, 2), 31),
    Format.IQ4_NL: Block((0,), 255),
    Format.Q2_K: Block((80, 82), 15 * 3),
    Format.Q3_K: Block((108,), 32 * 7),
    Format.Q4_K: Block((0, 2), 63 * 15),
    Format.Q5_K: Block((0, 2), 63 * 31),
    Format.Q6_K: Block((208,), 128 * 63),
    Format.IQ4_XS: Block((0,), 32 * 255),
    Format.IQ1_S: Block((0,), 15 * 18 / 8),
    Format.IQ1_M: Block((), 15 * 18 / 8),
    Format.IQ2_XXS: Block((0,), 31 * 127 / 8),
    Format.IQ2_XS: Block((0,), 31 * 127 / 8),
    Format.IQ2_S: Block((0,), 31 * 127 / 8),
    Format.IQ3_XXS: Block((0,), 31 * 127 / 4),
    Format.IQ3_S: Block((0,), 31 * 127),
}
AFFINE = [format for format in Format if format_info(format).has_biases]
_IQ1_M_SCALE = np.s_[..., 49::2]  # the top nibble of each of these bytes


def gguf_type(format):
    name = {Format.Q8: "Q8_0", Format.Q4: "Q4_0"}.get(format, format.name)
    return gguf.GGMLQuantizationType[name]


def block_cols(format):
    return gguf.GGML_QUANT_SIZES[gguf_type(format)][0]


def random_blocks(rng, format, rows, cols):
    """As a file has them: [rows, blocks, bytes]. All but the scales are drawn as bytes."""
    width, size = gguf.GGML_QUANT_SIZES[gguf_type(format)]
    blocks = rng.integers(256, size=(rows, cols // width, size), dtype=np.uint8)
    shape = rows, cols // width, len(BLOCKS[format].halves) or 1
    factors = rng.uniform(0.1, 0.5, shape) * rng.choice([-1, 1], shape) / BLOCKS[format].reach
    set_halves(format, blocks, factors)
    return blocks


def set_halves(format, blocks, values):
    bits = np.asarray(values, np.float16).view(np.uint16)
    if format == Format.IQ1_M:
        blocks[_IQ1_M_SCALE] = blocks[_IQ1_M_SCALE] & 15 | (bits >> [0, 4, 8, 12] & 15) << 4
    for number, start in enumerate(BLOCKS[format].halves):
        blocks[..., start : start + 2] = bits[..., number, None] >> [0, 8] & 255


def halves_of(format, blocks):
    if format == Format.IQ1_M:
        bits = (blocks[_IQ1_M_SCALE] >> 4 << np.array([0, 4, 8, 12])).sum(axis=-1, keepdims=True)
        return bits.astype(np.uint16).view(np.float16)
    places = np.add.outer(BLOCKS[format].halves, [0, 1]).ravel()
    return np.ascontiguousarray(blocks[..., places]).view(np.float16)


def from_blocks(format, blocks):
    cols = blocks.shape[1] * block_cols(format)
    return ops.from_gguf(format, blocks.reshape(len(blocks), -1), cols=cols)


def blocks_of(weights):
    rows, cols = weights.shape
    codes = weights.codes.reshape(rows, cols // block_cols(weights.format), -1)
    if weights.scales is None:
        return codes.copy()
    scales = weights.scales.reshape(rows, -1, 1).view(np.uint8)
    is_last = BLOCKS[weights.format].halves != (0,)
    return np.concatenate([codes, scales] if is_last else [scales, codes], axis=-1)


def affine_bits(format):
    return int(format.name.removeprefix("AFFINE")[0])


def as_factors(format, values):
    """The planes of scales and biases, as `ops.Weights` takes them."""
    if format.name.endswith("BF16"):
        return (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return np.asarray(values, format_info(format).scale_dtype)


def random_affine(rng, format, rows, cols, group):
    bits = affine_bits(format)
    codes = rng.integers(256, size=(rows, cols * bits // 8), dtype=np.uint8)
    shape = rows, -(-cols // group)
    scales = rng.uniform(0.05, 0.5, shape) * rng.choice([-1, 1], shape) / 2**bits
    biases = -scales * 2**bits * rng.uniform(0.3, 0.7, shape)
    return ops.Weights(format, codes, as_factors(format, [scales, biases]), cols=cols, group=group)


def _factors_by_column(weights, group):
    rows, cols = weights.shape
    planes = weights.scales.reshape(2, rows, -1)
    values = formats.decode_bf16(planes) if planes.dtype == np.uint16 else planes
    return values.astype(np.float32).repeat(group, axis=-1)[..., :cols]


def decoded_blocks(weights, group):
    """In float32, whose roundings are part of these formats."""
    if weights.format in BLOCKS:
        blocks = blocks_of(weights)
        return gguf.dequantize(blocks.reshape(len(blocks), -1), gguf_type(weights.format))
    bits = affine_bits(weights.format)
    stream = np.unpackbits(weights.codes, axis=1, bitorder="little")
    codes = stream.reshape(*weights.shape, bits) @ 2 ** np.arange(bits)
    scales, biases = _factors_by_column(weights, group)
    return codes.astype(np.float32) * scales + biases


def middle_values(weights, group):
    """What the middle code stands for at each weight, where a GPU takes that apart; else 0."""
    if weights.format in (Format.Q4_K, Format.Q5_K):
        stored = blocks_of(weights)
        stored[..., 16:] = 0x88
        if weights.format == Format.Q5_K:
            stored[..., 16:48], stored[..., 48:] = 0xFF, 0
        return decoded_blocks(from_blocks(weights.format, stored), group)
    if weights.format in AFFINE and format_info(weights.format).is_tuned_on_gpu:
        scales, biases = _factors_by_column(weights, group)
        return scales * 2.0 ** (affine_bits(weights.format) - 1) + biases
    return 0


def largest_terms(weights, group):
    """For each weight, a bound on the parts of it that a fast kernel may sum apart."""
    if weights.format in BLOCKS:
        sizes = np.abs(halves_of(weights.format, blocks_of(weights)).astype(np.float64)).sum(-1)
        return (2 * BLOCKS[weights.format].reach * sizes).repeat(block_cols(weights.format), axis=1)
    scales, biases = np.abs(_factors_by_column(weights, group))
    return scales * 2.0 ** affine_bits(weights.format) + biases
