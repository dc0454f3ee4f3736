"""Text in and out: tokenizers, chat formats and the parsing of replies."""

from colibri_py.text.chat import ChatFormat, ChatRequest
from colibri_py.text.loading import load_chat_format, load_tokenizer
from colibri_py.text.reply import CallFragment, Piece, PlainParser, ReplyParser, ToolCall
from colibri_py.text.stop_strings import StopStrings
from colibri_py.text.tokenizer import Detokenizer, Tokenizer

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
