"""How a tool that runs for long tells of its progress, without knowing of a terminal."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple


class Display(NamedTuple):
    note: Callable[[str], None]
    # From a stage's label to a function that gets the fraction of it that is done.
    stage: Callable[[str], AbstractContextManager[Callable[[float], None]]]
