"""What holds a reply to a form."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Constraint(Protocol):
    def mask(self) -> NDArray[np.bool_] | None:
        """By id, whether a token may come next, or None if any may. Ids past its end may not."""

    def push(self, token: int, /) -> None:
        """Take the next token. Stop ids are not pushed."""
