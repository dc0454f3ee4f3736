"""What is particular to GGUF's and MLX's formats. test_matmul.py runs them beside the others."""

import gguf
import numpy as np
import pytest

from colibri_py import ops
from colibri_py.errors import InputError
from colibri_py.ops import Format
from tests.ops import blocks
from tests.ops.bounds import assert_same_bits, assert_within, normal
from tests.ops.matrices import (
    BLOCK_FORMATS,
    DISTINCT_FORMATS,
    decoded,
    format_name,
    product,
    random_weights,
)

GGUF_FORMATS = [Format.F32, Format.F16, Format.BF16, Format.Q8, Format.Q4, Format.MXFP4]
GGUF_FORMATS += blocks.BLOCKS
SAMPLE = [format for format in DISTINCT_FORMATS if format in BLOCK_FORMATS]
block_formats = pytest.mark.parametrize("format", SAMPLE, ids=format_name)


@pytest.mark.parametrize("format", GGUF_FORMATS, ids=format_name)
def test_any_bytes_decode_to_the_values_of_the_gguf_package(rng, format):
    """There are enough for every row of every codebook, and for scales of every size."""
    kind = blocks.gguf_type(format)
    width, size = gguf.GGML_QUANT_SIZES[kind]
    stored = rng.integers(256, size=(512, 512 // width, size), dtype=np.uint8)
    if format == Format.MXFP4:  # 0 is a denormal, which is flushed, and 255 is no number.
        stored[..., 0] = stored[..., 0].clip(2, 254)
    stored = stored.reshape(len(stored), -1)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(stored, kind)
    np.testing.assert_array_equal(ops.dequantize(ops.from_gguf(format, stored, cols=512)), expected)


@pytest.mark.parametrize("format", blocks.AFFINE, ids=format_name)
@pytest.mark.parametrize("group", [32, 64, 128])
def test_affine_codes_decode_in_every_group(rng, format, group):
    weights = random_weights(rng, format, 5, 640, group)
    np.testing.assert_array_equal(ops.dequantize(weights), decoded(weights, group))


@block_formats
@pytest.mark.parametrize("batch", [1, 7, 23])
def test_inputs_on_the_int8_grid_lose_nothing(rng, format, batch, fast_backend):
    weights = random_weights(rng, format, 35, 512)
    codes = rng.integers(-127, 128, (batch, 16, 32))
    codes[..., 5] = 127
    x = (codes * 2.0 ** rng.integers(-2, 3, (batch, 16, 1))).reshape(batch, -1)
    expected = product(x, weights, exact=False, backend=fast_backend, on_grid=True)
    assert_within(ops.matmul(x, weights, backend=fast_backend), *expected)


@block_formats
def test_the_largest_codes_and_inputs_overflow_no_sum(rng, format, fast_backend):
    weights = random_weights(rng, format, 16, 256)
    fillings = 17 * np.arange(16, dtype=np.uint8)[:, None]
    if format in blocks.AFFINE:
        weights.codes[:] = fillings
    else:
        stored = blocks.blocks_of(weights)
        halves = blocks.halves_of(format, stored)
        stored[:] = fillings[..., None]
        blocks.set_halves(format, stored, halves)
        weights = blocks.from_blocks(format, stored)
    for batch, sign in (1, 1), (1, -1), (9, 1), (9, -1):
        x = np.full((batch, 256), sign * 127.0)
        expected = product(x, weights, exact=False, backend=fast_backend, on_grid=True)
        assert_within(ops.matmul(x, weights, backend=fast_backend), *expected)


@pytest.mark.parametrize("instruction_set", ops.instruction_sets())
@pytest.mark.parametrize("format", [Format.Q4_K, Format.IQ2_XS], ids=format_name)
def test_long_rows_and_many_inputs_take_several_slabs(rng, format, instruction_set):
    backend = ops.cpu_backend(exact=False, instruction_set=instruction_set)
    weights, x = random_weights(rng, format, 70, 2304), normal(rng, 141, 2304)
    actual = ops.matmul(x, weights, backend=backend)
    assert_within(actual, *product(x, weights, exact=False))
    assert_same_bits(ops.matmul(x[:11], weights, backend=backend), actual[:11])
    ops.matmul(x[:2], weights, backend=backend)
    counters = backend.counters()
    assert (counters["tiled_block_products"], counters["block_products"]) == (2, 1)


def test_blocks_of_the_wrong_size_are_refused():
    with pytest.raises(InputError, match="420 stored bytes, got 416"):
        ops.from_gguf(Format.Q6_K, np.zeros((2, 208), np.uint8), cols=256)
    with pytest.raises(InputError, match="whole GGUF blocks"):
        ops.from_gguf(Format.FP8, np.zeros((1, 132), np.uint8), cols=128)
    with pytest.raises(InputError, match="32, 64 or 128"):
        random_weights(np.random.default_rng(0), Format.AFFINE4_F16, 2, 96, 48)
