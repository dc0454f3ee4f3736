"""Reads the reply of a model with a chat template: `<think>` spans and tool calls."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from colibri_py.text.reply import Piece
from colibri_py.text.tokenizer import Detokenizer, Tokenizer, decode
from colibri_py.text.tool_calls import read_json_calls, read_tagged_calls

THINK = "<think>"
END_THINK = "</think>"
TOOL_CALL = "<|tool_call|>"  # Granite: a JSON list follows, up to the end of the reply
OPEN_CALL = "<tool_call>"  # GLM, Qwen and Hermes: a pair of tags around each call
CLOSE_CALL = "</tool_call>"


class TemplateParser:
    """The `ReplyParser` of template formats. Markup that it cannot read is spelled out."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        tools: Sequence[Mapping[str, Any]],
        *,
        may_call: bool = True,
    ) -> None:
        self._may_call = may_call
        self._tokenizer = tokenizer
        self._tools = tools
        self._detokenizer = Detokenizer(tokenizer)
        self._marks = {
            tokenizer.control_ids[mark]: mark
            for mark in (THINK, END_THINK, TOOL_CALL, OPEN_CALL, CLOSE_CALL)
            if mark in tokenizer.control_ids
        }
        self._latest_mark = THINK if opens_reasoning(prompt_ids, tokenizer) else None
        self._just_after_mark = False
        self._call_text = ""  # since TOOL_CALL
        self._call_ids: list[int] = []  # since OPEN_CALL

    def push(self, token: int) -> Piece:
        mark = self._marks.get(token)
        if self._latest_mark == OPEN_CALL:
            if mark == CLOSE_CALL:
                return self._close_call()
            self._call_ids.append(token)
            return Piece()

        only_considered = mark == OPEN_CALL and self._latest_mark == THINK
        if mark in (None, CLOSE_CALL) or only_considered:
            return self._take_text(self._detokenizer.push(token))
        piece = self.finish()
        self._latest_mark = mark
        self._just_after_mark = True
        return piece

    def finish(self) -> Piece:
        if self._latest_mark == OPEN_CALL:
            return Piece(text=OPEN_CALL + decode(self._tokenizer, self._leave_call()))
        piece = self._take_text(self._detokenizer.finish())
        if self._latest_mark != TOOL_CALL:
            return piece
        text, self._call_text = self._call_text, ""
        calls = read_json_calls(text)
        return replace(piece, tool_calls=calls) if calls else replace(piece, text=text)

    def _close_call(self) -> Piece:
        ids = self._leave_call()
        if calls := read_tagged_calls(ids, self._tokenizer, self._tools):
            return Piece(tool_calls=calls)
        return Piece(text=OPEN_CALL + decode(self._tokenizer, ids) + CLOSE_CALL)

    def _leave_call(self) -> list[int]:
        ids, self._call_ids = self._call_ids, []
        self._latest_mark = CLOSE_CALL
        return ids

    def _take_text(self, text: str) -> Piece:
        if self._just_after_mark:  # newlines there are layout, which the template puts back
            text = text.lstrip("\n")
            self._just_after_mark = not text
        if self._latest_mark == TOOL_CALL:
            self._call_text += text
            return Piece()
        return Piece(reasoning=text) if self._latest_mark == THINK else Piece(text=text)


def opens_reasoning(prompt_ids: Sequence[int], tokenizer: Tokenizer) -> bool:
    """Whether the prompt ends with `<think>`, whitespace aside."""
    for token in reversed(prompt_ids):
        if tokenizer.token_bytes(token).strip():
            return token == tokenizer.control_ids.get(THINK)
    return False
