"""A tokenizer whose ids are bytes, so that any bytes are a reply."""

from colibri_py.text.chat import xtml
from colibri_py.text.replies import template_parser
from colibri_py.text.replies.pieces import Piece
from colibri_py.text.replies.tool_calls import ARGUMENT_TAGS, CLOSE_CALL, OPEN_CALL

XTML_MARKS = (xtml.OPEN, xtml.CLOSE, xtml.SEP, xtml.END_OF_MESSAGE)
TEMPLATE_MARKS = (
    template_parser.THINK,
    template_parser.END_THINK,
    template_parser.TOOL_CALL,
    OPEN_CALL,
    CLOSE_CALL,
    *ARGUMENT_TAGS,
)
_FIRST_MARK = 0xF5  # UTF-8 has no byte from here on


class MarkedBytes:
    def __init__(self, marks):
        self.control_ids = {mark: _FIRST_MARK + number for number, mark in enumerate(marks)}
        self._spellings = {token: mark.encode() for mark, token in self.control_ids.items()}

    def encode(self, text, *, allow_control):
        content = text.encode()
        for token, spelling in self._spellings.items() if allow_control else ():
            content = content.replace(spelling, bytes([token]))
        return list(content)

    def opening_space(self, text, *, is_first):
        return ""

    def token_bytes(self, token):
        return self._spellings.get(token, bytes([token]))

    def is_control(self, token):
        return token in self._spellings


def whole_reply(parser, ids):
    pieces = [*map(parser.push, ids), parser.finish()]
    return Piece(
        text="".join(piece.text for piece in pieces),
        reasoning="".join(piece.reasoning for piece in pieces),
        tool_calls=tuple(call for piece in pieces for call in piece.tool_calls),
    )
