"""Collects what the readers of a reply find, until it is given out as a piece."""

from dataclasses import dataclass, field

from colibri_py.text.replies.pieces import CallFragment, Piece, ToolCall


@dataclass
class _Call:
    name: str
    arguments: list[str] = field(default_factory=list)
    given: int | None = None  # how many of `arguments` are out; None until the name is


class Draft:
    def __init__(self) -> None:
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[ToolCall] = []
        self._fragments: list[CallFragment] = []
        self._call: _Call | None = None
        self._index = -1
        self._cut_call_start: int | None = None  # in `_text`

    def add_text(self, text: str) -> None:
        self._text.append(text)

    def add_reasoning(self, text: str) -> None:
        self._reasoning.append(text)

    def begin_call(self, name: str) -> None:
        """The call is given out from here on, so begin none that is still likely to break."""
        self._call = _Call(name)

    @property
    def is_in_call(self) -> bool:
        return self._call is not None

    def add_arguments(self, text: str) -> None:
        assert self._call
        self._call.arguments.append(text)

    def complete_call(self) -> None:
        assert self._call
        self._add_fragment(self._call, is_last=True)
        self._calls.append(ToolCall(self._call.name, "".join(self._call.arguments)))
        self._call = None

    def abandon_call(self, *, is_cut: bool) -> None:
        """What was read is no call, and follows as text. `is_cut` if the limit is to blame."""
        self._call = None
        if is_cut:
            self._cut_call_start = len(self._text)

    def take_piece(self) -> Piece:
        call = self._call
        if call and call.given != len(call.arguments):
            self._add_fragment(call, is_last=False)
        cut = self._cut_call_start
        piece = Piece(
            text="".join(self._text),
            reasoning="".join(self._reasoning),
            tool_calls=tuple(self._calls),
            call_fragments=tuple(self._fragments),
            cut_call="" if cut is None else "".join(self._text[cut:]),
        )
        self._text, self._reasoning, self._calls, self._fragments = [], [], [], []
        return piece

    def _add_fragment(self, call: _Call, *, is_last: bool) -> None:
        if call.given is None:
            self._index += 1
        arguments = "".join(call.arguments[call.given :])
        self._fragments.append(CallFragment(self._index, call.name, arguments, is_last))
        call.given = len(call.arguments)
