import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from colibri_py import ops
from colibri_py.ops import Format
from tests.ops.bounds import U, assert_same_bits, assert_within
from tests.properties.seeded import seeded

COLS = 64
LEAST_SCALE = 1e-8  # of the formats whose scales are float32
HALF_ROUNDING, HALF_STEP = 2.0**-11, 2.0**-24  # relative, and between subnormal halves

# The columns that share a scale, and the largest code, by the format's number.
SYMMETRIC = {1: (COLS, 127), 2: (COLS, 7), 3: (COLS, 1), 4: (16, 7), 5: (64, 3)}


def matrices(cols=COLS):
    return arrays(np.float32, (2, cols), elements=st.floats(-65504, 65504, width=32))


def round_trip(values, format):
    return ops.dequantize(ops.quantize(values, format, group=16))


def largest_of_group(values, group):
    groups = np.abs(values.astype(np.float64)).reshape(len(values), -1, group)
    return groups.max(axis=-1).repeat(group, axis=-1)


@pytest.mark.parametrize("format", SYMMETRIC)
@seeded
@given(values=matrices())
def test_a_weight_moves_by_at_most_half_a_step(format, values):
    group, largest_code = SYMMETRIC[format]
    largest = largest_of_group(values, group)
    step = np.maximum(largest / largest_code, LEAST_SCALE)
    # The scale, the quotient and the product are each rounded.
    bound = step / 2 + 3 * U * step * largest_code
    assert_within(round_trip(values, format), values.astype(np.float64), bound)


@seeded
@given(values=matrices())
def test_q8_moves_a_weight_by_at_most_half_a_step(values):
    largest = largest_of_group(values, 32)
    step = largest / 127 * (1 + HALF_ROUNDING) + HALF_STEP
    bound = step / 2 + 3 * U * largest
    assert_within(round_trip(values, Format.Q8), values.astype(np.float64), bound)


@pytest.mark.parametrize("format", [Format.Q4, Format.LATTICE], ids=["Q4", "LATTICE"])
@seeded
@given(values=matrices(256))
def test_a_searched_row_is_finite_and_independent_of_its_neighbour(format, values):
    values = values / 16  # the lattice's rotation can gather a row's length in one weight
    together = round_trip(values, format)
    assert np.isfinite(together).all()
    assert_same_bits(round_trip(values[1:], format), together[1:])
