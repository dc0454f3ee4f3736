"""What each API does to put a reply into its own shape."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from colibri_py.generation import Stream
from colibri_py.result import Result
from colibri_py.server.body import Json
from colibri_py.server.errors import ApiError
from colibri_py.text import Piece, ToolCall


class Reply(ABC):
    """Writes one stream's reply: `whole`, or as server-sent events by the other methods."""

    def __init__(
        self, stream: Stream, model_name: str, *, streamed: bool, single_call: bool = False
    ) -> None:
        self.stream = stream
        self.streamed = streamed
        self._model_name = model_name
        self._single_call = single_call
        self._calls_seen = 0

    @abstractmethod
    def whole(self, result: Result) -> Json: ...

    @abstractmethod
    def opening(self) -> Iterator[str]: ...

    @abstractmethod
    def piece(self, piece: Piece) -> Iterator[str]: ...

    @abstractmethod
    def closing(self, result: Result) -> Iterator[str]: ...

    @abstractmethod
    def keep_alive(self) -> str: ...

    @abstractmethod
    def failure(self, error: ApiError) -> str: ...

    def _numbered(self, calls: Sequence[ToolCall]) -> list[tuple[int, ToolCall]]:
        """The calls to pass on, each with its place in the reply."""
        numbered = list(enumerate(calls, start=self._calls_seen))
        self._calls_seen += len(calls)
        return [(index, call) for index, call in numbered if index == 0 or not self._single_call]


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def data_event(data: Json) -> str:
    # Escaped to ASCII, since some clients also split lines at Unicode's separators.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
