"""How far a correct backend may be from exact, as the length of a row's error over the row's own.

Roundings are independent, so n of them add up to the square root of n times one.
"""

from dataclasses import dataclass
from math import sqrt

# No sum has more than 2^16 terms, each rounded to float32.
FLOAT32 = sqrt(2**16) * 2.0**-24
# An input is rounded to half, and so are the partial sums of at most 32 terms.
HALF = sqrt(1 + 32) * 2.0**-11
# The int8 step is 1/127 of the largest of 32 inputs, which is at most sqrt(32) times their root
# mean square. Rounding to a grid errs by its step over sqrt(12).
INT8 = sqrt(32) / 127 / sqrt(12)

# A gate multiplies two results that both err, and a softmax has a score in two places.
_NONLINEAR_GAIN = 2
_EXPERT_STAGES = 2
_SUBLAYER_STAGES = 4


@dataclass(frozen=True)
class Tolerance:
    """The bounds for one backend and kind of arithmetic.

    Attributes:
        product: For one matrix product.
    """

    product: float

    @classmethod
    def of(cls, backend: str, *, exact: bool) -> "Tolerance":
        if exact:
            return cls(FLOAT32)
        return cls(INT8 if backend == "cpu" else HALF)

    @property
    def two_products(self) -> float:
        """For an expert or attention: a product, something nonlinear, and another product."""
        return _EXPERT_STAGES * _NONLINEAR_GAIN * self.product

    @property
    def sublayer(self) -> float:
        """For all that lies between a normed input and the sublayer's output."""
        return _SUBLAYER_STAGES * _NONLINEAR_GAIN * self.product


IN_FLOAT32 = Tolerance(FLOAT32)
