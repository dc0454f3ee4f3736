"""Inkling's chat format, which Thinking Machines Lab defines in its `tml-renderers`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from colibri_py.models.chat_facts import ChatFacts
from colibri_py.text.chat.conversation import Conversation
from colibri_py.text.chat.length import check_length, count_tokens
from colibri_py.text.chat.reading import read_conversation
from colibri_py.text.chat.request import ChatFormat, ChatRequest, require_tokens
from colibri_py.text.enforce.enforcer import Turn
from colibri_py.text.replies.pieces import ReplyParser
from colibri_py.text.syntaxes.inkling.parser import InklingParser
from colibri_py.text.syntaxes.inkling.prompt import effort_of, open_kind, write_prompt
from colibri_py.text.syntaxes.inkling.tokens import END_TURN, NEEDED
from colibri_py.text.tokenizers.base import Tokenizer, encode_segments
from colibri_py.text.tokenizers.config import TokenizerConfig


def load_format(
    family: ChatFacts, folder: Path, config: TokenizerConfig, tokenizer: Tokenizer
) -> ChatFormat:
    """The format is built in, whatever template the folder has."""
    require_tokens(NEEDED, tokenizer, config.path, family.name)
    return InklingFormat(tokenizer)


class InklingFormat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.stop_ids = tokenizer.stop_ids | {tokenizer.control_ids[END_TURN]}

    def render(self, request: ChatRequest) -> list[int]:
        segments = write_prompt(self._read(request), self._tokenizer)
        size = sum(len(part) if isinstance(part, str) else 1 for part in segments)
        check_length(segments, size, self._tokenizer, request.context)
        return encode_segments(segments, self._tokenizer)

    def count(self, request: ChatRequest) -> int:
        return count_tokens(write_prompt(self._read(request), self._tokenizer), self._tokenizer)

    def parser(self, request: ChatRequest, prompt_ids: Sequence[int]) -> ReplyParser:
        chat = self._read(request)
        names = [tool.get("function", tool)["name"] for tool in _all_tools(chat)]
        may_call = chat.tool_choice != "none"
        return InklingParser(self._tokenizer, open_kind(chat), names, may_call=may_call)

    def turn(self, request: ChatRequest, prompt_ids: Sequence[int]) -> Turn:
        from colibri_py.text.enforce.demands import Demands
        from colibri_py.text.syntaxes.inkling.turn import InklingTurn

        chat = self._read(request)
        demands = Demands.of(chat, _all_tools(chat))
        return InklingTurn(self._tokenizer, demands, open_kind(chat), may_think=effort_of(chat) > 0)

    def _read(self, request: ChatRequest) -> Conversation:
        return read_conversation(request, self._tokenizer, thinks=True)


def _all_tools(chat: Conversation) -> list[dict[str, Any]]:
    return [*chat.tools, *(tool for message in chat.messages for tool in message.tools)]
