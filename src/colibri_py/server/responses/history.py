"""The items of a request's `input`, which turn into the messages of a chat."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, PlainValidator

from colibri_py.errors import InputError
from colibri_py.server.body import Json
from colibri_py.server.responses.tools import AnyTool, Callee, Tool, custom_arguments
from colibri_py.text.chat.content import data_text, part_text
from colibri_py.text.json_text import described
from colibri_py.text.schema import Each, Schema, needed


class Entry(NamedTuple):
    """What one item adds to a chat. An empty role adds no message."""

    role: str
    text: str = ""
    reasoning: str = ""
    call: Json | None = None
    call_id: str = ""  # of the call that a tool's result answers
    tools: tuple[AnyTool, ...] = ()


def messages_of(entries: Iterable[Entry]) -> Iterator[Json]:
    """A turn of the model's is several items here, and one message in a chat."""
    spoken = (entry for entry in entries if entry.role)
    for role, run in groupby(spoken, key=lambda entry: entry.role):
        if role == "assistant":
            yield _turn(list(run))
        elif role == "tool":
            yield from ({"role": role, "tool_call_id": e.call_id, "content": e.text} for e in run)
        else:
            yield from ({"role": role, "content": entry.text} for entry in run)


def _turn(entries: list[Entry]) -> Json:
    return {
        "role": "assistant",
        "content": "\n\n".join(entry.text for entry in entries if entry.text),
        "reasoning_content": "\n\n".join(entry.reasoning for entry in entries if entry.reasoning),
        "tool_calls": [entry.call for entry in entries if entry.call],
    }


def _parts(content: object) -> object:
    if not isinstance(content, str | list):
        raise needed("a string or a list of parts")
    return [{"text": content}] if isinstance(content, str) else content


def _shown(part: object) -> str:
    if not isinstance(part, dict):
        raise needed("an object")
    is_thought = part.get("type") in ("reasoning_text", "summary_text")
    return part_text({"text": part.get("text")} if is_thought else part)


_Texts = Annotated[Each[Annotated[str, PlainValidator(_shown)]], BeforeValidator(_parts)]


class _Message(Schema):
    role: Literal["user", "assistant", "system", "developer"]
    content: _Texts

    def entry(self) -> Entry:
        if self.role == "assistant":
            return Entry(self.role, "".join(self.content))
        return Entry("user" if self.role == "user" else "system", "\n\n".join(self.content))


class _Reasoning(Schema):
    """Its `encrypted_content` is another server's, and only that server's model could read it."""

    content: _Texts = []
    summary: _Texts = []

    def entry(self) -> Entry:
        reasoning = "\n\n".join(self.content or self.summary)
        return Entry("assistant" if reasoning else "", reasoning=reasoning)


class _Call(Schema):
    call_id: str
    name: str
    namespace: str = ""

    def _entry(self, arguments: str | Json) -> Entry:
        function = {"name": Callee(self.name, self.namespace).function_name, "arguments": arguments}
        return Entry("assistant", call={"id": self.call_id, "function": function})


class _FunctionCall(_Call):
    arguments: str

    def entry(self) -> Entry:
        return self._entry(self.arguments)


class _CustomCall(_Call):
    input: str

    def entry(self) -> Entry:
        return self._entry(custom_arguments(self.input))


def _output_text(output: object) -> str:
    """Some clients pass on whatever the tool returned."""
    if isinstance(output, list) and all(isinstance(p, dict) and "type" in p for p in output):
        return "\n\n".join(map(part_text, output))
    return output if isinstance(output, str) else data_text(output)


class _Output(Schema):
    call_id: str = ""
    output: Annotated[str, PlainValidator(_output_text)]

    def entry(self) -> Entry:
        return Entry("tool", self.output, call_id=self.call_id)


class _MoreTools(Schema):
    tools: Each[Tool]

    def entry(self) -> Entry:
        return Entry("", tools=tuple(self.tools))


_SCHEMAS: dict[
    str, type[_Message | _Reasoning | _FunctionCall | _CustomCall | _Output | _MoreTools]
] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _FunctionCall,
    "custom_tool_call": _CustomCall,
    "function_call_output": _Output,
    "custom_tool_call_output": _Output,
    "additional_tools": _MoreTools,
    "tool_search_output": _MoreTools,
}


def _entry(item: object) -> Entry:
    if not isinstance(item, dict):
        raise needed("an object")
    kind = item.get("type") or ("item_reference" if item.keys() == {"id"} else "message")
    if not isinstance(kind, str):
        raise InputError(f"the type of an item must be a string, got {described(kind)}")
    if kind in _SCHEMAS:
        return _SCHEMAS[kind].nested(item).entry()
    # A history that began on another server may hold the use of a built-in tool.
    if kind.endswith("_call"):
        return Entry("assistant", part_text({**item, "result": None}))  # which is a whole image
    if kind.endswith("_call_output"):
        return Entry("user", part_text(item))
    if kind == "item_reference":
        raise InputError("item_reference is not supported, as nothing is stored: send the item")
    raise InputError(f"items of type {described(kind)} are not supported")


def _items(value: object) -> object:
    if not isinstance(value, str | list):
        raise needed("a string or a list of items")
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


# Each is an `Entry`, once it is checked.
Input = Annotated[Each[Annotated[Any, PlainValidator(_entry)]], BeforeValidator(_items)]
