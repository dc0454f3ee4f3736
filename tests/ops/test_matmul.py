import numpy as np
import pytest

from colibri_py import ops
from colibri_py._native import format_info
from colibri_py.ops import Format
from tests.ops import blocks
from tests.ops.bounds import assert_same_bits, assert_within, normal
from tests.ops.matrices import (
    COLUMN_STEPS,
    DISTINCT_FORMATS,
    FEW_ROWS,
    INTEGER_FORMATS,
    decoded,
    format_name,
    product,
    random_weights,
)
from tests.reference import formats

every_format = pytest.mark.parametrize("format", DISTINCT_FORMATS, ids=format_name)
integer_formats = pytest.mark.parametrize("format", INTEGER_FORMATS, ids=format_name)
SHAPES = [(1, 1), (3, 7), (5, 32), (17, 73), (33, 96), (9, 255), (16, 256), (37, 800), (70, 3584)]
BATCHES = [1, 2, 3, 4, 7, 10, 33]


def matrices(rng, format):
    for rows, cols in SHAPES:
        if format_info(format).is_in_blocks:
            cols = min(cols, 768)  # These are many, and have no path for longer rows.
        if cols % COLUMN_STEPS.get(format, 1) == 0:
            yield random_weights(rng, format, rows, cols)


@every_format
def test_exact_products_whose_bits_do_not_depend_on_the_batch(rng, format, exact_backend):
    for weights in matrices(rng, format):
        x = normal(rng, BATCHES[-1], weights.shape[1])
        whole = ops.matmul(x, weights, backend=exact_backend)
        assert_within(whole, *product(x, weights, exact=True, backend=exact_backend))
        for batch in BATCHES[:-1]:
            assert_same_bits(ops.matmul(x[-batch:], weights, backend=exact_backend), whole[-batch:])


@every_format
def test_fast_products(rng, format, fast_backend):
    for weights in matrices(rng, format):
        x = normal(rng, BATCHES[-1], weights.shape[1])
        for batch in BATCHES:
            actual = ops.matmul(x[:batch], weights, backend=fast_backend)
            assert_within(actual, *product(x[:batch], weights, exact=False, backend=fast_backend))


@integer_formats
def test_fast_products_of_inputs_on_the_int8_grid(rng, format, fast_backend):
    for cols in 32, 64, 96, 224, 256, 288, 1056:
        weights = random_weights(rng, format, 35, cols)
        for batch in BATCHES:
            codes = rng.integers(-127, 128, (batch, cols // 32, 32))
            codes[..., 5] = 127
            steps = 2.0 ** rng.integers(-2, 3, (batch, cols // 32, 1))
            x = (codes * steps).reshape(batch, cols)
            expected = product(x, weights, exact=False, backend=fast_backend, on_grid=True)
            assert_within(ops.matmul(x, weights, backend=fast_backend), *expected)


@integer_formats
@pytest.mark.parametrize("batch", [1, 3, 9])
def test_extreme_codes_and_inputs_overflow_no_integer_sum(rng, format, batch, fast_backend):
    weights = random_weights(rng, format, 256, 288)
    weights.codes[:] = np.arange(256)[:, None]  # every byte fills a row
    for signs in [1], [-1], [1, -1], [1, 1, -1, -1], [1] * 16 + [-1] * 16:
        x = 127.0 * np.resize(signs, (batch, 288))
        # With few rows, a GPU's half sums of these are exact.
        rounds = fast_backend if batch > FEW_ROWS else None
        expected = product(x, weights, exact=False, backend=rounds, on_grid=True)
        assert_within(ops.matmul(x, weights, backend=fast_backend), *expected)


@integer_formats
@pytest.mark.parametrize("size", [0.0, 1e-25, 1e25])
def test_fast_products_at_any_size_of_input(rng, format, size, fast_backend):
    weights = random_weights(rng, format, 19, 128)
    for batch in 1, 6, 11:
        x = size * normal(rng, batch, 128)
        x[:, 40] *= 1000
        actual = ops.matmul(x, weights, backend=fast_backend)
        assert_within(actual, *product(x, weights, exact=False, backend=fast_backend))


@pytest.mark.parametrize("group", [16, 32, 48, 96, 128, 256])
def test_group_sizes_with_a_short_last_group(rng, group, exact_backend, fast_backend):
    weights = random_weights(rng, Format.INT4_GROUPED, 21, 416, group)
    for batch in 1, 6, 11:
        x = normal(rng, batch, 416)
        for backend, exact in (exact_backend, True), (fast_backend, False):
            actual = ops.matmul(x, weights, backend=backend)
            assert_within(actual, *product(x, weights, exact=exact, backend=backend, group=group))


@every_format
@pytest.mark.parametrize("batch", [1, 5, 11])
def test_each_head_meets_its_own_matrix(rng, format, batch, exact_backend, fast_backend):
    heads, width = 3, 11
    weights = random_weights(rng, format, heads * width, 256)
    x = normal(rng, batch, heads, 256)
    for backend, exact in (exact_backend, True), (fast_backend, False):
        actual = ops.matmul(x, weights, heads=heads, backend=backend)
        for head in range(heads):
            expected, bound = product(x[:, head], weights, exact=exact, backend=backend)
            own = slice(head * width, (head + 1) * width)
            assert_within(actual[:, head], expected[:, own], bound[:, own])


@every_format
def test_a_matrix_gives_the_bits_of_its_float32_twin(rng, format, exact_backend):
    for weights in matrices(rng, format):
        twin = decoded(weights).astype(np.float32)
        for batch in 1, 6, 11:
            x = normal(rng, batch, weights.shape[1])
            twin_x = ops.rotate(x) if format == Format.LATTICE else x
            assert_same_bits(
                ops.matmul(x, weights, backend=exact_backend),
                ops.matmul(twin_x, twin, backend=exact_backend),
            )


@every_format
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_input_spoils_its_row_alone(rng, format, poison, backend):
    weights = random_weights(rng, format, 19, 256)
    for batch, column in (1, 0), (3, 255), (9, 77):
        x = normal(rng, batch, 256)
        x[-1, column] = poison
        actual = ops.matmul(x, weights, backend=backend)
        assert np.isfinite(actual[:-1]).all()
        assert not np.isfinite(actual[-1]).any()


def with_one_bad_weight(weights, row, col, value):
    """`value` becomes the weight, or its scale where the code has no way to say it."""
    if weights.format in blocks.BLOCKS:
        stored = blocks.blocks_of(weights)
        block = stored[row, col // COLUMN_STEPS[weights.format]]
        halves = blocks.halves_of(weights.format, block)
        halves[row % len(halves)] = value
        blocks.set_halves(weights.format, block, halves)
        return blocks.from_blocks(weights.format, stored)
    codes, scales = weights.codes.copy(), None if weights.scales is None else weights.scales.copy()
    if weights.format == Format.FP8:
        codes[row, col] = 0xFF if value < 0 else 0x7F
    elif weights.format == Format.LATTICE:
        codes[row, 96:98] = np.float16([value]).view(np.uint8)
    elif weights.format == Format.BF16:
        codes[row, col] = np.float32(value).view(np.uint32) >> 16
    elif weights.format in blocks.AFFINE:
        scales[row % 2, row, col // 64] = blocks.as_factors(weights.format, value)
    elif scales is None:
        codes[row, col] = value
    else:
        by_row = scales.reshape(len(codes), -1)
        group = col * by_row.shape[1] // weights.shape[1]
        by_row[row, group] = 0xFF if weights.format == Format.MXFP4 else value
    return ops.Weights(weights.format, codes, scales, cols=weights.shape[1], group=64)


@every_format
@pytest.mark.parametrize("batch", [1, 3, 9])
def test_a_non_finite_weight_or_scale_spoils_its_output_alone(rng, format, batch, fast_backend):
    sound, x = random_weights(rng, format, 19, 256), normal(rng, batch, 256)
    for row, col, value in (0, 0, np.nan), (7, 77, -np.inf), (12, 150, np.inf), (18, 255, -np.inf):
        actual = ops.matmul(x, with_one_bad_weight(sound, row, col, value), backend=fast_backend)
        assert (np.isfinite(actual) == (np.arange(19) != row)).all(), (row, col)


@pytest.mark.parametrize("format", sorted(set(Format) - {Format.LATTICE}), ids=format_name)
def test_embed_gives_the_table_rows(rng, format, backend):
    table = random_weights(rng, format, 9, 256)
    ids = [8, 0, 3, 3]
    expected = decoded(table)[ids].astype(np.float32)
    actual = ops.embed(table, ids, backend=backend)
    np.testing.assert_array_equal(actual, expected)


def test_a_lattice_product_undoes_the_rotation(rng, backend):
    values, x = normal(rng, 8, 768), normal(rng, 2, 768)
    weights = ops.quantize(values, Format.LATTICE)
    lost = (decoded(weights) - formats.rotate(values)) @ formats.rotate(x).T
    _, bound = product(x, weights, exact=False)
    expected = x.astype(np.float64) @ values.T + lost.T
    assert_within(ops.matmul(x, weights, backend=backend), expected, bound)


@pytest.mark.parametrize("batch", [1, 6])
def test_every_fp8_code(batch, exact_backend):
    codes = np.zeros((256, 32), np.uint8)
    codes[np.arange(256), np.arange(256) % 32] = np.arange(256)
    weights = ops.Weights(Format.FP8, codes, [1.0, 3.0], cols=32)
    expected = decoded(weights)
    assert np.isnan(expected).sum() == 2
    np.testing.assert_array_equal(ops.embed(weights, range(256), backend=exact_backend), expected)
    actual = ops.matmul(np.ones((batch, 32)), weights, backend=exact_backend)
    np.testing.assert_array_equal(actual[-1], expected.sum(axis=1))


@pytest.mark.parametrize("batch", [1, 6])
def test_fp8_blocks_cut_short_on_both_sides(rng, batch, exact_backend, fast_backend):
    weights, x = random_weights(rng, Format.FP8, 290, 672), normal(rng, batch, 672)
    for backend, exact in (exact_backend, True), (fast_backend, False):
        actual = ops.matmul(x, weights, backend=backend)
        assert_within(actual, *product(x, weights, exact=exact, backend=backend))


@pytest.mark.parametrize("cols", [32, 96, 800])
@pytest.mark.parametrize("batch", [1, 6])
def test_format_2_gives_the_bits_of_its_grouped_twin(rng, cols, batch, backend):
    """The canonical kernel would not, in fast arithmetic, so the tuned ones took both."""
    weights, x = ops.quantize(normal(rng, 21, cols), 2), normal(rng, batch, cols)
    scales = np.repeat(weights.scales, cols // 32, axis=1)
    twin = ops.Weights(Format.INT4_GROUPED, weights.codes, scales, cols=cols, group=32)
    assert_same_bits(ops.matmul(x, weights, backend=backend), ops.matmul(x, twin, backend=backend))
