"""The arm64 build, under qemu, beside this machine's own."""

import subprocess
from functools import partial

import numpy as np
import pytest

from colibri_py import _native, ops
from colibri_py._native import PageType
from colibri_py.ops import Format
from colibri_py.selfcheck.compare import compare_kernels
from colibri_py.selfcheck.tolerance import Tolerance
from tests.arm.sources import FLAGS
from tests.ops import test_blocks as blocks
from tests.ops import test_int8_pages as int8_pages
from tests.ops import test_matmul as products
from tests.ops import test_spans as spans
from tests.ops.bounds import normal
from tests.ops.matrices import INTEGER_FORMATS, format_name

pytestmark = pytest.mark.slow

# The plainest processor that has each set. It traps on any instruction of a later one.
PROCESSORS = {"portable": "cortex-a72", "dotprod": "neoverse-n1", "i8mm": "max"}
FAST_KERNELS = {"integer_products", "tiled_integer_products", "float_products"}
FAST_KERNELS |= {"block_products", "tiled_block_products"}
ENCODED_FORMATS = sorted({Format.F32, Format.LATTICE, *INTEGER_FORMATS} - {Format.MXFP4})

each_set = pytest.mark.parametrize("instruction_set", FLAGS)
each_tuned_set = pytest.mark.parametrize("instruction_set", list(FLAGS)[1:])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        ("cortex-a72", ["portable"]),
        ("neoverse-n1", ["dotprod", "portable"]),
        ("max", ["i8mm", "dotprod", "portable"]),
    ],
)
def test_a_processor_is_offered_the_sets_that_it_has(emulate, processor, expected):
    assert subprocess.check_output(emulate(processor), text=True).split() == expected


@each_set
@pytest.mark.parametrize("exact", [True, False], ids=["exact", "fast"])
def test_every_operation(arm_backend, instruction_set, exact):
    tested = arm_backend(PROCESSORS[instruction_set], instruction_set, exact=exact)
    tolerance = Tolerance.of("cpu", exact=exact)
    checks = list(compare_kernels(tested, ops.cpu_backend(exact=True, threads=1), tolerance))
    assert [check for check in checks if not check.passed] == []
    if exact:
        assert [check for check in checks if not check.bits_equal] == []
    used = tested.counters().keys()
    assert used >= {"canonical_products", "tiled_attention", "split_attention"}
    assert used & FAST_KERNELS == (set() if exact else FAST_KERNELS)


@each_set
def test_attention_of_a_pair_has_the_same_bits(rng, arm_backend, instruction_set):
    tested = arm_backend(PROCESSORS[instruction_set], instruction_set, exact=True)
    q, cache = normal(rng, 1, 4, 56), normal(rng, 2, 300, 56 + 40)
    actual = ops.attention(q, cache, 290, scale=0.125, backend=tested)
    assert actual.tobytes() == ops.attention(q, cache, 290, scale=0.125).tobytes()
    assert "direct_attention" in tested.counters()


@each_set
def test_half_pages(rng, arm_backend, instruction_set):
    fast = partial(arm_backend, PROCESSORS[instruction_set], instruction_set, exact=False)
    spans.test_kv_write(rng, PageType.HALF, fast())
    int8_pages.test_kv_write(rng, 23, 49, fast())
    int8_pages.test_attention(rng, 1, 4, 2, 24, 72, fast())
    spans.test_a_value_beyond_the_half_range_is_marked(PageType.HALF, 2, 65520, fast())
    for shape in spans.SHAPES:
        spans.test_attention_over_halves(rng, *shape, fast())


@each_tuned_set
@pytest.mark.parametrize("format", INTEGER_FORMATS, ids=format_name)
def test_integer_products_at_their_edges(rng, arm_backend, instruction_set, format):
    fast = arm_backend(PROCESSORS[instruction_set], instruction_set, exact=False)
    products.test_fast_products_of_inputs_on_the_int8_grid(rng, format, fast)
    for batch in 1, 9:
        products.test_extreme_codes_and_inputs_overflow_no_integer_sum(rng, format, batch, fast)
    for size in 0.0, 1e-25, 1e25:
        products.test_fast_products_at_any_size_of_input(rng, format, size, fast)
    for poison in np.nan, np.inf:
        products.test_a_non_finite_input_spoils_its_row_alone(rng, format, poison, fast)
    assert fast.counters().keys() >= {"integer_products", "tiled_integer_products"}


@pytest.mark.parametrize("format", blocks.SAMPLE, ids=format_name)
def test_block_products_at_their_edges(rng, arm_backend, format):
    """The two tuned sets share these kernels."""
    fast = arm_backend(PROCESSORS["dotprod"], "dotprod", exact=False)
    for batch in 1, 7, 23:
        blocks.test_inputs_on_the_int8_grid_lose_nothing(rng, format, batch, fast)
    blocks.test_the_largest_codes_and_inputs_overflow_no_sum(rng, format, fast)
    assert fast.counters().keys() >= {"block_products", "tiled_block_products"}


@each_tuned_set
def test_group_sizes(rng, arm_backend, instruction_set):
    processor = PROCESSORS[instruction_set]
    exact, fast = (arm_backend(processor, instruction_set, exact=mode) for mode in (True, False))
    for group in 32, 96, 128, 256:
        products.test_group_sizes_with_a_short_last_group(rng, group, exact, fast)
    assert "canonical_products" not in fast.counters()


@pytest.mark.parametrize("format", ENCODED_FORMATS, ids=format_name)
def test_weights_are_quantized_to_the_same_bytes(rng, start_remote, format):
    remote = start_remote("neoverse-n1", "dotprod", exact=True)
    values = normal(rng, 3, 512)
    layouts = (
        _native.MatrixLayout.packed(each, *values.shape, 64) for each in (Format.F32, format)
    )
    source, target = (_native.Matrix(remote.allocate(each.end), each) for each in layouts)
    remote.write(source.buffer, 0, values.reshape(-1).view(np.uint8))
    remote.run([("convert", source, target)])

    actual, expected = np.zeros((2, target.layout.end), np.uint8)
    remote.read(target.buffer, 0, actual)
    _native.encode(values, target.layout, expected)
    np.testing.assert_array_equal(actual, expected)
