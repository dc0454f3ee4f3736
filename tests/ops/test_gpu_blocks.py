"""GGUF's and MLX's formats in each of a GPU's kernels."""

import numpy as np
import pytest

from colibri_py import ops
from colibri_py._native import Matrix, format_info
from colibri_py.ops import Format
from colibri_py.ops.call import Call
from colibri_py.ops.matrices import pack
from colibri_py.runtime.backend import gpu_backend, round_up
from colibri_py.selfcheck import chains
from colibri_py.selfcheck.random_weights import random_weights as sized_weights
from colibri_py.selfcheck.tolerance import Tolerance
from tests.ops import blocks
from tests.ops.bounds import assert_same_bits, assert_within, normal
from tests.ops.matrices import BLOCK_FORMATS, COLUMN_STEPS, format_name, product, random_weights
from tests.ops.test_matmul import with_one_bad_weight
from tests.support.backends import each_gpu, kernels_left_out

pytestmark = each_gpu

TUNED = [format for format in BLOCK_FORMATS if format_info(format).is_tuned_on_gpu]
each_path = pytest.mark.parametrize("format", [*TUNED, Format.Q5_1], ids=format_name)
KERNELS = {1: "half", 3: "narrow", 11: "double"}  # by the number of inputs


@pytest.fixture
def fast(gpu):
    return gpu_backend(gpu, exact=False)


def check_few_inputs(rng, weights, backend, group=64):
    for batch, kernel in KERNELS.items():
        x = normal(rng, batch, weights.shape[1])
        expected = product(x, weights, exact=False, backend=backend, group=group)
        assert_within(ops.matmul(x, weights, backend=backend), *expected)
        is_canonical = batch == 1 and weights.format not in TUNED
        name = "cb_product" if is_canonical else f"cb_{kernel}_product"
        assert backend.counters()[f"{name}_of_blocks"] == 1


def check_tiles(x, weights, backend, group=64):
    first = chains.steady_product(x, weights, 0, backend=backend)
    assert_within(first, *product(x, weights, exact=False, backend=backend, group=group))
    if "cb_matrix_product_of_blocks" not in kernels_left_out(backend):
        assert_same_bits(chains.steady_product(x, weights, 1, backend=backend), first)
        assert backend.counters()["cb_matrix_product_of_blocks"] == 1
    assert backend.counters()["cb_small_matrix_product_of_blocks"] == 1


@pytest.mark.parametrize("format", BLOCK_FORMATS, ids=format_name)
def test_any_bytes_decode_to_the_bits_of_the_cpu(rng, gpu, format):
    """With scales of every size and every row of every codebook. A NaN may be any NaN."""
    rows = 128 if format.name.startswith("IQ") else 16
    weights = random_weights(rng, format, rows, 256, 32)
    for plane in weights.codes, weights.scales:
        if plane is not None:
            plane.view(np.uint8)[:] = rng.integers(256, size=plane.view(np.uint8).shape)
    pair = (ops.embed(weights, np.arange(rows), backend=b) for b in (gpu_backend(gpu), None))
    assert_same_bits(*(np.where(np.isnan(each), np.float32(7), each) for each in pair))


@each_path
def test_rows_whose_columns_several_simdgroups_share(rng, fast, format):
    check_few_inputs(
        rng, random_weights(rng, format, 35, round_up(1056, COLUMN_STEPS[format])), fast
    )


@each_path
def test_both_tiles_with_a_last_step_that_may_be_short(rng, fast, format):
    weights = random_weights(rng, format, 70, round_up(288, COLUMN_STEPS[format]))
    check_tiles(normal(rng, 66 if format == Format.Q4_K else 3, weights.shape[1]), weights, fast)


@pytest.mark.parametrize(
    ("format", "group"),
    [(Format.AFFINE4_BF16, 32), (Format.AFFINE8_BF16, 128), (Format.AFFINE3_F32, 128)],
)
def test_affine_groups_in_rows_far_outside_the_range_of_a_half(rng, fast, format, group):
    """A third of the rows are all bias, and in a third the bias cancels the top code."""
    codes = random_weights(rng, format, 27, 384, group).codes
    sizes = 2.0 ** np.arange(-80, 81, 20).repeat(3)[:, None]
    scales = rng.uniform(0.5, 1, (27, 384 // group)) * sizes
    shares = [[1e-6, 1, 1], [1, 1 - 2 ** blocks.affine_bits(format), 0]]  # scales, then biases
    factors = blocks.as_factors(format, scales * np.tile(shares, 9)[..., None])
    weights = ops.Weights(format, codes, factors, cols=384, group=group)
    check_few_inputs(rng, weights, fast, group)
    check_tiles(normal(rng, 2, 384), weights, fast, group)


@each_path
def test_a_non_finite_scale_spoils_its_output_alone_in_a_tile(rng, fast, format):
    sound, x = random_weights(rng, format, 6, 256), normal(rng, 2, 256)
    bad = with_one_bad_weight(with_one_bad_weight(sound, 2, 70, np.inf), 5, 200, np.nan)
    expected, actual = (chains.steady_product(x, w, -1, backend=fast) for w in (sound, bad))
    assert not np.isfinite(actual[:, [2, 5]]).any()
    assert_same_bits(actual[:, [0, 1, 3, 4]], expected[:, [0, 1, 3, 4]])


@each_path
def test_weights_off_a_multiple_of_16_bytes_give_the_same_bits(rng, fast, format):
    weights, shift = random_weights(rng, format, 5, 256), 8 if format in TUNED else 4
    layout, stored = pack(weights)
    for batch in 1, 3:
        call, x = Call("matmul", fast), normal(rng, batch, 256)
        shifted = np.pad(stored, (shift, -len(stored) % 4)).view(np.int32)
        placed = layout.placed(layout.codes + shift, layout.scales + shift)
        out = call.g.matmul(call.upload(x), Matrix(call.upload(shifted).buffer, placed))
        assert_same_bits(call.result(out, batch, 5), ops.matmul(x, weights, backend=fast))


@pytest.mark.parametrize(
    ("formats", "launches"),
    [
        ((Format.Q4_K, Format.Q4_K, Format.Q6_K), 2),
        ((Format.AFFINE4_BF16, Format.AFFINE4_BF16, Format.AFFINE6_BF16), 2),
        ((Format.IQ2_XXS, Format.Q5_K, Format.Q8), 3),
    ],
)
@pytest.mark.parametrize("rows", [1, 9])
def test_experts_whose_matrices_differ_in_format(rng, gpu, fast, formats, launches, rows):
    experts = {
        number: ops.Expert(*(sized_weights(rng, format, 256, 256) for format in formats))
        for number in (0, 3)
    }
    inputs = normal(rng, rows, 256), np.tile([3, 0], (rows, 1)), rng.uniform(0.1, 1, (rows, 2))

    def run(backend):
        return ops.moe_block_end(ops.moe_block_begin(*inputs, experts, backend=backend), {})

    expected = run(ops.cpu_backend(exact=True))
    assert_same_bits(run(gpu_backend(gpu, exact=True)), expected)
    errors = np.linalg.norm(run(fast) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < Tolerance.of(gpu, exact=False).two_products
    assert sum(n for name, n in fast.counters().items() if "product" in name) == launches
