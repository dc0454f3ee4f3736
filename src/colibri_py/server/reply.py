"""What each API does to put a reply into its own shape."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator

from colibri_py.generate.result import Result
from colibri_py.generate.stream import Stream
from colibri_py.server.body import Json
from colibri_py.server.errors import ApiError
from colibri_py.text import CallFragment, Piece


class Replies(ABC):
    """Writes the response for a request's streams: `body`, or events by the other methods."""

    def __init__(self, streams: list[Stream], *, streamed: bool) -> None:
        self.streams = streams
        self.streamed = streamed

    @abstractmethod
    def body(self, results: list[Result]) -> Json: ...

    @abstractmethod
    def opening(self) -> Iterator[str]: ...

    @abstractmethod
    def events(self, index: int, news: Piece | Result) -> Iterator[str]:
        """For the stream at `index`. The last result to come ends the response."""

    @abstractmethod
    def keep_alive(self) -> str: ...

    @abstractmethod
    def failure(self, error: ApiError) -> str: ...


class CallOrder:
    """For a writer of one stream's pieces."""

    _open_call: int | None = None  # the index of the call that is being streamed

    def _in_order(self, piece: Piece) -> Iterator[str | CallFragment]:
        """The answer and the calls of a piece. Text never falls inside a call."""
        text = piece.text
        for fragment in piece.call_fragments:
            if text and self._begins_call(fragment):
                yield text
                text = ""
            yield fragment
            self._open_call = None if fragment.is_last else fragment.index
        if self._open_call is not None:
            text = text.removesuffix(piece.cut_call)  # The client has that, as fragments.
        if text:
            self._open_call = None  # It broke off, and this is what the model wrote.
            yield text

    def _begins_call(self, fragment: CallFragment) -> bool:
        return fragment.index != self._open_call


class Reply(Replies, CallOrder):
    """For an API whose requests have one stream."""

    def __init__(self, stream: Stream, model_name: str, *, streamed: bool) -> None:
        super().__init__([stream], streamed=streamed)
        self.stream = stream
        self._model_name = model_name

    @abstractmethod
    def whole(self, result: Result) -> Json: ...

    @abstractmethod
    def piece(self, piece: Piece) -> Iterator[str]: ...

    @abstractmethod
    def closing(self, result: Result) -> Iterator[str]: ...

    def body(self, results: list[Result]) -> Json:
        return self.whole(results[0])

    def events(self, index: int, news: Piece | Result) -> Iterator[str]:
        return self.piece(news) if isinstance(news, Piece) else self.closing(news)


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def data_event(data: Json) -> str:
    # Escaped to ASCII, since some clients also split lines at Unicode's separators.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
