"""Text in and out: tokenizers, chat formats and the parsing of replies."""

from colibri_py.text.chat.request import ChatFormat, ChatRequest
from colibri_py.text.loading import load_chat_format, load_tokenizer
from colibri_py.text.replies.pieces import CallFragment, Piece, PlainParser, ReplyParser, ToolCall
from colibri_py.text.replies.stop_strings import StopStrings
from colibri_py.text.tokenizers.base import Detokenizer, Tokenizer

__all__ = [
    "CallFragment",
    "ChatFormat",
    "ChatRequest",
    "Detokenizer",
    "Piece",
    "PlainParser",
    "ReplyParser",
    "StopStrings",
    "Tokenizer",
    "ToolCall",
    "load_chat_format",
    "load_tokenizer",
]
