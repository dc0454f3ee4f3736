"""Writing the replies of Anthropic's API."""

from collections.abc import Iterator

from colibri_py.result import Result, Stats
from colibri_py.server.body import Json
from colibri_py.server.errors import ApiError
from colibri_py.server.reply import Reply, data_event, new_id
from colibri_py.text import Piece, ToolCall
from colibri_py.text.json_text import is_writable, parse_object, to_json

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessageReply(Reply):
    _open_block: str | None = None  # the type of the block that is being streamed
    _block_index = -1

    def whole(self, result: Result) -> Json:
        blocks = []
        if result.reasoning:
            blocks.append(_thinking_block(result.reasoning))
        if result.text:
            blocks.append(_text_block(result.text))
        for _, call in self._numbered(result.tool_calls):
            blocks.append(_tool_block(call.name, _arguments(call)))
        return self._message(blocks, _usage(result.stats)) | self._ending(result)

    def opening(self) -> Iterator[str]:
        # How much is cached is not known yet. The last event corrects these counts.
        usage = {"input_tokens": len(self.stream.prompt_ids), "output_tokens": 0}
        yield _event("message_start", message=self._message([], usage))

    def piece(self, piece: Piece) -> Iterator[str]:
        if piece.reasoning:
            yield from self._enter(_thinking_block(""))
            yield self._delta(type="thinking_delta", thinking=piece.reasoning)
        if piece.text:
            yield from self._enter(_text_block(""))
            yield self._delta(type="text_delta", text=piece.text)
        for _, call in self._numbered(piece.tool_calls):
            yield from self._enter(_tool_block(call.name, {}))
            yield self._delta(type="input_json_delta", partial_json=to_json(_arguments(call)))
            yield from self._leave()

    def closing(self, result: Result) -> Iterator[str]:
        yield from self._leave()
        yield _event("message_delta", delta=self._ending(result), usage=_usage(result.stats))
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

    def _ending(self, result: Result) -> Json:
        if result.finish_reason == "stop" and self.stream.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stream.stop_string}
        return {"stop_reason": _STOP_REASONS[result.finish_reason], "stop_sequence": None}

    def _enter(self, block: Json) -> Iterator[str]:
        if self._open_block != block["type"]:
            yield from self._leave()
            self._open_block = block["type"]
            self._block_index += 1
            yield _event("content_block_start", index=self._block_index, content_block=block)

    def _delta(self, **delta: str) -> str:
        return _event("content_block_delta", index=self._block_index, delta=delta)

    def _leave(self) -> Iterator[str]:
        if self._open_block:
            self._open_block = None
            yield _event("content_block_stop", index=self._block_index)


def _event(name: str, **fields: object) -> str:
    return f"event: {name}\n" + data_event({"type": name, **fields})


def _thinking_block(thinking: str) -> Json:
    return {"type": "thinking", "thinking": thinking, "signature": ""}


def _text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def _tool_block(name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": arguments}


def _arguments(call: ToolCall) -> Json:
    """This API has no way to pass on arguments that are not an object."""
    arguments = parse_object(call.arguments)
    return arguments if arguments and is_writable(arguments) else {}


def _usage(stats: Stats) -> Json:
    return {
        "input_tokens": stats.prompt_tokens - stats.cached_tokens,
        "cache_read_input_tokens": stats.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": stats.generated_tokens,
    }
