"""What a layer holds in place of its weights and its state. `Graph` finds their memory."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix, a tensor of floats, or one layer's routed experts."""

    rows: int
    cols: int


@dataclass(frozen=True, eq=False)
class Cache:
    """`width` numbers for each head and position, which are written once and then only read.

    Attributes:
        window: How many of the latest positions are ever read, or None for all.
        least_bits: The fewest that `cache_bits` may give a number.
    """

    heads: int
    width: int
    window: int | None = None
    least_bits: int = 8


@dataclass(frozen=True, eq=False)
class Recurrent:
    """Float32 state that is zero when a sequence starts, and is changed by every token."""

    rows: int
    cols: int
