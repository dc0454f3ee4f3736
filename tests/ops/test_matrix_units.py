"""The shapes and ranges that only a GPU's fast kernels tell apart."""

import numpy as np
import pytest

from colibri_py import ops
from colibri_py._native import PageType
from colibri_py.ops import Format
from colibri_py.runtime.backend import gpu_backend
from colibri_py.selfcheck import batched
from tests.ops.bounds import assert_same_bits, assert_within, normal
from tests.ops.matrices import format_name, product, random_weights
from tests.ops.test_attention import attend, attention_bound, check_attention
from tests.ops.test_int8_pages import rounded
from tests.ops.test_spans import STARTS, by_span, random_caches
from tests.ops.test_steady import record_steadily
from tests.support.backends import each_gpu, kernels_left_out

pytestmark = each_gpu


@pytest.fixture
def fast(gpu):
    return gpu_backend(gpu, exact=False)


def check_product(x, weights, backend, kernel):
    actual = ops.matmul(x, weights, backend=backend)
    assert_within(actual, *product(x, weights, exact=False, backend=backend))
    if kernel == "cb_matrix_product" and kernel in kernels_left_out(backend):
        kernel = "cb_small_matrix_product"
    assert backend.counters()[kernel] == 1


@pytest.mark.parametrize("format", [Format.Q4, Format.Q8, Format.BF16], ids=format_name)
@pytest.mark.parametrize("batch", [64, 65, 128, 129, 200])
def test_products_across_the_edges_of_a_block(rng, fast, monkeypatch, format, batch):
    record_steadily(monkeypatch)
    weights = random_weights(rng, format, 131, 160)
    check_product(normal(rng, batch, 160), weights, fast, "cb_matrix_product")


def test_many_inputs_and_rows_take_the_blocks_unasked(rng, fast):
    weights = random_weights(rng, Format.Q4, 100 * 128, 32)
    check_product(normal(rng, 128, 32), weights, fast, "cb_matrix_product")


@pytest.mark.parametrize("format", [Format.Q4, Format.Q8, Format.FP8], ids=format_name)
@pytest.mark.parametrize(("batch", "cols"), [(2, 1184), (8, 160), (9, 288), (16, 32), (35, 544)])
def test_products_across_the_edges_of_a_narrow_tile(rng, fast, format, batch, cols):
    weights = random_weights(rng, format, 75, cols)
    kernel = "cb_narrow_product" if batch <= 8 else "cb_double_product"
    check_product(normal(rng, batch, cols), weights, fast, kernel)


@pytest.mark.parametrize("format", [Format.Q4, Format.Q8], ids=format_name)
@pytest.mark.parametrize("cols", [32, 1056, 4128])
def test_one_input_with_its_columns_shared_by_one_two_and_four(rng, fast, format, cols):
    weights = random_weights(rng, format, 23, cols)
    check_product(normal(rng, 1, cols), weights, fast, "cb_half_product")


@pytest.mark.parametrize("format", [Format.BF16, Format.Q4], ids=format_name)
def test_one_input_and_many_short_rows_take_the_matrix_units(rng, fast, format):
    weights, x = random_weights(rng, format, 8195, 128), normal(rng, 1, 128)
    expected, bound = product(x.repeat(2, axis=0), weights, exact=False, backend=fast)
    assert_within(ops.matmul(x, weights, backend=fast), expected[:1], bound[:1])
    assert fast.counters()["cb_narrow_product"] == 1


def far_outside_the_half_range(rng, format, rows, cols):
    weights = random_weights(rng, format, rows, cols)
    exponents = np.resize(np.arange(-80, 81, 20), rows)[:, None]
    if format == Format.MXFP4:
        weights.scales[:] = weights.scales + exponents
    else:
        (weights.codes if format == Format.F32 else weights.scales)[:] *= 2.0**exponents
    return weights


@pytest.mark.parametrize("format", [Format.MXFP4, Format.INT4_GROUPED, Format.F32], ids=format_name)
def test_rows_of_weights_far_outside_the_range_of_a_half(rng, fast, monkeypatch, format):
    # Float weights take the narrow kernel only if reading them for each input would be slow.
    weights, x = far_outside_the_half_range(rng, format, 256, 1056), normal(rng, 16, 1056)
    check_product(x, weights, fast, "cb_double_product")
    record_steadily(monkeypatch)
    check_product(x, weights, fast, "cb_matrix_product")


@pytest.mark.parametrize(
    ("format", "batch", "rows", "kernel"),
    [
        (Format.BF16, 8, 1100, "cb_narrow_product"),
        (Format.F16, 12, 700, "cb_double_product"),
        (Format.LATTICE, 128, 384, "cb_double_product"),
    ],
)
def test_weights_without_scales_take_the_narrow_kernels(rng, fast, format, batch, rows, kernel):
    check_product(normal(rng, batch, 1024), random_weights(rng, format, rows, 1024), fast, kernel)


@pytest.mark.parametrize(("position", "rows"), [(300, 1), (126, 5)])
def test_attention_at_the_widths_of_kimi_k3(rng, fast, position, rows):
    q, cache = normal(rng, rows, 40, 576), normal(rng, 1, 400, 576)
    check_attention(q, cache, position, {"scale": 192**-0.5, "latent_dim": 512}, fast)
    assert fast.counters()["cb_matrix_attend"] == 1


@pytest.mark.parametrize(("dim", "position"), [(136, 150), (264, 3), (520, 150)])
def test_values_in_stages_of_every_shape_and_in_slices(rng, fast, dim, position):
    q, cache = normal(rng, 2, 2, 24), normal(rng, 1, position + 2, 24 + dim)
    check_attention(q, cache, position, {"scale": 0.2, "latent_dim": None}, fast)
    assert fast.counters()["cb_matrix_attend"] == 1


@pytest.mark.parametrize(("rows", "heads", "position"), [(1, 1, 4200), (3, 5, 143), (16, 1, 9)])
def test_strips_of_the_widest_heads(rng, fast, rows, heads, position):
    """The first has more strips than there are parts."""
    q, cache = normal(rng, rows, heads, 128), normal(rng, 1, position + rows, 256)
    check_attention(q, cache, position, {"scale": 0.1, "latent_dim": None}, fast)
    assert fast.counters()["cb_strip_attend"] == 1


@pytest.mark.parametrize(("rows", "kernel"), [(2, "cb_strip_attend"), (5, "cb_matrix_attend")])
def test_attention_over_8_bit_pages(rng, fast, rows, kernel):
    q, caches = normal(rng, 3 * rows, 8, 48), random_caches(rng, 2, 48 + 72, rows)
    options = {"scale": 0.25, "latent_dim": None}
    actual = batched.attention(q, caches, STARTS, **options, page_type=PageType.INT8, backend=fast)
    assert fast.counters()[kernel] == 1
    for *case, own in zip(by_span(q), rounded(caches), STARTS, by_span(actual), strict=True):
        assert_within(own, *attention_bound(*case, options, fast))


def test_float32_keys_too_large_for_a_half_stay_off_the_matrix_units(rng, fast):
    q, cache = normal(rng, 1, 16, 64), normal(rng, 1, 9, 64)
    q[..., -1], cache[0, 3, -1] = -1e-6, 1e5
    options = {"scale": 0.1, "latent_dim": 32}
    attended = ops.attention(q, cache, 8, **options, backend=fast)
    assert fast.counters()["cb_attend"] == 1
    np.testing.assert_allclose(attended, ops.attention(q, cache, 8, **options), atol=1e-5)


@pytest.mark.parametrize(("heads", "kernel"), [(16, "cb_strip_attend"), (17, "cb_matrix_attend")])
@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_queries_far_outside_the_range_of_a_half(rng, fast, heads, kernel, size):
    q, cache = normal(rng, 1, heads, 64), normal(rng, 1, 9, 64)
    scaled = attend(q * size, cache, 8, scale=0.125 / size, latent_dim=32, backend=fast)
    assert fast.counters()[kernel] == 1
    assert_same_bits(scaled, attend(q, cache, 8, scale=0.125, latent_dim=32, backend=fast))
