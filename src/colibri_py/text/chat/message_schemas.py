"""The messages of OpenAI's chat API, with one schema for each role."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, PlainValidator

from colibri_py.errors import InputError
from colibri_py.text.chat.content import Thought, data_text, mended, part_text
from colibri_py.text.chat.conversation import UNKNOWN_TOOL, Message, PastCall
from colibri_py.text.chat.length import Gauge
from colibri_py.text.chat.tools import read_tools
from colibri_py.text.schema import Each, Schema, needed


def read_message(entry: object, where: str, gauge: Gauge) -> Message:
    schema = _Message  # which also gets the messages of no known role, and refuses them
    match entry:
        case {"role": "system" | "developer"}:
            schema = _System
        case {"role": "assistant"}:
            return _Reply.read(entry, where).message(where, gauge)
        case {"role": "tool" | "function"}:
            schema = _Result
    return schema.read(entry, where).message(where, gauge)


def _listed(content: object) -> object:
    if not isinstance(content, str | list):
        raise needed("a string or a list of parts")
    return [content] if isinstance(content, str) else content


def _shown(part: object) -> str:
    if not isinstance(part, str | Mapping):
        raise needed("a string or an object")
    return mended(part if isinstance(part, str) else part_text(part))


def _result_parts(result: object) -> object:
    """A tool's result may also be any data, such as a list of rows."""
    is_parts = isinstance(result, list) and all(
        isinstance(part, Mapping)
        and isinstance(kind := part.get("type", "text"), str)
        and (not kind.endswith("text") or isinstance(part.get("text"), str))
        for part in result
    )
    return result if is_parts else [_as_text(result)]


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else data_text(value)


_Text = Annotated[str, AfterValidator(mended)]
_Part = Annotated[str, PlainValidator(_shown)]
_Content = Annotated[Each[_Part], BeforeValidator(_listed)]


class _Turn(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    name: _Text = ""

    @classmethod
    def prepare(cls, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        for key, owner in (("tool_calls", "assistant"), ("tools", "system")):
            if fields.get(key) and key not in cls.model_fields:
                raise InputError(f"only the {owner} role can have {key}")
        is_asking = fields.get("role") in ("system", "developer", "user")
        if is_asking and "content" not in fields and not fields.get("tools"):
            raise InputError("it has no content")
        return fields


class _Message(_Turn):
    content: _Content = []

    def message(self, where: str, gauge: Gauge) -> Message:
        return Message("user", self.content, self.name)


class _System(_Message):
    tools: list[Any] = []

    def message(self, where: str, gauge: Gauge) -> Message:
        tools = read_tools(self.tools, f"{where}.tools", gauge)
        return Message("system", self.content, self.name, tools=tools)


class _Result(_Message):
    content: Annotated[Each[_Part], BeforeValidator(_result_parts)] = []
    tool: _Text = ""  # another spelling of `name`
    tool_call_id: _Text = ""

    def message(self, where: str, gauge: Gauge) -> Message:
        return Message("tool", self.content, self.tool or self.name, tool_call_id=self.tool_call_id)


class _Function(Schema):
    name: _Text = ""
    arguments: Annotated[_Text, BeforeValidator(_as_text)] = ""

    @classmethod
    def prepare(cls, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"arguments": fields.get("input"), **fields}  # as a custom tool's call has them


class _Call(Schema):
    id: _Text = ""
    function: _Function

    @classmethod
    def prepare(cls, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        """The function may come without OpenAI's wrapper around it."""
        return {**fields, "function": fields.get("custom") or fields.get("function", fields)}

    def past_call(self) -> PastCall:
        function = self.function
        return PastCall(self.id, function.name or UNKNOWN_TOOL, function.arguments or "{}")


class _ThoughtPart(Schema):
    """Reasoning that some clients keep among a reply's parts."""

    thinking: _Content = []

    @classmethod
    def prepare(cls, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"thinking": fields.get("thinking") or fields.get("text")}


def _reply_part(part: object) -> str | Thought:
    match part:
        case {"type": "thinking" | "reasoning" | "redacted_thinking"}:
            return Thought("".join(_ThoughtPart.nested(part).thinking))
    return _shown(part)


_ReplyPart = Annotated[str | Thought, PlainValidator(_reply_part)]


class _Reply(_Turn):
    content: Annotated[Each[_ReplyPart], BeforeValidator(_listed)] = []
    reasoning_content: _Text = ""
    refusal: _Text = ""
    tool_calls: list[Any] = []  # each a `_Call`, once the gauge has seen how many there are
    function_call: Any = None  # OpenAI's older spelling

    @classmethod
    def prepare(cls, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        reasoning = fields.get("reasoning_content") or fields.get("reasoning")
        return {**super().prepare(fields), "reasoning_content": reasoning}

    def message(self, where: str, gauge: Gauge) -> Message:
        entries = self.tool_calls or ([self.function_call] if self.function_call else [])
        gauge.add_entries(len(entries))
        calls = []
        for index, entry in enumerate(entries):
            calls.append(call := _Call.read(entry, f"{where}.tool_calls[{index}]").past_call())
            gauge.add_text(call.name + call.arguments)
        texts = [part for part in self.content if isinstance(part, str)]
        texts += [self.refusal] if self.refusal else []
        thoughts = (part.text for part in self.content if isinstance(part, Thought))
        reasoning = self.reasoning_content or "".join(thoughts)
        return Message("assistant", texts, self.name, reasoning, calls)
