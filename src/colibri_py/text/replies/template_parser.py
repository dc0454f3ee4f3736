"""Reads the reply of a model with a chat template: reasoning, an answer and tool calls."""

from collections.abc import Mapping, Sequence
from typing import Any

from colibri_py.text.replies.symbols import END, Mismatch, Reading
from colibri_py.text.replies.tool_calls import (
    CLOSE_CALL,
    OPEN_CALL,
    TOOL_CALL,
    JsonCall,
    TaggedCalls,
)
from colibri_py.text.replies.turn_parser import TurnParser
from colibri_py.text.replies.xml_calls import OPEN_FUNCTION, XmlCall
from colibri_py.text.tokenizers.base import Tokenizer, decode

__all__ = ["END_THINK", "RESPONSE", "THINK", "TOOL_CALL", "TemplateParser", "final_tag"]

THINK = "<think>"
END_THINK = "</think>"
RESPONSE = "<response>"
_END_RESPONSE = "</response>"
_TAIL = 32  # tokens, enough to spell a tag and the space after it
_LAYOUT = ("\n",)  # after a tag, where the template puts it back


class TemplateParser(TurnParser):
    """The parser of template formats. Markup that it cannot read is spelled out.

    Args:
        is_answering: The prompt ends in the middle of the answer.
        calls_need_tags: Text with no tag before it is an answer, whatever it holds.
        spells_thinking: The tags around the reasoning are plain letters, not tokens.
        wraps_answer: After its reasoning, the model puts the answer in `<response>` tags.
        has_xml_calls: The template writes calls as Qwen3-Coder does.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        tools: Sequence[Mapping[str, Any]],
        *,
        may_call: bool = True,
        is_answering: bool = False,
        calls_need_tags: bool = False,
        spells_thinking: bool = False,
        wraps_answer: bool = False,
        has_xml_calls: bool = False,
    ) -> None:
        super().__init__(tokenizer)
        self._may_call = may_call
        self._is_answering = is_answering
        self._calls_need_tags = calls_need_tags or is_answering
        self._has_xml_calls = has_xml_calls
        self._prompt_end = final_tag(prompt_ids, tokenizer, spells_thinking=spells_thinking)
        self._think: Sequence[str] = THINK if spells_thinking else [THINK]
        self._end_think: Sequence[str] = END_THINK if spells_thinking else [END_THINK]
        self._wraps_answer = wraps_answer
        self._is_in_wrapper = False
        functions = [tool.get("function", tool) for tool in tools]
        self._parameters = {function["name"]: function.get("parameters") for function in functions}
        known = tokenizer.control_ids
        self._opening_ids = [known[tag] for tag in (TOOL_CALL, OPEN_CALL) if tag in known]
        # Where the tag has a token of its own, its spelling is how the model talks about it.
        self._spells_tags = bool(tools) and OPEN_CALL not in known

    def forbidden_ids(self) -> Sequence[int]:
        return () if self._may_call else self._opening_ids

    def _read_turn(self) -> Reading[None]:
        if not self._is_answering:
            yield from self._read_opening()
        yield from self._read_answer()

    def _read_opening(self) -> Reading[None]:
        symbols = self._symbols
        if self._prompt_end == THINK:
            yield from symbols.accept(self._think)
            yield from self._read_reasoning()
            return
        first = yield from symbols.peek_past_space()
        if first == END_THINK or (yield from symbols.accept(self._think)):
            yield from symbols.take_while(_LAYOUT)
            yield from self._read_reasoning()
            if self.reasoning_was_the_answer and self._prompt_end == END_THINK:
                symbols.position = 0  # With thinking off, a lone tag is a word of the answer.
        else:
            symbols.position = 0

    def _read_reasoning(self) -> Reading[None]:
        symbols = self._symbols
        start = symbols.position
        while (yield from symbols.peek()) != END:
            if (yield from symbols.accept(self._end_think)):
                yield from symbols.take_while(_LAYOUT)
                self._is_in_wrapper = self._wraps_answer and (yield from symbols.accept(RESPONSE))
                yield from symbols.take_while(_LAYOUT)
                return
            self._draft.add_reasoning(symbols.take())
        if symbols.ends_turn:
            self.reasoning_was_the_answer = True
            symbols.position = start

    def _read_answer(self) -> Reading[None]:
        if self._may_call and self._spells_tags and not self._calls_need_tags:
            # Once its history holds a call, Granite opens a turn of calls with no tag at all.
            start = self._symbols.position
            if (yield from self._symbols.peek_past_space()) in ("[", "{"):
                yield from self._read_calls(start, tag="")
            else:
                self._symbols.position = start
        while (yield from self._symbols.peek()) != END:
            start = self._symbols.position
            if self._may_call and (yield from self._accept_tag(TOOL_CALL, OPEN_CALL)):
                yield from self._read_calls(start, self._symbols.since(start))
            elif (yield from self._is_at_untagged_function()):
                yield from self._read_calls(start, tag="")
            elif not (self._is_in_wrapper and (yield from self._accept_wrapper_end())):
                self._draft.add_text(self._symbols.take())

    def _accept_wrapper_end(self) -> Reading[bool]:
        """Unless it ends the reply or its text, the tag is a word of the answer."""
        symbols = self._symbols
        start = symbols.position
        is_tag = yield from symbols.accept(_END_RESPONSE)
        if is_tag and (yield from symbols.peek_past_space()) in (END, TOOL_CALL):
            return True
        symbols.position = start
        return False

    def _is_at_untagged_function(self) -> Reading[bool]:
        """Qwen3-Coder often leaves the opening tag out. A tool's name tells that from prose."""
        if not (self._has_xml_calls and self._may_call) or self._calls_need_tags:
            return False
        start = self._symbols.position
        for name in self._parameters if (yield from self._symbols.peek()) == "<" else ():
            if (yield from self._symbols.accept(f"{OPEN_FUNCTION}{name}>")):
                self._symbols.position = start
                return True
        return False

    def _accept_tag(self, *tags: str) -> Reading[bool]:
        symbol = yield from self._symbols.peek()
        if symbol in tags:
            self._symbols.take()
            return True
        for tag in tags if self._spells_tags and symbol == "<" else ():
            if (yield from self._symbols.accept(tag)):
                return True
        return False

    def _read_calls(self, start: int, tag: str) -> Reading[None]:
        """Read what follows the tag at `start`. All since the last complete call may be text."""
        symbols = self._symbols
        may_be_tagged = tag == OPEN_CALL and not self._spells_tags
        untagged_names = None if tag else self._parameters
        try:
            first = yield from symbols.peek_past_space()
            if first not in ("[", "{") and self._has_xml_calls:
                yield from XmlCall(symbols, self._draft, self._parameters).read()
            elif first not in ("[", "{") and may_be_tagged:
                yield from TaggedCalls(symbols, self._draft, self._parameters).read()
            else:
                yield from symbols.accept("[")
                yield from symbols.peek_past_space()
                while True:
                    yield from JsonCall(symbols, self._draft, untagged_names).read()
                    if not (yield from self._has_next_entry()):
                        break
                    start = symbols.position
                if first == "[":
                    yield from self._accept_after_space("]")
        except Mismatch:
            yield from self._abandon_call()
            self._draft.add_text(symbols.since(start))
            return
        yield from self._accept_after_space(CLOSE_CALL)
        yield from self._drop_layout()

    def _has_next_entry(self) -> Reading[bool]:
        yield from self._accept_after_space(",")
        start = self._symbols.position
        if (yield from self._symbols.peek_past_space()) == "{":
            return True
        self._symbols.position = start
        return False

    def _accept_after_space(self, mark: str) -> Reading[None]:
        start = self._symbols.position
        yield from self._symbols.peek_past_space()
        if not (yield from self._accept_tag(mark)):
            self._symbols.position = start

    def _drop_layout(self) -> Reading[None]:
        """After a call, space is layout if nothing but calls follows it, and line breaks always."""
        start = self._symbols.position
        if (yield from self._symbols.peek_past_space()) not in (END, OPEN_CALL, TOOL_CALL):
            self._symbols.position = start
            yield from self._symbols.take_while(_LAYOUT)


def final_tag(
    prompt_ids: Sequence[int], tokenizer: Tokenizer, *, spells_thinking: bool = False
) -> str | None:
    """The control token or thinking tag that a prompt ends with, if only space follows it."""
    if spells_thinking:
        tail = decode(tokenizer, prompt_ids[-_TAIL:]).rstrip()
        return next(filter(tail.endswith, (THINK, END_THINK)), None)
    for token in reversed(prompt_ids):
        if spelling := decode(tokenizer, [token]).strip():
            return spelling if tokenizer.is_control(token) else None
    return None
