"""Writing the replies of Anthropic's API."""

from collections.abc import Iterator

from colibri_py.generate.result import Result, Stats
from colibri_py.server.body import Json
from colibri_py.server.errors import ApiError
from colibri_py.server.reply import Reply, data_event, new_id
from colibri_py.text import CallFragment, Piece
from colibri_py.text.json_text import parse_usable_object

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Clients drop a thinking block that has no signature. There is nothing here for one to certify.
_SIGNATURE = "colibri"


class MessageReply(Reply):
    _open_block: str | None = None  # the type of the block that is being streamed
    _block_index = -1
    _tool_blocks = 0  # that were begun
    _complete_calls = 0

    def whole(self, result: Result) -> Json:
        text, tool_blocks = result.text, []
        for call in result.tool_calls:
            if (arguments := parse_usable_object(call.arguments)) is None:
                text += _as_text(call.name, call.arguments)
            else:
                tool_blocks.append(_tool_block(call.name, arguments))
        blocks = [_thinking_block(result.reasoning, _SIGNATURE)] if result.reasoning else []
        blocks += [_text_block(text), *tool_blocks] if text else tool_blocks
        ending = self._ending(result, can_use_tools=bool(tool_blocks))
        return self._message(blocks, _usage(result.stats)) | ending

    def opening(self) -> Iterator[str]:
        # How much is cached is not known yet. The last event corrects these counts.
        usage = {"input_tokens": len(self.stream.prompt_ids), "output_tokens": 0}
        yield _event("message_start", message=self._message([], usage))

    def piece(self, piece: Piece) -> Iterator[str]:
        if piece.reasoning:
            yield from self._enter(_thinking_block("", ""))
            yield self._delta(type="thinking_delta", thinking=piece.reasoning)
        for part in self._in_order(piece):
            yield from self._text(part) if isinstance(part, str) else self._call(part)

    def closing(self, result: Result) -> Iterator[str]:
        yield from self._leave()
        # A client would run a block that broke off too, with whatever part of it can be parsed.
        if result.finish_reason == "tool_calls" and 0 < self._complete_calls < self._tool_blocks:
            yield self.failure(ApiError(500, "one of the model's tool calls broke off: ask again"))
            return
        ending = self._ending(result, can_use_tools=0 < self._complete_calls == self._tool_blocks)
        yield _event("message_delta", delta=ending, usage=_usage(result.stats))
        yield _event("message_stop")

    def keep_alive(self) -> str:
        return _event("ping")

    def failure(self, error: ApiError) -> str:
        return _event("error", error=error.for_anthropic()["error"])

    def _message(self, blocks: list[Json], usage: Json) -> Json:
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _ending(self, result: Result, *, can_use_tools: bool) -> Json:
        if self.stream.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stream.stop_string}
        reason = result.finish_reason
        if reason == "tool_calls" and not can_use_tools:
            reason = "stop"
        return {"stop_reason": _STOP_REASONS[reason], "stop_sequence": None}

    def _text(self, text: str) -> Iterator[str]:
        yield from self._enter(_text_block(""))
        yield self._delta(type="text_delta", text=text)

    def _call(self, fragment: CallFragment) -> Iterator[str]:
        if self._begins_call(fragment):
            # Parsers give out in several fragments only what is the start of a usable object.
            if fragment.is_last and parse_usable_object(fragment.arguments) is None:
                yield from self._text(_as_text(fragment.name, fragment.arguments))
                return
            yield from self._leave()
            yield from self._enter(_tool_block(fragment.name, {}))
            self._tool_blocks += 1
        if fragment.arguments:
            yield self._delta(type="input_json_delta", partial_json=fragment.arguments)
        if fragment.is_last:
            self._complete_calls += 1
            yield from self._leave()

    def _enter(self, block: Json) -> Iterator[str]:
        if self._open_block != block["type"]:
            yield from self._leave()
            self._open_block = block["type"]
            self._block_index += 1
            yield _event("content_block_start", index=self._block_index, content_block=block)

    def _delta(self, **delta: str) -> str:
        return _event("content_block_delta", index=self._block_index, delta=delta)

    def _leave(self) -> Iterator[str]:
        if self._open_block == "thinking":
            yield self._delta(type="signature_delta", signature=_SIGNATURE)
        if self._open_block:
            self._open_block = None
            yield _event("content_block_stop", index=self._block_index)


def _event(name: str, **fields: object) -> str:
    return f"event: {name}\n" + data_event({"type": name, **fields})


def _thinking_block(thinking: str, signature: str) -> Json:
    return {"type": "thinking", "thinking": thinking, "signature": signature}


def _text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def _tool_block(name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": arguments}


def _as_text(name: str, arguments: str) -> str:
    """This API has no other way to pass on arguments that are not an object."""
    return f"\n{name}\n{arguments}"


def _usage(stats: Stats) -> Json:
    return {
        "input_tokens": stats.prompt_tokens - stats.cached_tokens,
        "cache_read_input_tokens": stats.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": stats.generated_tokens,
    }
