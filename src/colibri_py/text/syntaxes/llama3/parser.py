"""Reads a Llama 3 reply, in which a call is a bare JSON object."""

from collections.abc import Sequence

from colibri_py.text.replies.symbols import END, SPACE, Mismatch, Reading
from colibri_py.text.replies.template_parser import TemplateParser
from colibri_py.text.replies.tool_calls import JsonCall

PYTHON_TAG = "<|python_tag|>"
_SEPARATORS = SPACE | {";", ","}


class Llama3Parser(TemplateParser):
    """With no tag before it, an object is a call only if it opens the reply and names a tool."""

    def forbidden_ids(self) -> Sequence[int]:
        return () if self._may_call else [self._tokenizer.control_ids[PYTHON_TAG]]

    def _read_answer(self) -> Reading[None]:
        symbols = self._symbols
        if self._may_call and self._parameters and not self._calls_need_tags:
            yield from self._read_objects(symbols.position, is_tagged=False)
        while (yield from symbols.peek()) != END:
            start = symbols.position
            if self._may_call and (yield from symbols.accept([PYTHON_TAG])):
                yield from self._read_objects(start, is_tagged=True)
            else:
                self._draft.add_text(symbols.take())

    def _read_objects(self, start: int, *, is_tagged: bool) -> Reading[None]:
        """What turns out to be no call is text, from `start` or from the last call."""
        symbols = self._symbols
        following = yield from symbols.peek_past_space()
        while following == "{":
            try:
                names = None if is_tagged else self._parameters
                yield from JsonCall(symbols, self._draft, names).read()
            except Mismatch:
                yield from self._abandon_call()
                break
            yield from symbols.take_while(_SEPARATORS)
            start = symbols.position
            following = yield from symbols.peek()
        self._draft.add_text(symbols.since(start))
