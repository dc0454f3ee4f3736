"""Writing the replies of OpenAI's API."""

import time
from collections.abc import Iterator
from typing import ClassVar

from colibri_py.generate.result import Result, Stats
from colibri_py.generate.stream import Stream
from colibri_py.server.body import Json
from colibri_py.server.errors import ApiError
from colibri_py.server.reply import Reply, data_event, new_id
from colibri_py.text import Piece, ToolCall


class _OpenAiReply(Reply):
    """What chats and completions share: the envelope around one choice."""

    _id_prefix: str
    _whole_object: str
    _chunk_object: str
    _empty_choice: ClassVar[Json]

    def __init__(
        self,
        stream: Stream,
        model_name: str,
        *,
        streamed: bool,
        with_usage: bool,
        single_call: bool = False,
    ) -> None:
        super().__init__(stream, model_name, streamed=streamed, single_call=single_call)
        self._with_usage = with_usage
        self._head = {
            "id": new_id(self._id_prefix),
            "created": int(time.time()),
            "model": model_name,
        }

    def closing(self, result: Result) -> Iterator[str]:
        yield self._chunk(self._empty_choice, result.finish_reason)
        if self._with_usage:
            fields = {"object": self._chunk_object, "choices": [], "usage": _usage(result.stats)}
            yield data_event(self._head | fields)
        yield "data: [DONE]\n\n"

    def keep_alive(self) -> str:
        # Not a comment, which clients' parsers drop before their idle timers see it.
        return self._chunk(self._empty_choice)

    def failure(self, error: ApiError) -> str:
        return data_event(error.for_openai())

    def _chunk(self, content: Json, finish_reason: str | None = None) -> str:
        choices = [_choice(content, finish_reason)]
        return data_event({**self._head, "object": self._chunk_object, "choices": choices})

    def _envelope(self, content: Json, result: Result) -> Json:
        return {
            **self._head,
            "object": self._whole_object,
            "choices": [_choice(content, result.finish_reason)],
            "usage": _usage(result.stats),
        }


class ChatReply(_OpenAiReply):
    _id_prefix = "chatcmpl-"
    _whole_object = "chat.completion"
    _chunk_object = "chat.completion.chunk"
    _empty_choice: ClassVar[Json] = {"delta": {}}

    def whole(self, result: Result) -> Json:
        message: Json = {"role": "assistant", "content": result.text}
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        if result.tool_calls:
            message["content"] = result.text or None
            message["tool_calls"] = [_call(call) for call in result.tool_calls]
        return self._envelope({"message": message}, result)

    def opening(self) -> Iterator[str]:
        yield self._chunk({"delta": {"role": "assistant", "content": ""}})

    def piece(self, piece: Piece) -> Iterator[str]:
        if piece.reasoning:
            yield self._chunk({"delta": {"reasoning_content": piece.reasoning}})
        for part in self._in_order(piece):
            if isinstance(part, str):
                yield self._chunk({"delta": {"content": part}})
                continue
            if self._begins_call(part):
                yield self._call_chunk(part.index, _call(ToolCall(part.name, "")))
            if part.arguments:
                yield self._call_chunk(part.index, {"function": {"arguments": part.arguments}})

    def _call_chunk(self, index: int, fields: Json) -> str:
        return self._chunk({"delta": {"tool_calls": [{"index": index, **fields}]}})


class CompletionReply(_OpenAiReply):
    _id_prefix = "cmpl-"
    _whole_object = _chunk_object = "text_completion"
    _empty_choice: ClassVar[Json] = {"text": ""}

    def whole(self, result: Result) -> Json:
        return self._envelope({"text": result.text}, result)

    def opening(self) -> Iterator[str]:
        return iter(())

    def piece(self, piece: Piece) -> Iterator[str]:
        yield self._chunk({"text": piece.text})


def _choice(content: Json, finish_reason: str | None) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": new_id("call_"), "type": "function", "function": function}


def _usage(stats: Stats) -> Json:
    return {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.generated_tokens,
        "total_tokens": stats.prompt_tokens + stats.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": stats.cached_tokens},
    }
