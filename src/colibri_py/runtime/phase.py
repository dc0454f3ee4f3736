"""What a batch is for. It is stated, and never guessed from the number of rows."""

from enum import Enum, auto


class Phase(Enum):
    PREFILL = auto()  # tokens of a prompt
    DECODE = auto()  # the latest token of each reply
    VERIFY = auto()  # that token and drafted ones after it, of which only some will be kept
