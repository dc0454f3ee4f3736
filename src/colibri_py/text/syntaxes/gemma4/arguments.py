"""Turns the arguments of Gemma 4's calls into JSON while they are written.

They differ from JSON in two ways: keys are bare, and a string stands between two control tokens.
"""

from colibri_py.text.json_text import is_json, parse_usable_object, to_json
from colibri_py.text.replies.json_reader import JsonReader, Write, escaped
from colibri_py.text.replies.symbols import END, Mismatch, Reading, Symbols
from colibri_py.text.syntaxes.gemma4.marks import CLOSE_CALL, OPEN_CALL, QUOTE

_MOST_DEPTH = 64  # A call comes back in the client's next request, which may nest no deeper.
_CALL_TAGS = (OPEN_CALL, CLOSE_CALL)
_CLOSINGS = {"{": "}", "[": "]"}
_PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}  # Early templates write None.


class ArgumentReader:
    """All that it has passed to `write` is the start of a JSON value.

    It forgives what the model sometimes writes: JSON's own strings, and a word with no quotes.
    """

    def __init__(self, symbols: Symbols, write: Write) -> None:
        self._symbols = symbols
        self._write = write

    def value(self, depth: int = 0) -> Reading[None]:
        """Read one value, or raise `Mismatch`."""
        first = yield from self._symbols.peek_past_space()
        if first in _CLOSINGS:
            yield from self._container(depth)
        elif first in (QUOTE, '"'):
            yield from self._string()
        else:
            self._write(_as_json((yield from self._bare((",", "}", "]")))))

    def _container(self, depth: int) -> Reading[None]:
        if depth == _MOST_DEPTH:
            raise Mismatch
        symbols = self._symbols
        self._write(opening := symbols.take())
        closing, separator = _CLOSINGS[opening], ""
        while (yield from symbols.peek_past_space()) != closing:
            self._write(separator)
            if opening == "{":
                yield from self._key()
            yield from self.value(depth + 1)
            if (yield from symbols.peek_past_space()) != closing:
                yield from symbols.expect(",")
            separator = ", "
        self._write(symbols.take())

    def _key(self) -> Reading[None]:
        if (yield from self._symbols.peek()) in (QUOTE, '"'):
            yield from self._string()
            yield from self._symbols.peek_past_space()
        else:
            self._write(to_json((yield from self._bare((":", ",", "{", "}")))))
        yield from self._symbols.expect(":")
        self._write(": ")

    def _string(self) -> Reading[None]:
        symbols = self._symbols
        if not (yield from symbols.accept([QUOTE])):
            yield from JsonReader(symbols, self._write, _CALL_TAGS).value()
            return
        self._write('"')
        while not (yield from symbols.accept([QUOTE])):
            if (yield from symbols.peek()) == END:
                raise Mismatch
            self._write(escaped(symbols.take()))
        self._write('"')

    def _bare(self, ends: tuple[str, ...]) -> Reading[str]:
        word = (yield from self._symbols.take_until((*ends, QUOTE, *_CALL_TAGS))).strip()
        if not word or (yield from self._symbols.peek()) not in ends:
            raise Mismatch
        return word


def _as_json(word: str) -> str:
    word = _PYTHON_WORDS.get(word, word)
    is_literal = is_json(word) and parse_usable_object(f'{{"": {word}}}')  # 1e999 is not usable
    return word if is_literal else to_json(word)
