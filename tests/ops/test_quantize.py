import numpy as np
import pytest

from colibri_py import ops
from colibri_py.errors import InputError
from colibri_py.ops import Format
from tests.ops.bounds import U, assert_within, normal
from tests.ops.matrices import decoded, format_name, product, random_weights, rotation_bound
from tests.reference import formats

ENCODED = [Format.INT8_ROW, Format.INT4_GROUPED, Format.LATTICE, Format.Q8, Format.Q4]
HALF_STEP = 2.0**-24  # between subnormal halves


def with_zeros_and_ties(rng, cols, largest):
    values = normal(rng, 6, cols)
    values[1] = 0
    values[2] = rng.integers(-largest, largest, cols) + 0.5
    values[2, ::16] = largest
    return values


@pytest.mark.parametrize("format", Format, ids=format_name)
def test_decoding_equals_the_reference(rng, format):
    weights = random_weights(rng, format, 7, 512)
    np.testing.assert_array_equal(ops.dequantize(weights), decoded(weights).astype(np.float32))


def test_every_half_is_decoded():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    actual = ops.dequantize(ops.Weights(Format.F16, halves, cols=256))
    np.testing.assert_array_equal(actual, halves.astype(np.float32))


@pytest.mark.parametrize("cols", [1, 7, 64, 129, 1000])
def test_int8_bytes_equal_the_reference(rng, cols):
    values = with_zeros_and_ties(rng, cols, 127)
    weights = ops.quantize(values, Format.INT8_ROW)
    codes, scales = formats.quantize_int8(values)
    np.testing.assert_array_equal(weights.codes, codes)
    np.testing.assert_array_equal(weights.scales.ravel(), scales)


@pytest.mark.parametrize(("cols", "group"), [(1, 16), (73, 32), (128, 64), (129, 64), (500, 48)])
def test_int4_bytes_equal_the_reference(rng, cols, group):
    values = with_zeros_and_ties(rng, cols, 7)
    weights = ops.quantize(values, Format.INT4_GROUPED, group=group)
    codes, scales = formats.quantize_int4(values, group)
    np.testing.assert_array_equal(weights.codes, codes)
    np.testing.assert_array_equal(weights.scales, scales)


@pytest.mark.parametrize("size", [1e4, 1.0, 1e-3, 1e-5, 1e-7])
def test_q8_is_within_half_a_step(rng, size):
    values = size * normal(rng, 16, 288)
    largest = np.abs(values).reshape(16, -1, 32).max(axis=-1).repeat(32, axis=-1)
    step = largest / 127 * (1 + 2.0**-11) + HALF_STEP  # the scale is rounded to a half
    actual = ops.dequantize(ops.quantize(values, Format.Q8))
    assert_within(actual, values.astype(np.float64), step / 2 + 3 * U * largest)


@pytest.mark.parametrize("size", [1e3, 1.0, 1e-4])
def test_the_q4_scale_search_beats_plain_rounding(rng, size):
    values = size * normal(rng, 64, 288)
    groups = values.reshape(-1, 32)
    extremes = np.take_along_axis(groups, np.abs(groups).argmax(axis=1)[:, None], axis=1)
    error = np.linalg.norm(decoded(ops.quantize(values, Format.Q4)) - values)
    for reach in 7, -8:
        scales = (extremes / reach).astype(np.float16).astype(np.float64)
        plain = np.clip(np.rint(groups / scales), -8, 7) * scales
        assert error < np.linalg.norm(plain - groups)


@pytest.mark.parametrize("size", [1.0, 5e-4])
def test_the_lattice_beats_the_best_scalar_code_of_two_bits(rng, size):
    values = size * normal(rng, 8, 768)
    error = decoded(ops.quantize(values, Format.LATTICE)) - formats.rotate(values)
    # Shannon's limit for Gaussian values, which no code of two bits a weight can pass.
    assert np.linalg.norm(error) / np.linalg.norm(values) < 2.0**-2


@pytest.mark.parametrize("format", [Format.Q8, Format.Q4, Format.LATTICE], ids=format_name)
def test_subnormal_half_scales_are_not_flushed(rng, format, backend):
    weights = ops.quantize(2e-5 * normal(rng, 17, 256), format)
    scales = weights.codes[:, 96:].view(np.float16) if weights.scales is None else weights.scales
    assert np.all((scales != 0) & (np.abs(scales) < np.finfo(np.float16).smallest_normal))
    values = decoded(weights)
    np.testing.assert_array_equal(ops.dequantize(weights), values.astype(np.float32))
    for batch in 1, 5:
        x = np.eye(batch, 256)
        expected = product(x, weights, exact=False, backend=backend, on_grid=True)
        assert_within(ops.matmul(x, weights, backend=backend), *expected)


def test_a_read_only_array_can_be_quantized(rng):
    values = normal(rng, 2, 32)
    expected = ops.quantize(values, Format.Q8)
    values.flags.writeable = False
    np.testing.assert_array_equal(ops.quantize(values, Format.Q8).codes, expected.codes)


@pytest.mark.parametrize("format", ENCODED, ids=format_name)
def test_zeros_stay_zeros(format):
    assert not ops.dequantize(ops.quantize(np.zeros((2, 256)), format)).any()


@pytest.mark.parametrize("format", ENCODED, ids=format_name)
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf, 1e30])
def test_non_finite_and_huge_weights_are_refused(rng, format, poison):
    values = normal(rng, 3, 256)
    values[2, 255] = poison
    with pytest.raises(InputError, match="finite weights"):
        ops.quantize(values, format)


@pytest.mark.parametrize("cols", [1, 6, 256, 768, 3584, 6144, 65536])
def test_rotation(rng, cols):
    x = normal(rng, 2, cols)
    assert_within(ops.rotate(x), formats.rotate(x), rotation_bound(x))
