"""Reads a reply in OpenAI's harmony format: a row of messages, each with a header and a body."""

import re
from collections.abc import Iterable, Sequence

from colibri_py.text.replies.json_reader import HeldBack, JsonReader
from colibri_py.text.replies.symbols import END, Mismatch, Reading
from colibri_py.text.replies.tool_calls import HELD_ARGUMENTS
from colibri_py.text.replies.turn_parser import TurnParser
from colibri_py.text.tokenizers.base import Tokenizer

START, CHANNEL, CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
MESSAGE, END_MESSAGE = "<|message|>", "<|end|>"
ANALYSIS, COMMENTARY, FINAL = "analysis", "commentary", "final"
FUNCTIONS = "functions."  # before a tool's name, in a recipient

_BODY_ENDS = (END_MESSAGE, START, CHANNEL, END)  # The model may leave `END_MESSAGE` out.
_LONGEST_HEADER = 256  # symbols, beside a tool's name
_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_HEADER_WORDS = re.compile(
    rf"<\|start\|>(assistant)?|<\|channel\|>({ANALYSIS}|{COMMENTARY}|{FINAL})?"
)
_GAP = "\n\n"  # between two messages of one kind


class HarmonyParser(TurnParser):
    """Analysis is reasoning, a message with a recipient is a call, and all else is the answer.

    Args:
        channel: That of the body which the prompt ends in, or None if it ends in a header.
    """

    def __init__(
        self, tokenizer: Tokenizer, channel: str | None, names: Iterable[str], *, may_call: bool
    ) -> None:
        super().__init__(tokenizer)
        self._first_channel = channel
        self._names = sorted(names, key=len, reverse=True)
        self._may_call = may_call
        # No control token opens a call. The word before its recipient does.
        self._opening_ids = [] if may_call else tokenizer.encode(" to", allow_control=False)[:1]
        self._is_in_header = channel is None
        self._thoughts: list[str] = []
        self._has_text = self._has_call = False

    def forbidden_ids(self) -> Sequence[int]:
        return self._opening_ids if self._is_in_header else ()

    def _read_turn(self) -> Reading[None]:
        if self._first_channel:
            yield from self._read_body(self._first_channel)
        while (yield from self._symbols.peek()) != END:
            yield from self._read_message()

    def _read_message(self) -> Reading[None]:
        symbols = self._symbols
        start = symbols.position
        self._is_in_header = True
        header = yield from self._read_header()
        self._is_in_header = False
        if not (yield from symbols.accept([MESSAGE])):
            if (yield from symbols.peek()) != END or symbols.ends_turn or not header:
                yield from self._read_body(FINAL, _HEADER_WORDS.sub("", header).lstrip())
        elif self._may_call and (name := self._called(header)):
            yield from self._read_call(name, start)
        else:
            channel = _CHANNEL_NAME.search(header)
            yield from self._read_body(channel[1] if channel else FINAL)

    def _read_header(self) -> Reading[str]:
        """Nothing, if the model writes its text with no header before it."""
        symbols = self._symbols
        start = symbols.position
        first = yield from symbols.peek_past_space()
        if first in (START, CHANNEL, CONSTRAIN, MESSAGE) or (yield from symbols.accept("to=")):
            last = start + _LONGEST_HEADER + max(map(len, self._names), default=0)
            while (yield from symbols.peek()) not in (MESSAGE, END_MESSAGE, END):
                if symbols.position >= last:
                    break
                symbols.take()
        elif first != END:
            symbols.position = start
        return symbols.since(start)

    def _called(self, header: str) -> str:
        """The recipient may stand before the channel or after it."""
        recipient = _RECIPIENT.search(header)
        if recipient is None or recipient[1] in ("all", "user", "assistant"):
            return ""
        rest = header[recipient.start(1) :].removeprefix(FUNCTIONS)
        for name in self._names:  # which may hold a space
            if rest.startswith(name) and rest[len(name) :][:1] in ("", " ", "<"):
                return name
        return recipient[1].removeprefix(FUNCTIONS)

    def _read_body(self, channel: str, opening: str = "") -> Reading[None]:
        symbols = self._symbols
        start = symbols.position
        is_thought = channel == ANALYSIS
        add = self._draft.add_reasoning if is_thought else self._draft.add_text
        if opening or (yield from symbols.peek()) not in _BODY_ENDS:
            add(_GAP * bool(self._thoughts if is_thought else self._has_text) + opening)
            while (yield from symbols.peek()) not in _BODY_ENDS:
                add(symbols.take())
            if is_thought:
                self._thoughts.append(symbols.since(start))
            else:
                self._has_text = True
        is_unclosed = (yield from symbols.peek()) == END and symbols.ends_turn
        if is_thought and is_unclosed and not (self._has_text or self._has_call):
            self.reasoning_was_the_answer = True
            self._draft.add_text(_GAP.join(self._thoughts))
        self._is_in_header = True
        yield from symbols.accept([END_MESSAGE])

    def _read_call(self, name: str, start: int) -> Reading[None]:
        """A call whose body is no JSON object is spelled out, from `start`."""
        symbols, draft = self._symbols, self._draft

        def pass_on(text: str) -> None:
            if not draft.is_in_call:
                draft.begin_call(name)
            draft.add_arguments(text)

        arguments = HeldBack(pass_on, HELD_ARGUMENTS)
        try:
            first = yield from symbols.peek_past_space()
            if first == "{":
                yield from JsonReader(symbols, arguments, (END_MESSAGE,)).value()
            elif first == END_MESSAGE or (first == END and symbols.ends_turn):
                arguments("{}")
            else:
                raise Mismatch
        except Mismatch:
            yield from self._abandon_call()
            yield from self._read_body(FINAL, symbols.since(start))
            return
        arguments.release()
        draft.complete_call()
        self._has_call = True
        yield from symbols.peek_past_space()
        yield from self._read_body(FINAL)
