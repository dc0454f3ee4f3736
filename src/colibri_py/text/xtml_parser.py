"""Reads a Kimi K3 reply. Structure is recognised by token id, never by its spelling."""

from dataclasses import dataclass, field, replace

from colibri_py.text.json_text import is_json, to_json
from colibri_py.text.reply import Piece, ToolCall
from colibri_py.text.tokenizer import Detokenizer, Tokenizer
from colibri_py.text.xtml import CLOSE, OPEN, SEP, parse_tag

_CHANNELS = ("think", "response", "tools")
_TOOL_ELEMENTS = ("tools", "call", "argument", "json")


@dataclass
class _Element:
    name: str
    attributes: dict[str, str] = field(default_factory=dict)
    text: str = ""  # kept only inside tool calls
    children: list["_Element"] = field(default_factory=list)  # those that were closed


class XtmlParser:
    """The `ReplyParser` of a reply that starts inside `channel`. An unfinished call is dropped."""

    def __init__(self, tokenizer: Tokenizer, channel: str, *, may_call: bool = True) -> None:
        self._may_call = may_call
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer)
        self._marks = {tokenizer.control_ids[mark]: mark for mark in (OPEN, CLOSE, SEP)}
        self._open = [_Element(channel)]  # innermost last
        self._tag_mark: str | None = None  # OPEN or CLOSE, while a tag is being read
        self._tag_text = ""

    def push(self, token: int) -> Piece:
        if not self._tokenizer.is_control(token):
            return self._take_text(self._detokenizer.push(token))

        piece = self._take_text(self._detokenizer.finish())
        mark = self._marks.get(token)
        if mark in (OPEN, CLOSE):
            self._tag_mark, self._tag_text = mark, ""
        elif mark == SEP:
            return replace(piece, tool_calls=self._end_tag())
        return piece

    def finish(self) -> Piece:
        return self._take_text(self._detokenizer.finish())

    def _take_text(self, text: str) -> Piece:
        if self._tag_mark is not None:
            self._tag_text += text
            return Piece()
        for element in reversed(self._open):
            if element.name == "think":
                return Piece(reasoning=text)
            if element.name in _TOOL_ELEMENTS:
                element.text += text
                return Piece()
        return Piece(text=text)

    def _end_tag(self) -> tuple[ToolCall, ...]:
        mark, self._tag_mark = self._tag_mark, None
        name, attributes = parse_tag(self._tag_text)
        if mark == OPEN:
            if name in _CHANNELS:  # they do not nest, so one that was left open ends here
                self._open.clear()
            self._open.append(_Element(name, attributes))
        elif mark == CLOSE:
            return self._close(name)
        return ()

    def _close(self, name: str) -> tuple[ToolCall, ...]:
        depths = [depth for depth, element in enumerate(self._open) if element.name == name]
        if not depths:
            return ()
        element, *unfinished = self._open[depths[-1] :]
        del self._open[depths[-1] :]
        if self._open:
            self._open[-1].children.append(element)
        if name == "call" and element.attributes.get("tool") and not unfinished:
            return (ToolCall(element.attributes["tool"], _arguments(element)),)
        return ()


def _arguments(call: _Element) -> str:
    values = {}
    for child in call.children:
        if child.name == "json":
            return child.text
        if child.name == "argument" and "key" in child.attributes:
            is_literal = child.attributes.get("type") != "string" and is_json(child.text)
            values[child.attributes["key"]] = child.text if is_literal else to_json(child.text)
    members = ", ".join(f"{to_json(key)}: {value}" for key, value in values.items())
    return "{" + members + "}"
