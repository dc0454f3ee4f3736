"""The items of a response's `output`. Each knows its shape, and the events that stream it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from colibri_py.server.body import Json
from colibri_py.server.reply import new_id
from colibri_py.server.responses.tools import Callee


class Item(ABC):
    """A text that grows. Its events are not numbered yet."""

    _id_prefix: str
    _text_event: str  # the type of its text's events, before ".delta" and ".done"
    _text_field: str

    def __init__(self, output_index: int) -> None:
        self.status = "in_progress"
        self._id = new_id(self._id_prefix)
        self._output_index = output_index
        self._place: Json = {"item_id": self._id, "output_index": output_index}
        self._deltas: list[str] = []

    def json(self) -> Json:
        return {"id": self._id, "status": self.status, **self._fields()}

    def begin(self) -> Iterator[Json]:
        yield self._item_event("added")

    def add(self, delta: str) -> Json:
        self._deltas.append(delta)
        return {"type": f"{self._text_event}.delta", **self._place, "delta": delta}

    def end(self, status: str) -> Iterator[Json]:
        self.status = status
        yield from self._ending()
        yield self._item_event("done")

    @abstractmethod
    def _fields(self) -> Json: ...

    @property
    def _text(self) -> str:
        return "".join(self._deltas)

    def _ending(self) -> Iterator[Json]:
        yield self._text_done()

    def _text_done(self) -> Json:
        return {"type": f"{self._text_event}.done", **self._place, self._text_field: self._text}

    def _item_event(self, stage: str) -> Json:
        kind = f"response.output_item.{stage}"
        return {"type": kind, "output_index": self._output_index, "item": self.json()}


class _Prose(Item):
    """An item whose text is the one part of its `content`."""

    _text_field = "text"

    def begin(self) -> Iterator[Json]:
        yield from super().begin()
        self._place["content_index"] = 0
        yield {"type": "response.content_part.added", **self._place, "part": self._part()}

    @abstractmethod
    def _part(self) -> Json: ...

    def _content(self) -> list[Json]:
        return [self._part()] if self._deltas else []

    def _ending(self) -> Iterator[Json]:
        yield self._text_done()
        yield {"type": "response.content_part.done", **self._place, "part": self._part()}


class Reasoning(_Prose):
    _id_prefix = "rs_"
    _text_event = "response.reasoning_text"

    def _fields(self) -> Json:
        return {"type": "reasoning", "summary": [], "content": self._content()}

    def _part(self) -> Json:
        return {"type": "reasoning_text", "text": self._text}


class Message(_Prose):
    _id_prefix = "msg_"
    _text_event = "response.output_text"

    def __init__(self, output_index: int) -> None:
        super().__init__(output_index)
        self._logprobs: list[Json] = []

    def add(self, delta: str, logprobs: Sequence[Json] = ()) -> Json:
        self._logprobs += logprobs
        return super().add(delta) | {"logprobs": list(logprobs)}

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content()}

    def _part(self) -> Json:
        extras = {"annotations": [], "logprobs": self._logprobs.copy()}
        return {"type": "output_text", "text": self._text, **extras}

    def _text_done(self) -> Json:
        return super()._text_done() | {"logprobs": self._logprobs}


class Call(Item):
    _type: str

    def __init__(self, output_index: int, callee: Callee) -> None:
        super().__init__(output_index)
        self._head = {"type": self._type, "call_id": new_id("call_"), "name": callee.name}
        if callee.namespace:
            self._head["namespace"] = callee.namespace

    def _fields(self) -> Json:
        return {**self._head, self._text_field: self._text}


class FunctionCall(Call):
    _type = "function_call"
    _id_prefix = "fc_"
    _text_event = "response.function_call_arguments"
    _text_field = "arguments"

    def _text_done(self) -> Json:
        return super()._text_done() | {"name": self._head["name"]}  # Older SDKs require it.


class CustomCall(Call):
    _type = "custom_tool_call"
    _id_prefix = "ctc_"
    _text_event = "response.custom_tool_call_input"
    _text_field = "input"
