"""What holds of the CPU alone: its threads, and its choice of kernels."""

import platform
import sys
from itertools import takewhile
from pathlib import Path

import numpy as np
import pytest

from colibri_py import ops
from colibri_py.ops import Format
from tests.ops.bounds import U, assert_same_bits, assert_within, normal
from tests.ops.cases import EVERY_OPERATION
from tests.ops.matrices import (
    BLOCK_FORMATS,
    DISTINCT_FORMATS,
    INTEGER_FORMATS,
    decoded,
    format_name,
    product,
    random_weights,
)
from tests.support.backends import X86_FLAGS, each_instruction_set, needs_instruction_set


def kernels_used(rng, weights, rows, **options):
    backend = ops.cpu_backend(threads=1, **options)
    ops.matmul(normal(rng, rows, weights.shape[1]), weights, backend=backend)
    return {name for name, uses in backend.counters().items() if uses} - {"cpu_operations"}


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("threads", [2, 3, 5])
@each_instruction_set
def test_bits_do_not_depend_on_the_thread_count(instruction_set, exact, threads):
    one, many = (
        ops.cpu_backend(exact=exact, threads=count, instruction_set=instruction_set)
        for count in (1, threads)
    )
    for operation in EVERY_OPERATION.values():
        assert_same_bits(operation(backend=many), operation(backend=one))


@pytest.mark.parametrize("format", DISTINCT_FORMATS, ids=format_name)
@each_instruction_set
def test_the_choice_of_kernel(rng, instruction_set, format):
    few, many = "float_products", "tiled_float_products"
    if format in INTEGER_FORMATS:
        few, many = "integer_products", "tiled_integer_products"
    elif format in BLOCK_FORMATS:
        few, many = "block_products", "tiled_block_products"
    elif format == Format.LATTICE:
        few = many = "canonical_products"
    weights = random_weights(rng, format, 5, 256)
    for rows, fast in (1, few), (3, few), (9, many), (33, many):
        for exact, kernel in (True, "canonical_products"), (False, fast):
            used = kernels_used(rng, weights, rows, exact=exact, instruction_set=instruction_set)
            assert used == {kernel}


@pytest.mark.parametrize(("cols", "group"), [(73, 64), (96, 48)])
@each_instruction_set
def test_groups_not_of_32_take_the_canonical_kernel(rng, instruction_set, cols, group):
    weights = random_weights(rng, Format.INT4_GROUPED, 5, cols, group)
    assert kernels_used(rng, weights, 1, instruction_set=instruction_set) == {"canonical_products"}


@each_instruction_set
def test_denormals_are_flushed_but_not_for_the_caller(instruction_set):
    denormal = np.full(9, 1e-40, np.float32)
    backend = ops.cpu_backend(exact=True, instruction_set=instruction_set)
    assert not ops.add(denormal, denormal, backend=backend).view(np.uint32).any()
    assert (denormal + denormal).view(np.uint32).all()


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="not x86 Linux"
)
def test_every_set_that_the_processor_has_is_offered():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    expected = takewhile(lambda name: X86_FLAGS[name] <= flags, X86_FLAGS)
    assert ops.instruction_sets()[::-1] == ["portable", *expected]


@each_instruction_set
@pytest.mark.parametrize("format", [Format.MXFP4, Format.Q8, Format.BF16], ids=format_name)
def test_a_product_too_large_for_one_task_or_for_the_cache(rng, instruction_set, format):
    weights = random_weights(rng, format, 275, 4128)
    x = rng.integers(-127, 128, (107, 4128)).astype(np.float32)
    x[:, ::32] = 127  # on the int8 grid, which makes the bound tight
    one, many = (ops.cpu_backend(threads=n, instruction_set=instruction_set) for n in (1, 5))
    actual = ops.matmul(x, weights, backend=one)
    assert_within(actual, *product(x, weights, exact=False, backend=one, on_grid=True))
    assert_same_bits(ops.matmul(x, weights, backend=many), actual)


def nearest_bfloat16(values):
    fraction, exponent = np.frexp(values.astype(np.float32).astype(np.float64))
    return np.ldexp(np.round(fraction * 2**8), exponent - 8)


@needs_instruction_set("amx")
@pytest.mark.parametrize("format", INTEGER_FORMATS, ids=format_name)
@pytest.mark.parametrize(("batch", "cols"), [(4, 32), (16, 544), (33, 96), (130, 2080)])
def test_amx_multiplies_the_nearest_bfloat16_values(rng, format, batch, cols):
    """Rounding to int8 would miss this bound, so the matrix unit did the work."""
    weights, x = random_weights(rng, format, 70, cols), normal(rng, batch, cols)
    actual = ops.matmul(x, weights, backend=ops.cpu_backend(threads=1, instruction_set="amx"))
    x, values = nearest_bfloat16(x), nearest_bfloat16(decoded(weights))
    assert_within(actual, x @ values.T, cols * U * np.abs(x) @ np.abs(values).T)
