"""Reads the reply of a model with a chat template: `<think>` spans and Granite's tool calls."""

from collections.abc import Sequence
from dataclasses import replace

from colibri_py.text.json_text import parse_object, scan_members, to_json
from colibri_py.text.reply import Piece, ToolCall
from colibri_py.text.tokenizer import Detokenizer, Tokenizer

THINK = "<think>"
END_THINK = "</think>"
TOOL_CALL = "<|tool_call|>"


class TemplateParser:
    """The `ReplyParser` of template formats. Markup that it does not know is spelled out."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> None:
        self._detokenizer = Detokenizer(tokenizer)
        self._marks = {
            tokenizer.control_ids[mark]: mark
            for mark in (THINK, END_THINK, TOOL_CALL)
            if mark in tokenizer.control_ids
        }
        self._latest_mark = THINK if opens_reasoning(prompt_ids, tokenizer) else None
        self._just_after_mark = False
        self._call_text = ""

    def push(self, token: int) -> Piece:
        if token not in self._marks:
            return self._take_text(self._detokenizer.push(token))
        piece = self.finish()
        self._latest_mark = self._marks[token]
        self._just_after_mark = True
        return piece

    def finish(self) -> Piece:
        piece = self._take_text(self._detokenizer.finish())
        if self._latest_mark != TOOL_CALL:
            return piece
        text, self._call_text = self._call_text, ""
        calls = _read_calls(text)
        return replace(piece, tool_calls=calls) if calls else replace(piece, text=text)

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


def _read_calls(text: str) -> tuple[ToolCall, ...]:
    """The complete calls in a JSON list that may be cut off. A call without a list counts too."""
    if text.lstrip().startswith("["):
        entries = [entry for entry, _ in scan_members(text)]
    else:
        entries = [parse_object(text)]
    return tuple(call for entry in entries if (call := _read_call(entry)))


def _read_call(entry: object) -> ToolCall | None:
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
        return None
    arguments = entry.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_object(arguments)
    try:
        to_json([entry["name"], arguments]).encode()
    except ValueError:  # JSON can spell what nobody can use: 1e999, or a lone surrogate
        return None
    return ToolCall(entry["name"], to_json(arguments)) if isinstance(arguments, dict) else None
