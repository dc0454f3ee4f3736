"""What holds of the CPU alone: its threads, and its choice of kernels."""

import numpy as np
import pytest

from colibri_py import ops
from colibri_py.ops import Format
from tests.ops.bounds import assert_same_bits, normal
from tests.ops.cases import EVERY_OPERATION
from tests.ops.matrices import INTEGER_FORMATS, format_name, random_weights

pytestmark = pytest.mark.parametrize("instruction_set", ops.instruction_sets())


def kernels_used(rng, weights, rows, **options):
    backend = ops.cpu_backend(threads=1, **options)
    ops.matmul(normal(rng, rows, weights.shape[1]), weights, backend=backend)
    return {name for name, uses in backend.counters().items() if uses} - {"cpu_operations"}


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("threads", [2, 3, 5])
def test_bits_do_not_depend_on_the_thread_count(instruction_set, exact, threads):
    one, many = (
        ops.cpu_backend(exact=exact, threads=count, instruction_set=instruction_set)
        for count in (1, threads)
    )
    for operation in EVERY_OPERATION.values():
        assert_same_bits(operation(backend=many), operation(backend=one))


@pytest.mark.parametrize("format", Format, ids=format_name)
def test_the_choice_of_kernel(rng, instruction_set, format):
    few, many = "float_products", "canonical_products"
    if format in INTEGER_FORMATS:
        few, many = "integer_products", "tiled_integer_products"
    elif format == Format.LATTICE:
        few = many
    weights = random_weights(rng, format, 5, 256)
    for rows, fast in (1, few), (3, few), (4, many), (33, many):
        for exact, kernel in (True, "canonical_products"), (False, fast):
            used = kernels_used(rng, weights, rows, exact=exact, instruction_set=instruction_set)
            assert used == {kernel}


@pytest.mark.parametrize(("cols", "group"), [(73, 64), (96, 48)])
def test_groups_not_of_32_take_the_canonical_kernel(rng, instruction_set, cols, group):
    weights = random_weights(rng, Format.INT4_GROUPED, 5, cols, group)
    assert kernels_used(rng, weights, 1, instruction_set=instruction_set) == {"canonical_products"}


def test_denormals_are_flushed_but_not_for_the_caller(instruction_set):
    denormal = np.full(9, 1e-40, np.float32)
    backend = ops.cpu_backend(exact=True, instruction_set=instruction_set)
    assert not ops.add(denormal, denormal, backend=backend).view(np.uint32).any()
    assert (denormal + denormal).view(np.uint32).all()
