"""Where Gemma 4's chats differ from those of other templates."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from colibri_py.text.chat.conversation import Conversation, Message
from colibri_py.text.chat.request import ChatRequest
from colibri_py.text.chat.templates.files import TemplateSource
from colibri_py.text.chat.templates.format import TemplateFormat
from colibri_py.text.chat.templates.layout import TemplateLayout
from colibri_py.text.enforce.enforcer import Turn
from colibri_py.text.replies.pieces import ReplyParser
from colibri_py.text.syntaxes.gemma4.marks import (
    CLOSE_CALL,
    CLOSE_CHANNEL,
    CLOSE_TURN,
    OPEN_CALL,
    OPEN_CHANNEL,
    OPEN_TURN,
    QUOTE,
    STOP_TOKENS,
    THINK,
    THOUGHT,
)
from colibri_py.text.syntaxes.gemma4.parser import GemmaParser

# For each message, the published templates look for its neighbours, and run on through all the
# others once they have found them. Unless they break off, a long chat overruns the sandbox.
_SCAN = re.compile(
    r"\{%- for \w+ in range\([^%]*%\}"
    r"(?=\s*\{%- if (?:not (prev_nt\.found|next_nt\.found)|(ns_tool_scan\.stopped)) -%\})"
)
_SCAN_WITH_BREAK = r"\g<0>{%- if \1\2 -%}{%- break -%}{%- endif -%}"


class GemmaLayout(TemplateLayout):
    def __init__(self, source: TemplateSource, *rest: Any) -> None:
        super().__init__(replace(source, text=_SCAN.sub(_SCAN_WITH_BREAK, source.text)), *rest)

    def write(self, conversation: Conversation) -> str:
        """The template reads a tool only in OpenAI's wrapper."""
        tools = [
            tool if "function" in tool else {"type": "function", "function": tool}
            for tool in conversation.tools
        ]
        return super().write(replace(conversation, tools=tools))

    def _continued(self, prompt: str, unfinished: Message | None) -> str:
        mark = self._marks.mark
        opening, closing = mark(OPEN_CHANNEL) + THOUGHT, mark(CLOSE_CHANNEL)
        before_thought = prompt.removesuffix(closing).removesuffix(opening)
        thought = prompt[len(before_thought) :]
        if before_thought.endswith(mark(CLOSE_TURN) + "\n"):
            # After the results of a message with both text and calls, the template closes the
            # model's turn and opens no other.
            before_thought += mark(OPEN_TURN) + "model\n"
        if unfinished is None:
            return before_thought + thought
        if not unfinished.text:
            return before_thought + opening + unfinished.reasoning
        if unfinished.reasoning:
            thought = f"{opening}{unfinished.reasoning}\n{closing}"
        elif thought:
            thought = opening + closing
        return before_thought + thought + unfinished.text


class GemmaFormat(TemplateFormat):
    layout_type = GemmaLayout
    needed_tokens = (
        *(OPEN_TURN, OPEN_CHANNEL, CLOSE_CHANNEL, OPEN_CALL, CLOSE_CALL, QUOTE),
        *STOP_TOKENS,
    )

    def parser(self, request: ChatRequest, prompt_ids: Sequence[int]) -> ReplyParser:
        return GemmaParser(
            self._tokenizer,
            is_thinking=self._is_last_control(OPEN_CHANNEL, prompt_ids),
            may_call=request.tool_choice != "none",
        )

    def turn(self, request: ChatRequest, prompt_ids: Sequence[int]) -> Turn:
        from colibri_py.text.enforce.demands import Demands
        from colibri_py.text.syntaxes.gemma4.turn import GemmaTurn

        chat = self._read(request)
        is_answering = bool(chat.unfinished and chat.unfinished.text)
        return GemmaTurn(
            self._tokenizer,
            Demands.of(chat, chat.tools),
            is_thinking=self._is_last_control(OPEN_CHANNEL, prompt_ids),
            is_past_thought=is_answering or self._is_last_control(CLOSE_CHANNEL, prompt_ids),
            thinks=self._tokenizer.control_ids.get(THINK) in prompt_ids,
        )

    def _is_last_control(self, spelling: str, prompt_ids: Sequence[int]) -> bool:
        last = next(filter(self._tokenizer.is_control, reversed(prompt_ids)), None)
        return last == self._tokenizer.control_ids[spelling]
