"""A reply as a row of symbols, for readers that are written as if all of it were there.

A symbol is one character of ordinary text, or the whole spelling of a control token. So what is
read does not depend on how text is cut into tokens. A reader is a generator, which yields when it
needs a symbol that the model has not written yet.
"""

from collections.abc import Container, Generator, Iterable
from typing import TypeVar

_T = TypeVar("_T")
Reading = Generator[None, None, _T]

END = ""  # follows the last symbol, and is never taken
SPACE = frozenset(" \t\r\n")


class Mismatch(Exception):
    """The next symbol does not fit what is being read."""


class Symbols:
    """The symbols so far, and the reader's place among them.

    Attributes:
        position: Of the next symbol. A reader may set it back, to read something another way.
        ends_turn: Whether `END` has come by the model's choice, and not at a limit.
    """

    def __init__(self) -> None:
        self.position = 0
        self.ends_turn = False
        self._symbols: list[str] = []

    def extend(self, symbols: Iterable[str]) -> None:
        self._symbols.extend(symbols)

    def peek(self) -> Reading[str]:
        while self.position == len(self._symbols):
            yield
        return self._symbols[self.position]

    def take(self) -> str:
        """Move past the symbol that `peek` gave."""
        self.position += 1
        return self._symbols[self.position - 1]

    def since(self, start: int) -> str:
        return "".join(self._symbols[start : self.position])

    def take_while(self, wanted: Container[str]) -> Reading[str]:
        start = self.position
        while (yield from self.peek()) in wanted:
            self.take()
        return self.since(start)

    def take_until(self, ends: Container[str]) -> Reading[str]:
        start = self.position
        while (symbol := (yield from self.peek())) != END and symbol not in ends:
            self.take()
        return self.since(start)

    def peek_past_space(self) -> Reading[str]:
        yield from self.take_while(SPACE)
        return (yield from self.peek())

    def accept(self, symbols: Iterable[str]) -> Reading[bool]:
        """Take these symbols if all of them come next, and otherwise none."""
        start = self.position
        for symbol in symbols:
            if (yield from self.peek()) != symbol:
                self.position = start
                return False
            self.take()
        return True

    def expect(self, *choices: str) -> Reading[str]:
        if (yield from self.peek()) not in choices:
            raise Mismatch
        return self.take()
