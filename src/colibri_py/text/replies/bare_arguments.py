"""Arguments that are written one by one between tags, with strings bare and all else as JSON."""

import math
from collections.abc import Container

from colibri_py.text.json_text import to_json
from colibri_py.text.replies.draft import Draft
from colibri_py.text.replies.json_reader import HeldBack, JsonReader, escaped
from colibri_py.text.replies.symbols import END, Mismatch, Reading, Symbols
from colibri_py.text.replies.tool_schemas import admits

# Characters. A list or an object that breaks within these is passed on as a string.
_HELD_LITERAL = 128


class BareArguments:
    """Makes a call of such arguments. It begins with its first value, or else as it completes."""

    def __init__(self, symbols: Symbols, draft: Draft, name: str) -> None:
        self._symbols = symbols
        self._draft = draft
        self._name = name

    def read(self, key: str, types: set[str], ends: Container[str]) -> Reading[None]:
        """Read a value, which has one of the schema's `types`, up to one of the `ends`."""
        self._continue(first="{", later=", ")
        self._draft.add_arguments(to_json(key) + ": ")
        start = self._symbols.position
        if types != {"string"} and (yield from self._read_literal(types, ends)):
            return
        self._symbols.position = start
        self._draft.add_arguments('"')
        while (symbol := (yield from self._symbols.peek())) not in ends:
            if symbol == END:
                raise Mismatch
            self._draft.add_arguments(escaped(self._symbols.take()))
        self._draft.add_arguments('"')

    def complete(self) -> None:
        self._continue(first="{}", later="}")
        self._draft.complete_call()

    def _continue(self, *, first: str, later: str) -> None:
        if self._draft.is_in_call:
            self._draft.add_arguments(later)
        else:
            self._draft.begin_call(self._name)
            self._draft.add_arguments(first)

    def _read_literal(self, types: set[str], ends: Container[str]) -> Reading[bool]:
        """False, with nothing passed on, as soon as the value proves to be a string."""
        first = yield from self._symbols.peek_past_space()
        container = {"{": dict, "[": list}.get(first)
        if first == '"' or (container and not admits(types, container)):
            return False  # Quotes are part of a bare string.
        may_be_text = not container or not types or "string" in types
        held = HeldBack(self._draft.add_arguments, math.inf if may_be_text else _HELD_LITERAL)
        try:
            kind = yield from JsonReader(self._symbols, held, ends).value()
            if (yield from self._symbols.peek_past_space()) not in ends:
                raise Mismatch
        except Mismatch:
            if held.is_released:
                raise
            return False
        if admits(types, kind):
            held.release()
        return held.is_released
