"""Decoders and quantizers of the weight formats. Matrices are [outputs, inputs]."""

import functools

import numpy as np
from gguf.quants import IQ3_XXS

MXFP4_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
LATTICE_BLOCK_BYTES = 98  # for 256 weights
LONGEST_TILE = 32768


def decode_bf16(bits):
    """uint16 values, each the upper half of a float32."""
    return (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)


def decode_f32(weights):
    """Format 0."""
    return weights.astype(np.float64)


def decode_int8(packed, scales):
    """Format 1: two's complement bytes, and a scale for each row."""
    return packed.view(np.int8) * scales.astype(np.float64).reshape(-1, 1)


def decode_int4(packed, scales, columns, group_size):
    """Format 4: nibbles offset by 8, and a scale for each group, of which the last may be short."""
    scales = scales.astype(np.float64).reshape(len(packed), -1)
    return (_nibbles(packed, columns) - 8) * scales[:, np.arange(columns) // group_size]


def decode_int2(packed, scales, columns):
    """Format 3: pairs of bits offset by 2, and a scale for each row."""
    column = np.arange(columns)
    codes = (packed[:, column // 4] >> (2 * (column % 4))) & 3
    return (codes - 2) * scales.astype(np.float64).reshape(-1, 1)


def decode_int3(packed, scales, columns):
    """Format 5: for 64 columns, 16 bytes of low bits, 8 of top bits, and a scale. Offset by 4."""
    group, place = np.divmod(np.arange(columns), 64)
    low = (packed[:, 24 * group + place // 4] >> (2 * (place % 4))) & 3
    top = (packed[:, 24 * group + 16 + place // 8] >> (place % 8)) & 1
    return (low + 4 * top - 4) * scales.astype(np.float64).reshape(len(packed), -1)[:, group]


def decode_fp8(packed, scales):
    """Format 8: e4m3 bytes, and a scale for each block of 128 by 128."""
    codes = packed.astype(np.int64)
    exponents, mantissas = (codes >> 3) & 15, codes & 7
    normal = (8 + mantissas) * 2.0 ** (exponents - 10)
    magnitudes = np.where(exponents == 0, mantissas * 2.0**-9, normal)
    magnitudes[codes & 127 == 127] = np.nan
    block_rows, block_columns = (np.arange(side) // 128 for side in packed.shape)
    scales = scales.astype(np.float64).reshape(block_rows[-1] + 1, -1)
    return np.where(codes & 128, -1, 1) * magnitudes * scales[np.ix_(block_rows, block_columns)]


def decode_mxfp4(packed, exponents, columns=None):
    """Format 7: nibbles of sign and magnitude, and a power of two for every 32 columns."""
    columns = columns or 2 * packed.shape[1]
    codes = _nibbles(packed, columns)
    scales = 2.0 ** (exponents.astype(np.int64).reshape(len(packed), -1) - 127)
    signs = np.where(codes & 8, -1, 1)
    return signs * MXFP4_MAGNITUDES[codes & 7] * scales[:, np.arange(columns) // 32]


def decode_lattice(packed):
    """Format 6. The result is the rotated matrix: multiply it with `rotate(x)`."""
    blocks = packed.reshape(-1, LATTICE_BLOCK_BYTES)
    magnitudes = lattice_codebook()[blocks[:, :64]].reshape(-1, 8, 4, 8)  # [block, word, run, 8]
    words = blocks[:, 64:96].copy().view("<u4").astype(np.int64)  # [block, word]
    block_scales = blocks[:, 96:].copy().view("<f2").astype(np.float64)  # [block, 1]

    scales = block_scales * (2 * (words >> 28) + 1) / 8
    minus = (words[..., None, None] >> np.arange(28).reshape(4, 7)) & 1
    parity = minus.sum(axis=-1, keepdims=True) % 2  # a run's eighth sign makes its count even
    signs = 1 - 2 * np.concatenate([minus, parity], axis=-1)
    return (signs * magnitudes * scales[..., None, None]).reshape(len(packed), -1)


@functools.cache
def lattice_codebook():
    """ggml's IQ3_XXS grid, [256, 4], from a source that the engine does not share."""
    IQ3_XXS.init_grid()
    return IQ3_XXS.grid.reshape(256, 4).astype(np.float64)


def quantize_int8(weights):
    """Format 1: (uint8 [rows, columns], float32 [rows])."""
    codes, scales = _round_to_codes(weights, largest=127)
    return codes.view(np.uint8), scales


def quantize_int4(weights, group_size):
    """Format 4: (uint8 [rows, ceil(columns / 2)], float32 [rows, groups])."""
    starts = range(0, weights.shape[1], group_size)
    groups = [_round_to_codes(weights[:, at : at + group_size], largest=7) for at in starts]
    nibbles = (np.hstack([codes for codes, _ in groups]) + 8).astype(np.uint8)
    nibbles = np.pad(nibbles, [(0, 0), (0, nibbles.shape[1] % 2)])
    packed = nibbles[:, 0::2] | (nibbles[:, 1::2] << 4)
    return packed, np.column_stack([scales for _, scales in groups])


def rotate(x):
    """Format 6's orthogonal map of the last axis: by tiles, fixed signs and then a Hadamard."""
    rest = np.asarray(x, np.float64)
    tiles = []
    while columns := rest.shape[-1]:
        length = min(columns & -columns, LONGEST_TILE)
        tiles.append(_hadamard(rest[..., :length] * rotation_signs(length)) / np.sqrt(length))
        rest = rest[..., length:]
    return np.concatenate(tiles, axis=-1)


def rotation_signs(length):
    """A tile's signs, +1 or -1: the bits of the top bytes of an xorshift64* sequence."""
    state = 417 + length
    top_bytes = []
    while 8 * len(top_bytes) < length:
        state ^= state >> 12
        state ^= (state << 25) % 2**64
        state ^= state >> 27
        top_bytes.append((state * 0x2545F4914F6CDD1D % 2**64) >> 56)
    bits = np.unpackbits(np.array(top_bytes, np.uint8), count=length, bitorder="little")
    return np.where(bits, -1.0, 1.0)


def _hadamard(x):
    """Sylvester's construction, H(2n) = [[H(n), H(n)], [H(n), -H(n)]], on the last axis."""
    if x.shape[-1] == 1:
        return x
    left, right = np.split(x, 2, axis=-1)
    upper, lower = _hadamard(np.stack([left + right, left - right]))
    return np.concatenate([upper, lower], axis=-1)


def _nibbles(packed, columns):
    pairs = np.stack([packed & 15, packed >> 4], axis=-1)
    return pairs.reshape(len(packed), -1)[:, :columns].astype(np.int64)


def _round_to_codes(weights, largest):
    """Codes and a scale for each row. In float32, as the formats fix the bytes to that rounding."""
    weights = weights.astype(np.float32)
    scales = np.maximum(np.abs(weights).max(axis=1) / np.float32(largest), np.float32(1e-8))
    codes = np.clip(np.rint(weights / scales[:, None]), -largest - 1, largest)
    return codes.astype(np.int8), scales
