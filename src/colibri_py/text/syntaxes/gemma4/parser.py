"""Reads Gemma 4's replies: the thought channel, the answer and tool calls."""

from collections.abc import Sequence

from colibri_py.text.replies.symbols import END, Mismatch, Reading
from colibri_py.text.replies.turn_parser import TurnParser
from colibri_py.text.syntaxes.gemma4.arguments import ArgumentReader
from colibri_py.text.syntaxes.gemma4.marks import (
    CALL,
    CLOSE_CALL,
    CLOSE_CHANNEL,
    OPEN_CALL,
    OPEN_CHANNEL,
    QUOTE,
    THOUGHT,
)
from colibri_py.text.tokenizers.base import Tokenizer


class GemmaParser(TurnParser):
    """With `is_thinking`, the prompt has opened the thought. A broken call is spelled out."""

    def __init__(self, tokenizer: Tokenizer, *, is_thinking: bool, may_call: bool) -> None:
        super().__init__(tokenizer)
        self._is_thinking = is_thinking
        self._may_call = may_call

    def forbidden_ids(self) -> Sequence[int]:
        return () if self._may_call else [self._tokenizer.control_ids[OPEN_CALL]]

    def _read_turn(self) -> Reading[None]:
        symbols = self._symbols
        if self._is_thinking:
            yield from self._read_thought(is_opening=True)
        while (symbol := (yield from symbols.peek())) != END:
            start = symbols.position
            symbols.take()
            if symbol == OPEN_CHANNEL:
                if not (yield from symbols.accept(THOUGHT)):
                    yield from symbols.accept(THOUGHT.strip())
                yield from self._read_thought(is_opening=start == 0)
            elif symbol == OPEN_CALL and self._may_call:
                yield from self._read_call(start)
            elif symbol != CLOSE_CHANNEL:  # The model may close a thought that is closed already.
                self._draft.add_text(symbol)

    def _read_thought(self, *, is_opening: bool) -> Reading[None]:
        """The model may go from its thought straight to a call."""
        symbols = self._symbols
        start = symbols.position
        while (symbol := (yield from symbols.peek())) not in (CLOSE_CHANNEL, OPEN_CALL, END):
            # The template puts that line break back.
            if (yield from symbols.accept(["\n", CLOSE_CHANNEL])):
                return
            self._draft.add_reasoning(symbols.take())
        if symbol == END and symbols.ends_turn and is_opening:
            self.reasoning_was_the_answer = True
            self._draft.add_text(symbols.since(start))

    def _read_call(self, start: int) -> Reading[None]:
        symbols = self._symbols
        try:
            yield from symbols.peek_past_space()
            for letter in CALL:
                yield from symbols.expect(letter)
            name = (yield from symbols.take_until(("{", QUOTE, OPEN_CALL, CLOSE_CALL))).strip()
            if not name or (yield from symbols.peek()) != "{":
                raise Mismatch
            self._draft.begin_call(name)
            yield from ArgumentReader(symbols, self._draft.add_arguments).value()
            if (yield from symbols.peek_past_space()) not in (CLOSE_CALL, OPEN_CALL, END):
                raise Mismatch
        except Mismatch:
            yield from self._abandon_call()
            self._draft.add_text(symbols.since(start))
            return
        self._draft.complete_call()
        yield from symbols.accept([CLOSE_CALL])
        end = symbols.position
        if (yield from symbols.peek_past_space()) not in (OPEN_CALL, END):
            symbols.position = end
