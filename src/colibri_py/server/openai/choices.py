"""One choice of a chat or a completion: the fields of its entry, whole or chunk by chunk."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

from colibri_py import Logprob
from colibri_py.generate.result import Result
from colibri_py.generate.stream import Stream
from colibri_py.server.body import Json
from colibri_py.server.openai.logprobs import Columns, chat_logprobs
from colibri_py.server.reply import CallOrder, new_id
from colibri_py.text import Piece, ToolCall


class Choice(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    nothing: ClassVar[Json]  # a chunk that adds nothing

    def __init__(self, stream: Stream, *, with_logprobs: bool) -> None:
        self.stream = stream
        self._with_logprobs = with_logprobs

    @abstractmethod
    def whole(self, result: Result) -> Json: ...

    @abstractmethod
    def opening(self) -> Iterator[Json]: ...

    @abstractmethod
    def piece(self, piece: Piece) -> Iterator[Json]: ...

    def closing(self, result: Result) -> Json:
        return self.nothing | {"finish_reason": result.finish_reason}

    def generated_tokens(self, result: Result) -> int:
        return result.stats.generated_tokens


class ChatChoice(Choice, CallOrder):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    nothing: ClassVar[Json] = {"delta": {}}

    def whole(self, result: Result) -> Json:
        message: Json = {"role": "assistant", "content": result.text}
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        if result.tool_calls:
            message["content"] = result.text or None
            message["tool_calls"] = [_call(call) for call in result.tool_calls]
        logprobs = chat_logprobs(result.logprobs) if self._with_logprobs else None
        return {"message": message, "logprobs": logprobs, "finish_reason": result.finish_reason}

    def opening(self) -> Iterator[Json]:
        yield {"delta": {"role": "assistant", "content": ""}}

    def piece(self, piece: Piece) -> Iterator[Json]:
        chunks = [{"delta": delta} for delta in self._deltas(piece)]
        if piece.logprobs:  # also of a token that adds no text yet
            first = chunks[0] if chunks else self.nothing
            chunks[:1] = [first | {"logprobs": chat_logprobs(piece.logprobs)}]
        return iter(chunks)

    def _deltas(self, piece: Piece) -> Iterator[Json]:
        if piece.reasoning:
            yield {"reasoning_content": piece.reasoning}
        for part in self._in_order(piece):
            if isinstance(part, str):
                yield {"content": part}
                continue
            if self._begins_call(part):
                yield _call_delta(part.index, _call(ToolCall(part.name, "")))
            if part.arguments:
                yield _call_delta(part.index, {"function": {"arguments": part.arguments}})


class TextChoice(Choice):
    """`echo` is the prompt, if the text is to start with it. With `is_only_echo` it ends there."""

    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    nothing: ClassVar[Json] = {"text": ""}

    def __init__(
        self,
        stream: Stream,
        token_bytes: Callable[[int], bytes],
        *,
        echo: str | list[int] | None,
        with_logprobs: bool,
        is_only_echo: bool,
    ) -> None:
        super().__init__(stream, with_logprobs=with_logprobs)
        self._is_only_echo = is_only_echo
        spellings = [] if echo is None else [token_bytes(token) for token in stream.prompt_ids]
        spelled = b"".join(spellings).decode(errors="replace")
        self._echo = echo if isinstance(echo, str) else spelled
        self._first_token = spellings[:1]
        self._columns = Columns(len(self._echo) - len(spelled))
        self._has_begun = False

    def whole(self, result: Result) -> Json:
        return self._part(result.text, result.logprobs) | {"finish_reason": self._reason(result)}

    def opening(self) -> Iterator[Json]:
        return iter(())

    def piece(self, piece: Piece) -> Iterator[Json]:
        yield self._part(piece.text, piece.logprobs)

    def closing(self, result: Result) -> Json:
        # A reply with no text has had no piece to carry its echo.
        fields = self.nothing if self._has_begun or not self._echo else self._part("", ())
        return fields | {"finish_reason": self._reason(result)}

    def generated_tokens(self, result: Result) -> int:
        return 0 if self._is_only_echo else super().generated_tokens(result)

    def _reason(self, result: Result) -> str:
        return "length" if self._is_only_echo else result.finish_reason

    def _part(self, text: str, logprobs: Sequence[Logprob]) -> Json:
        """The first part starts with the echo, since the prompt's logprobs are known by then."""
        tokens: Sequence[Logprob | bytes] = logprobs
        if self._is_only_echo:
            text, tokens = "", ()
        if not self._has_begun:
            self._has_begun = True
            text = self._echo + text
            tokens = [*self._first_token, *self.stream.prompt_logprobs, *tokens]
        return {"text": text, "logprobs": self._columns.of(tokens) if self._with_logprobs else None}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": new_id("call_"), "type": "function", "function": function}


def _call_delta(index: int, fields: Json) -> Json:
    return {"tool_calls": [{"index": index, **fields}]}
