"""Reads an Inkling reply. Structure is recognised by its tokens, never by their spelling."""

import json
import re
from collections.abc import Callable, Sequence

from colibri_py.text.replies.json_reader import HeldBack, JsonReader
from colibri_py.text.replies.symbols import END, Mismatch, Reading
from colibri_py.text.replies.turn_parser import TurnParser
from colibri_py.text.syntaxes.inkling.tokens import (
    CALL,
    END_MESSAGE,
    MODEL,
    TEXT,
    TEXT_CALL,
    THINKING,
)
from colibri_py.text.tokenizers.base import Tokenizer

_CALLS = (CALL, TEXT_CALL)
_KINDS = (TEXT, THINKING, *_CALLS)
_BETWEEN_MESSAGES = (END_MESSAGE, MODEL)
_CONTENT_ENDS = (*_BETWEEN_MESSAGES, *_KINDS)
_LIKELY_NAME = re.compile(r"[\w.:/-]{1,64}", re.ASCII)
# Characters. A call whose arguments are no longer is given out whole or not at all.
_HELD_ARGUMENTS = 32


class InklingParser(TurnParser):
    """A call that is broken or forbidden becomes text: a line for its name, and then its content.

    Args:
        open_kind: The kind of content that the prompt has begun, if any.
        tool_names: Of the tools that are declared. The model may call others.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        open_kind: str | None,
        tool_names: Sequence[str],
        *,
        may_call: bool,
    ) -> None:
        super().__init__(tokenizer)
        self._open_kind = open_kind
        self._tool_names = tool_names
        self._may_call = may_call
        self._has_answered = open_kind == TEXT
        self._thoughts: list[str] = []

    def forbidden_ids(self) -> Sequence[int]:
        ids = self._tokenizer.control_ids
        return () if self._may_call else [ids[kind] for kind in _CALLS if kind in ids]

    def _read_turn(self) -> Reading[None]:
        if self._open_kind:
            yield from self._read_content(self._open_kind, "")
        while True:
            yield from self._symbols.take_while(_BETWEEN_MESSAGES)
            if (yield from self._symbols.peek()) == END:
                return
            yield from self._read_content(*(yield from self._read_header()))

    def _read_header(self) -> Reading[tuple[str, str]]:
        """A message's kind and name. One that has no header is text, and is not held up long."""
        symbols, start = self._symbols, self._symbols.position
        while (symbol := (yield from symbols.peek())) not in _KINDS:
            if symbol == END or not self._may_start_name(symbols.since(start) + symbol):
                symbols.position = start
                return TEXT, ""
            symbols.take()
        name = symbols.since(start)
        return symbols.take(), name

    def _may_start_name(self, text: str) -> bool:
        is_declared = any(name.startswith(text) for name in self._tool_names)
        return is_declared or bool(_LIKELY_NAME.fullmatch(text))

    def _read_content(self, kind: str, name: str) -> Reading[None]:
        if kind == THINKING:
            yield from self._read_reasoning()
            return
        if kind in _CALLS:
            start = self._symbols.position
            try:
                if kind == TEXT_CALL or not self._may_call:
                    raise Mismatch
                yield from self._read_call(name)
            except Mismatch:
                yield from self._abandon_call()
                self._symbols.position = start
                self._add_text("\n" * self._has_answered + (name and f"{name}\n"))
            self._has_answered = True
        yield from self._pass_on(self._add_text)

    def _read_reasoning(self) -> Reading[None]:
        yield from self._pass_on(self._add_reasoning)
        is_unclosed = (yield from self._symbols.peek()) == END and self._symbols.ends_turn
        if is_unclosed and not self._has_answered:
            self.reasoning_was_the_answer = True
            self._add_text("".join(self._thoughts))

    def _pass_on(self, add: Callable[[str], None]) -> Reading[None]:
        while (symbol := (yield from self._symbols.peek())) != END and symbol not in _CONTENT_ENDS:
            if self._symbols.take() not in self._tokenizer.control_ids:
                add(symbol)

    def _read_call(self, name: str) -> Reading[None]:
        """The JSON names the tool again. That name counts, if it comes before the arguments."""
        symbols = self._symbols

        def pass_on(text: str) -> None:
            if not self._draft.is_in_call:
                self._draft.begin_call(name)
            self._draft.add_arguments(text)

        arguments, has_arguments = HeldBack(pass_on, _HELD_ARGUMENTS), False
        yield from symbols.peek_past_space()
        yield from symbols.expect("{")
        while True:
            key = yield from self._read_string()
            yield from symbols.peek_past_space()
            yield from symbols.expect(":")
            first = yield from symbols.peek_past_space()
            if key == "args" and first == "{" and name and not has_arguments:
                yield from JsonReader(symbols, arguments, _CONTENT_ENDS).value()
                has_arguments = True
            elif key == "name":
                stated = yield from self._read_string()
                if not stated or (has_arguments and stated != name):
                    raise Mismatch
                name = stated
            else:
                raise Mismatch
            following = yield from symbols.peek_past_space()
            is_over = following == END_MESSAGE or (following == END and symbols.ends_turn)
            lacks_only_brace = has_arguments and is_over
            if lacks_only_brace or (yield from symbols.expect(",", "}")) == "}":
                break
        if not has_arguments:
            arguments("{}")
        arguments.release()
        self._draft.complete_call()
        yield from symbols.peek_past_space()

    def _read_string(self) -> Reading[str]:
        parts: list[str] = []
        if (yield from self._symbols.peek_past_space()) != '"':
            raise Mismatch
        yield from JsonReader(self._symbols, parts.append, _CONTENT_ENDS).value()
        return str(json.loads("".join(parts)))

    def _add_reasoning(self, text: str) -> None:
        self._thoughts.append(text)
        self._draft.add_reasoning(text)

    def _add_text(self, text: str) -> None:
        self._has_answered |= bool(text.strip())
        self._draft.add_text(text)
