"""Error bounds and comparisons. Bounds count roundings, each of relative size U, to first order."""

import numpy as np

U = 2.0**-24
TINY = 2.0**-126  # smaller results are flushed to zero

# The reduced argument, the series and the added one each cost at most a rounding.
EXP_ERROR = 3 * U
SIGMOID_ERROR = EXP_ERROR + 2 * U  # a sum and a division
SILU_ERROR = SIGMOID_ERROR + U
# e^2x - 1 cancels by a factor of at most 2, then come a sum and a division.
TANH_ERROR = 2 * EXP_ERROR + 2 * U
# Two caps, each a division, a tanh and a product; a sigmoid; two products.
SITU_ERROR = 2 * (TANH_ERROR + 2 * U) + SIGMOID_ERROR + 2 * U
SILU_SLOPE = 1.1  # its steepest


def sum_error(terms, lanes):
    """Relative to the sum of magnitudes, for partial sums that a butterfly joins."""
    return (np.ceil(terms / lanes) + np.log2(lanes)) * U


def norm_error(width, lanes):
    """The root halves the error of the sum, its mean and epsilon; four operations follow."""
    return (sum_error(width, lanes) + 3 * U) / 2 + 4 * U


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def assert_within(actual, expected, bound):
    assert actual.dtype == np.float32
    assert actual.shape == expected.shape
    error = np.abs(actual.astype(np.float64) - expected)
    outside = ~(error <= bound)  # so that a NaN is outside
    assert not outside.any(), (
        f"{outside.sum()} of {outside.size} are outside the bound: errors {error[outside][:3]}, "
        f"bounds {np.broadcast_to(bound, error.shape)[outside][:3]}"
    )


def assert_relative(actual, expected, error, floor=0.0):
    assert_within(actual, expected, error * np.abs(expected) + floor)


def assert_same_bits(actual, expected):
    """For two arrays, or two tuples of them."""
    if isinstance(actual, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*pair)
        return
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32), strict=True)
