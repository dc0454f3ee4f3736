"""Reads a Kimi K3 reply. Structure is recognised by its tokens, never by their spelling."""

from collections.abc import Sequence
from dataclasses import dataclass

from colibri_py.text.chat.xtml import CLOSE, OPEN, SEP, parse_tag
from colibri_py.text.json_text import parse_object
from colibri_py.text.replies.bare_arguments import BareArguments
from colibri_py.text.replies.symbols import END, SPACE, Mismatch, Reading
from colibri_py.text.replies.turn_parser import TurnParser
from colibri_py.text.tokenizers.base import Tokenizer

_ELEMENTS = ("message", "think", "response", "tools", "call", "argument", "json")
_TAG_STARTS = (OPEN, CLOSE)


@dataclass(frozen=True)
class _Tag:
    mark: str  # OPEN or CLOSE
    name: str
    attributes: dict[str, str]
    is_whole: bool

    def opens(self, *names: str) -> bool:
        return self.is_whole and self.mark == OPEN and self.name in names

    def closes(self, *names: str) -> bool:
        return self.is_whole and self.mark == CLOSE and self.name in names


class XtmlParser(TurnParser):
    """The parser of a reply that starts inside `channel`.

    A call that is broken or forbidden becomes text: a line for its name, and one for each argument.
    """

    def __init__(self, tokenizer: Tokenizer, channel: str, *, may_call: bool = True) -> None:
        super().__init__(tokenizer)
        self._may_call = may_call
        self._channel = channel
        self._has_answered = False
        self._has_reasoned = False

    def forbidden_ids(self) -> Sequence[int]:
        if self._may_call or self._channel != "response":
            return ()
        return [self._tokenizer.control_ids[OPEN]]  # Only calls are left to be opened.

    def _read_turn(self) -> Reading[None]:
        while True:
            start = self._symbols.position
            if self._channel == "think":
                yield from self._read_reasoning()
            if self._channel == "think":  # still, so the reply has ended
                if not self._symbols.ends_turn:
                    return
                self.reasoning_was_the_answer = True
                self._symbols.position, self._channel = start, "response"
            yield from self._read_answer()
            if self._channel != "think":
                return

    def _read_reasoning(self) -> Reading[None]:
        self._has_reasoned = True
        while (symbol := (yield from self._symbols.peek())) != END:
            if symbol not in _TAG_STARTS:
                self._draft.add_reasoning(self._take_text())
                continue
            start = self._symbols.position
            tag = yield from self._read_tag()
            if tag.closes("think") or tag.opens("response", "tools", "call"):
                self._symbols.position, self._channel = start, ""
                return
            self._draft.add_reasoning(self._stray_text(tag))

    def _read_answer(self) -> Reading[None]:
        """Read up to the end, or up to reasoning that opens the turn."""
        while (symbol := (yield from self._symbols.peek())) != END:
            if symbol not in _TAG_STARTS:
                text = self._take_text()
                if self._channel != "tools" or text not in SPACE:  # the layout between calls
                    self._add_text(text)
                continue
            tag = yield from self._read_tag()
            if tag.opens("think") and not (self._has_answered or self._has_reasoned):
                self._channel = "think"
                return
            if tag.opens("response", "tools"):
                self._channel = tag.name
            elif tag.opens("call"):
                yield from self._read_call_or_name(tag.attributes.get("tool", ""))
            elif tag.opens("argument", "json"):
                key = tag.attributes.get("key")
                self._add_text("\n" if key is None else f"\n{key}: ")
            else:
                self._add_text(self._stray_text(tag))

    def _read_call_or_name(self, name: str) -> Reading[None]:
        start = self._symbols.position
        if self._may_call and name:
            try:
                yield from self._read_call(name)
            except Mismatch:
                yield from self._abandon_call()
                self._symbols.position = start
            else:
                self._has_answered, self._channel = True, "tools"
                return
        self._add_text(f"\n{name}" if self._has_answered else name)

    def _read_call(self, name: str) -> Reading[None]:
        arguments = BareArguments(self._symbols, self._draft, name)
        while tag := (yield from self._next_child()):
            if tag.opens("json") and not self._draft.is_in_call:
                yield from self._read_json(name)
                return
            if not tag.opens("argument") or "key" not in tag.attributes:
                raise Mismatch
            types = {tag.attributes["type"]} if "type" in tag.attributes else set()
            yield from arguments.read(tag.attributes["key"], types, _TAG_STARTS)
            if not (yield from self._read_tag()).closes("argument"):
                raise Mismatch
        arguments.complete()

    def _read_json(self, name: str) -> Reading[None]:
        """The format keeps this element for arguments that do not parse, so it is given whole."""
        text = yield from self._symbols.take_until(_TAG_STARTS)
        start = self._symbols.position
        at_end = (yield from self._symbols.peek()) == END
        if at_end or not (yield from self._read_tag()).closes("json"):
            if parse_object(text) is None:
                raise Mismatch
            self._symbols.position = start
        if (yield from self._next_child()):
            raise Mismatch
        self._draft.begin_call(name)
        self._draft.add_arguments(text if text.strip() else "{}")
        self._draft.complete_call()

    def _next_child(self) -> Reading[_Tag | None]:
        """The next tag in a call, or None once the call is over, with or without its own tag."""
        symbols = self._symbols
        symbol = yield from symbols.peek_past_space()
        if symbol == END and symbols.ends_turn:
            return None
        if symbol not in _TAG_STARTS:
            raise Mismatch
        start = symbols.position
        tag = yield from self._read_tag()
        if tag.closes("call", "tools", "message") or tag.opens("call"):
            symbols.position = start
            return None
        if symbol == CLOSE and not tag.is_whole and symbols.ends_turn:
            return None
        return tag

    def _read_tag(self) -> Reading[_Tag]:
        mark = self._symbols.take()
        header = yield from self._symbols.take_until((OPEN, CLOSE, SEP))
        if (yield from self._symbols.accept([SEP])):
            return _Tag(mark, *parse_tag(header), is_whole=True)
        return _Tag(mark, header, {}, is_whole=False)

    def _stray_text(self, tag: _Tag) -> str:
        """What follows the start of a tag is text, if it neither ends nor begins as a tag does."""
        word = tag.name.partition(" ")[0]
        is_markup = tag.is_whole or (word and any(name.startswith(word) for name in _ELEMENTS))
        return "" if is_markup else tag.name

    def _take_text(self) -> str:
        symbol = self._symbols.take()
        return "" if symbol in self._tokenizer.control_ids else symbol

    def _add_text(self, text: str) -> None:
        if text.strip():
            self._has_answered, self._channel = True, "response"
        self._draft.add_text(text)
