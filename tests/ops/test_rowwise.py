import numpy as np
import pytest

from colibri_py import ops
from tests.ops import bounds
from tests.ops.bounds import TINY, U, assert_relative, assert_same_bits, assert_within, normal
from tests.reference import operations as reference


def whole_range():
    """Every binade of both signs, and densely where the functions bend."""
    magnitudes = np.geomspace(1e-35, 3e38, 20_000)
    parts = [-magnitudes, magnitudes, np.linspace(-110, 110, 40_001), np.linspace(-2, 2, 20_001)]
    return np.concatenate(parts).astype(np.float32)


@pytest.mark.parametrize("width", [1, 2, 16, 32, 73, 128, 256, 257, 2048, 4096, 6144, 16384])
def test_rms_norm(rng, width, backend):
    x, weight = normal(rng, 32, width), normal(rng, width)
    x[1] = 0
    x[2] *= 1e-3  # where epsilon counts
    expected = reference.rms_norm(x, weight, 1e-5)
    for rows in 1, 2, 7, 32:
        actual = ops.rms_norm(x[:rows], weight, backend=backend)
        assert_relative(actual, expected[:rows], bounds.norm_error(width, 256))


@pytest.mark.parametrize("size", [1, 16, 32, 256, 6144, 32768, 65537, 131072, 262145])
def test_add(rng, size, backend):
    x, y = normal(rng, 2, size)
    assert_same_bits(ops.add(x, y, backend=backend), x + y)


@pytest.mark.parametrize("size", [1, 2, 7, 13, 16, 32, 128, 256, 2048, 32768, 65536, 131073])
def test_gates(rng, size, backend):
    gate, up = 5 * normal(rng, 2, size)
    actual = ops.silu_gate(gate, up, backend=backend)
    assert_relative(actual, reference.silu_gate(gate, up), bounds.SILU_ERROR + U)
    actual = ops.sigmoid_gate(gate, up, backend=backend)
    assert_relative(actual, reference.sigmoid(gate) * up, bounds.SIGMOID_ERROR + U)
    actual = ops.situ_gate(gate, up, 4, 25, backend=backend)
    assert_relative(actual, reference.situ_gate(gate, up, 4, 25), bounds.SITU_ERROR)


def test_sigmoid_and_silu_over_their_whole_range(backend):
    x = whole_range()
    ones = np.ones_like(x)
    actual = ops.sigmoid_gate(x, ones, backend=backend)
    assert_relative(actual, reference.sigmoid(x), bounds.SIGMOID_ERROR, TINY)
    actual = ops.silu_gate(x, ones, backend=backend)
    # The sigmoid is flushed from -87.3 down, where x times it is at most 88 * TINY.
    assert_relative(actual, reference.silu(x), bounds.SILU_ERROR, 88 * TINY)


def test_tanh_over_its_whole_range(backend):
    x = whole_range()
    actual = ops.situ_gate(np.full_like(x, 100), x, 1, 1, backend=backend)  # the gate gives 1
    assert_relative(actual, np.tanh(x.astype(np.float64)), bounds.TANH_ERROR, TINY)


@pytest.mark.parametrize("gate", [ops.silu_gate, ops.sigmoid_gate, ops.situ_gate])
def test_gates_pass_nan_on(gate, backend):
    actual = gate([np.nan, 1, 1] * 7, [1, np.nan, 1] * 7, backend=backend)
    assert np.isnan(actual).tolist() == [True, True, False] * 7


def test_the_caps_of_situ_hide_no_infinity(backend):
    gate, up = [np.inf, -np.inf, 1, 3e38] * 5, [1, 1, np.inf, 3e38] * 5
    actual = ops.situ_gate(gate, up, backend=backend)
    assert np.isnan(actual).tolist() == [True, True, True, False] * 5


@pytest.mark.parametrize(("count", "width"), [(2, 1), (3, 73), (9, 512), (128, 40), (4, 7168)])
def test_attn_res_mix(rng, count, width, backend):
    vectors, norm_weight = normal(rng, count, 3, width), normal(rng, width)
    projection = normal(rng, width) / np.float32(np.sqrt(width))
    magnitudes = np.abs(reference.rms_norm(vectors, norm_weight, 1e-5)) @ np.abs(projection)
    # The dot product and the norm; the scorer's rounding; taking the highest score away.
    score_error = bounds.sum_error(width, 256) + bounds.norm_error(width, 256) + 3 * U
    share_error = 2 * (score_error * magnitudes.max() + bounds.EXP_ERROR) + (count + 1) * U
    assert_within(
        ops.attn_res_mix(vectors, norm_weight, projection, backend=backend),
        reference.attn_res_mix(vectors, norm_weight, projection, 1e-5),
        (share_error + count * U) * np.abs(vectors).max(axis=0),
    )


def test_a_mix_of_one_vector_is_that_vector(rng):
    vectors = normal(rng, 1, 3, 8)
    assert_same_bits(ops.attn_res_mix(vectors, *normal(rng, 2, 8)), vectors[0])
