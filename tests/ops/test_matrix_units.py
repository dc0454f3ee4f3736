"""The shapes and ranges that only a GPU's fast kernels tell apart."""

import numpy as np
import pytest

from colibri_py import ops
from colibri_py.ops import Format
from colibri_py.runtime.backend import gpu_backend
from tests.ops.bounds import assert_within, normal
from tests.ops.matrices import format_name, product, random_weights
from tests.ops.test_attention import attend, check_attention
from tests.support.backends import each_gpu

pytestmark = each_gpu


@pytest.fixture
def fast(gpu):
    return gpu_backend(gpu, exact=False)


@pytest.mark.parametrize("format", [Format.Q4, Format.Q8, Format.BF16], ids=format_name)
@pytest.mark.parametrize("batch", [64, 65, 128, 129, 200])
def test_products_across_the_edges_of_a_block(rng, fast, format, batch):
    weights, x = random_weights(rng, format, 131, 160), normal(rng, batch, 160)
    actual = ops.matmul(x, weights, backend=fast)
    assert_within(actual, *product(x, weights, exact=False, backend=fast))
    assert fast.counters()["cb_matrix_product"] == 1


@pytest.mark.parametrize("format", [Format.MXFP4, Format.INT4_GROUPED, Format.F32], ids=format_name)
def test_rows_of_weights_far_outside_the_range_of_a_half(rng, fast, format):
    weights, x = random_weights(rng, format, 9, 256), normal(rng, 6, 256)
    exponents = np.arange(-80, 81, 20)[:, None]
    if format == Format.MXFP4:
        weights.scales[:] = weights.scales + exponents
    else:
        (weights.codes if format == Format.F32 else weights.scales)[:] *= 2.0**exponents
    actual = ops.matmul(x, weights, backend=fast)
    assert_within(actual, *product(x, weights, exact=False, backend=fast))


@pytest.mark.parametrize(("position", "rows"), [(300, 1), (126, 5)])
def test_attention_at_the_widths_of_kimi_k3(rng, fast, position, rows):
    q, cache = normal(rng, rows, 40, 576), normal(rng, 1, 400, 576)
    check_attention(q, cache, position, {"scale": 192**-0.5, "latent_dim": 512}, fast)
    assert fast.counters()["cb_matrix_attend"] == 1


def test_float32_keys_too_large_for_a_half_stay_off_the_matrix_units(rng, fast):
    q, cache = normal(rng, 1, 16, 64), normal(rng, 1, 9, 64)
    q[..., -1], cache[0, 3, -1] = -1e-6, 1e5
    options = {"scale": 0.1, "latent_dim": 32}
    attended = ops.attention(q, cache, 8, **options, backend=fast)
    assert "cb_matrix_attend" not in fast.counters()
    np.testing.assert_allclose(attended, ops.attention(q, cache, 8, **options), atol=1e-5)


def test_a_query_too_large_for_a_half_leaves_no_key_out(rng, fast):
    q, cache = normal(rng, 1, 16, 64), normal(rng, 1, 9, 64)
    q[..., -1], cache[..., -1] = 1e5, -1e-6  # a product of -0.1, and minus infinity in halves
    attended = attend(q, cache, 8, scale=0.1, latent_dim=32, backend=fast)
    assert fast.counters()["cb_matrix_attend"] == 1
    assert np.isnan(attended).all()
