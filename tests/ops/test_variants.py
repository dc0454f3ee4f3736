"""The forms of operations that only some families use, against their formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from colibri_py.runtime.graph import GELU, PRODUCT, limited_silu
from colibri_py.selfcheck import batched, variants

X, Y = 4 * np.random.default_rng(0).standard_normal((2, 6, 72), np.float32)
x, y = X.astype(float), Y.astype(float)
NEAR = {"rtol": 1e-5, "atol": 1e-5}


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def test_the_activations(backend):
    gelu = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    assert_allclose(variants.gate(X, Y, GELU, backend=backend), gelu * y, **NEAR)
    capped = x.clip(None, 3)
    limited = capped * sigmoid(1.702 * capped) * (y.clip(-3, 3) + 1)
    assert_allclose(variants.gate(X, Y, limited_silu(3), backend=backend), limited, **NEAR)
    assert_allclose(variants.soft_clamp(X, 3, backend=backend), 3 * np.tanh(x / 3), **NEAR)


@pytest.mark.parametrize("gates", [X[:1], X[:, :1].copy(), X[:1, :1]], ids=["row", "column", "one"])
def test_a_single_row_or_column_is_repeated(backend, gates):
    assert (variants.gate(gates, Y, PRODUCT, backend=backend) == gates * Y).all()
    assert (variants.add_bias(X, Y[0], backend=backend)[0] == X + Y[0]).all()


def test_a_cap_hides_no_infinity(backend):
    infinite = np.full((1, 8), np.inf, np.float32)
    assert np.isnan(variants.soft_clamp(infinite, 3, backend=backend)).all()
    assert np.isnan(variants.gate(infinite, infinite, limited_silu(3), backend=backend)).all()


def test_the_scale_grows_from_its_floor_on(backend):
    positions = np.array([3, 4, 99, 100, 999_999, 1_000_000])[:, None]
    expected = x * (1 + 0.1 * np.log(np.maximum(1, (positions + 1) / 100)))
    actual = batched.position_scale(X, [3, 99, 999_999], 0.1, 100, backend=backend)
    assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("rows", [1, 2, 6])
@pytest.mark.parametrize("advance", [True, False])
def test_a_short_convolution_goes_on_from_its_window(backend, rows, advance):
    window, taps = Y[None, :3], Y[2:]
    out, after = batched.short_conv(window, X[:rows], taps, advance=advance, backend=backend)
    whole = np.vstack([y[:3], x[:rows]])
    assert_allclose(out, x[:rows] + sum(taps[j] * whole[j : j + rows] for j in range(4)), atol=1e-4)
    assert (after[0] == (whole[-3:] if advance else window[0])).all()


def test_shared_experts_count_in_the_sum_and_are_never_chosen(backend):
    logits = np.hstack([X[:, :30], np.full((6, 2), 20, np.float32)])
    weights = np.hstack(variants.route_with_shared(logits, 5, 2, Y[0, :32], backend=backend))
    ids = np.hstack([np.argsort(-x[:, :30])[:, :5], np.tile([30, 31], (6, 1))])
    scores = sigmoid(np.take_along_axis(logits.astype(float), ids, axis=1))
    assert_allclose(weights, 2 * scores / scores.sum(axis=1, keepdims=True) * y[0, ids], **NEAR)


def test_sigmoids_too_small_for_a_float_are_still_normalized(backend):
    logits = np.array([[-200, -300, -201]], np.float32)
    weights = variants.route_with_shared(logits, 1, 1, np.ones(3, np.float32), backend=backend)
    assert_allclose(np.hstack(weights), [2 * sigmoid(np.array([1, -1]))], **NEAR)
