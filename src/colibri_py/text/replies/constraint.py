"""What holds a reply to a form."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Constraint(Protocol):
    def mask(self) -> NDArray[np.bool_] | None:
        """By id, whether a token may come next, or None if any may. Ids past its end may not."""

    def push(self, token: int, /) -> None:
        """Take the next token. Stop ids are not pushed."""

    def count_allowed(self, tokens: list[int], /) -> int:
        """How many of these, from the first, may come next. It may count too many."""
