"""Checks JSON while it is written, and passes it on in the model's own spelling."""

import math
import re
import string
from collections.abc import Callable, Container

from colibri_py.text.json_text import to_json
from colibri_py.text.replies.symbols import END, SPACE, Mismatch, Reading, Symbols

Write = Callable[[str], None]

# A call comes back in the client's next request, so it must stay within what that may hold.
_MOST_DEPTH = 64
_MOST_DIGITS = 4300  # Python reads no longer integer
_WORD_CHARACTERS = frozenset(string.ascii_letters + string.digits + "+-.")
_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
_WORDS: dict[str, type] = {"true": bool, "false": bool, "null": type(None)}


def escaped(text: str) -> str:
    """`text` as it stands inside a JSON string."""
    return to_json(text)[1:-1]


class JsonReader:
    """All that it has passed to `write` is the start of a value that any client can parse.

    A line break inside a string is taken for what it is, and escaped. So is a control token,
    unless it is one of the `ends`.
    """

    def __init__(self, symbols: Symbols, write: Write, ends: Container[str] = ()) -> None:
        self._symbols = symbols
        self._write = write
        self._ends = ends

    def value(self, depth: int = 0) -> Reading[type]:
        """Read one value and return its kind, or raise `Mismatch`."""
        first = yield from self._symbols.peek()
        if first == '"':
            yield from self._string()
            return str
        if first not in ("{", "["):
            return (yield from self._word())
        if depth == _MOST_DEPTH:
            raise Mismatch

        closing = "}" if first == "{" else "]"
        yield from self._punctuation(first)
        if (yield from self._symbols.peek()) != closing:
            while True:
                if first == "{":
                    yield from self._string()
                    yield from self._space()
                    yield from self._punctuation(":")
                yield from self.value(depth + 1)
                yield from self._space()
                if (yield from self._symbols.peek()) != ",":
                    break
                yield from self._punctuation(",")
        self._write((yield from self._symbols.expect(closing)))
        return dict if first == "{" else list

    def _punctuation(self, mark: str) -> Reading[None]:
        self._write((yield from self._symbols.expect(mark)))
        yield from self._space()

    def _space(self) -> Reading[None]:
        if space := (yield from self._symbols.take_while(SPACE)):
            self._write(space)

    def _string(self) -> Reading[None]:
        self._write((yield from self._symbols.expect('"')))
        while (symbol := (yield from self._symbols.peek())) != '"':
            if symbol == END or symbol in self._ends:
                raise Mismatch
            if symbol == "\\":
                self._write((yield from self._escape()))
            else:
                self._write(escaped(self._symbols.take()))
        self._write(self._symbols.take())

    def _escape(self) -> Reading[str]:
        start = self._symbols.position
        self._symbols.take()
        if (yield from self._symbols.expect(*'"\\/bfnrtu')) == "u":
            code = yield from self._code_unit()
            if 0xD800 <= code <= 0xDFFF:  # half of a pair, which is no character by itself
                is_first_half = code < 0xDC00 and (yield from self._symbols.accept("\\u"))
                if not is_first_half or not 0xDC00 <= (yield from self._code_unit()) <= 0xDFFF:
                    raise Mismatch
        return self._symbols.since(start)

    def _code_unit(self) -> Reading[int]:
        digits = ""
        while len(digits) < 4:
            digits += yield from self._symbols.expect(*string.hexdigits)
        return int(digits, 16)

    def _word(self) -> Reading[type]:
        word = yield from self._symbols.take_while(_WORD_CHARACTERS)
        kind = _WORDS.get(word)
        if len(word) <= _MOST_DIGITS and (number := _NUMBER.fullmatch(word)):
            kind = float if number.lastindex else int
        if kind is None or (kind is float and math.isinf(float(word))):
            raise Mismatch
        self._write(word)
        return kind


class HeldBack:
    """A `Write` that passes nothing on until it has been given more than `limit` characters.

    What is passed on cannot be taken back, and most JSON that breaks does so early.
    """

    def __init__(self, write: Write, limit: float) -> None:
        self.is_released = False
        self._write = write
        self._room = limit
        self._held: list[str] = []

    def __call__(self, text: str) -> None:
        self._held.append(text)
        self._room -= len(text)
        if self._room < 0:
            self.release()

    def release(self) -> None:
        self.is_released = True
        self._write("".join(self._held))
        self._held.clear()
