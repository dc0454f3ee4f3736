"""Writing the replies of the Responses API."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from colibri_py.generate.result import Result
from colibri_py.generate.stream import Stream
from colibri_py.server.body import Json
from colibri_py.server.errors import ApiError
from colibri_py.server.reply import Reply, data_event, new_id
from colibri_py.server.responses.items import (
    Call,
    CustomCall,
    FunctionCall,
    Item,
    Message,
    Reasoning,
)
from colibri_py.server.responses.logprobs import TextLogprobs
from colibri_py.server.responses.tools import Callee, custom_input
from colibri_py.text import CallFragment, Piece

_LONGEST_SILENCE_S = 10  # while tokens come that make no event, as those of a custom call


class ResponseReply(Reply):
    """`settings` is the JSON of the request's fields that a response repeats.

    It is kept as text, which takes a fraction of the memory while the request waits.
    """

    def __init__(
        self,
        stream: Stream,
        model_name: str,
        *,
        streamed: bool,
        callees: Mapping[str, Callee],
        settings: str,
    ) -> None:
        super().__init__(stream, model_name, streamed=streamed)
        self._callees = callees
        self._settings = settings
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time())}
        self._items: list[Item] = []
        self._held: dict[int, list[str]] = {}  # the arguments of custom calls, by their index
        self._logprobs = TextLogprobs()
        self._reasoning_tokens = 0
        self._sent_events = 0
        self._last_sent_s = time.monotonic()

    def whole(self, result: Result) -> Json:
        logprobs = [entry for piece in self.stream.ready_pieces() for entry in self._tally(piece)]
        # The result, unlike the pieces, holds no call that broke off.
        calls = enumerate(result.tool_calls)
        fragments = tuple(CallFragment(i, call.name, call.arguments, True) for i, call in calls)
        piece = Piece(text=result.text, reasoning=result.reasoning, call_fragments=fragments)
        for _ in (*self._take(piece, logprobs), *self._leave(_status(result))):
            pass
        return self._finished(result)

    def opening(self) -> Iterator[str]:
        yield self._sent({"type": "response.created", "response": self._response("in_progress")})
        yield self.keep_alive()

    def piece(self, piece: Piece) -> Iterator[str]:
        yield from map(self._sent, self._take(piece, self._tally(piece)))
        if time.monotonic() - self._last_sent_s > _LONGEST_SILENCE_S:
            yield self.keep_alive()

    def closing(self, result: Result) -> Iterator[str]:
        yield from map(self._sent, self._leave(_status(result)))
        yield self._sent(
            {"type": f"response.{_status(result)}", "response": self._finished(result)}
        )

    def keep_alive(self) -> str:
        # Not a comment, which does not reset Codex's idle timer.
        response = self._response("in_progress")
        return self._sent({"type": "response.in_progress", "response": response})

    def failure(self, error: ApiError) -> str:
        ending = list(self._leave("incomplete"))
        code = "invalid_prompt" if error.status == 400 else "server_error"
        response = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        return "".join(
            map(self._sent, [*ending, {"type": "response.failed", "response": response}])
        )

    def _tally(self, piece: Piece) -> list[Json]:
        """Counts one token's piece, and returns the logprobs of its text."""
        self._reasoning_tokens += bool(piece.reasoning)
        return self._logprobs.of(piece)

    def _take(self, piece: Piece, logprobs: list[Json]) -> Iterator[Json]:
        """Adds the piece to the output, and yields the events that say so."""
        if piece.reasoning:
            if not isinstance(self._open_item, Reasoning):
                yield from self._enter(Reasoning(len(self._items)))
            yield self._items[-1].add(piece.reasoning)
        fragments = tuple(self._with_custom_calls_whole(piece.call_fragments))
        for part in self._in_order(replace(piece, call_fragments=fragments)):
            yield from self._text(part, logprobs) if isinstance(part, str) else self._call(part)

    def _with_custom_calls_whole(self, fragments: Iterable[CallFragment]) -> Iterator[CallFragment]:
        """Half of a free text looks like a whole one, and a client would run it."""
        for fragment in fragments:
            if not self._callee(fragment).is_custom:
                yield fragment
                continue
            self._held.setdefault(fragment.index, []).append(fragment.arguments)
            if fragment.is_last:
                arguments = "".join(self._held.pop(fragment.index))
                yield replace(fragment, arguments=custom_input(arguments))

    def _text(self, text: str, logprobs: list[Json]) -> Iterator[Json]:
        if not isinstance(message := self._open_item, Message):
            yield from self._enter(message := Message(len(self._items)))
        yield message.add(text, logprobs)

    def _call(self, fragment: CallFragment) -> Iterator[Json]:
        if self._begins_call(fragment):
            callee = self._callee(fragment)
            kind = CustomCall if callee.is_custom else FunctionCall
            yield from self._enter(kind(len(self._items), callee))
        call = self._items[-1]
        if fragment.arguments:
            yield call.add(fragment.arguments)
        if fragment.is_last:
            yield from call.end("completed")

    def _callee(self, fragment: CallFragment) -> Callee:
        return self._callees.get(fragment.name) or Callee(fragment.name)

    @property
    def _open_item(self) -> Item | None:
        return self._items[-1] if self._items and self._items[-1].status == "in_progress" else None

    def _enter(self, item: Item) -> Iterator[Json]:
        yield from self._leave("completed")
        self._items.append(item)
        yield from item.begin()

    def _leave(self, status: str) -> Iterator[Json]:
        if item := self._open_item:
            yield from item.end("incomplete" if isinstance(item, Call) else status)  # It broke off.

    def _sent(self, event: Json) -> str:
        numbered = event | {"sequence_number": self._sent_events}
        self._sent_events += 1
        self._last_sent_s = time.monotonic()
        return f"event: {event['type']}\n{data_event(numbered)}"

    def _response(self, status: str) -> Json:
        return {
            **self._head,
            "model": self._model_name,
            "status": status,
            "output": [item.json() for item in self._items if item.status != "in_progress"],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **json.loads(self._settings),
        }

    def _finished(self, result: Result) -> Json:
        stats = result.stats
        response = self._response(_status(result))
        response["usage"] = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": stats.prompt_tokens + stats.generated_tokens,
        }
        if result.finish_reason == "length":
            return response | {"incomplete_details": {"reason": "max_output_tokens"}}
        return response | {"completed_at": int(time.time())}


def _status(result: Result) -> str:
    return "incomplete" if result.finish_reason == "length" else "completed"
