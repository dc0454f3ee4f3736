"""What a request demands of its reply, whatever the family's syntax."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from colibri_py.errors import InputError
from colibri_py.text.chat.conversation import Conversation, ResponseFormat
from colibri_py.text.enforce.grammar import schema_problem, without_unenforceable
from colibri_py.text.json_text import described


@dataclass(frozen=True)
class Function:
    """A tool that may be called. Unless it `is_strict`, its schema is kept as far as it can be."""

    name: str
    parameters: dict[str, Any]
    is_strict: bool

    def refusal(self, cause: str) -> InputError:
        return InputError(f"the strict tool {described(self.name)} cannot be enforced: {cause}")


@dataclass(frozen=True)
class Demands:
    """A reply is an answer, or calls of `functions`. A free answer may be followed by calls.

    Attributes:
        answer: The answer's format, or None if it is free.
        written: The start of an answer in that format, which the prompt ends with.
        is_continued: The reply goes on with a message that the prompt has begun.
    """

    answer: ResponseFormat | None
    written: str
    functions: list[Function]
    must_call: bool
    may_call_several: bool
    is_continued: bool

    @classmethod
    def of(cls, chat: Conversation, tools: Sequence[Mapping[str, Any]]) -> "Demands":
        must_call = chat.tool_choice == "required"
        answer = None if must_call else chat.response_format
        written = chat.unfinished.text if answer and chat.unfinished else ""
        named = {tool.get("function", tool)["name"]: tool for tool in tools}
        if chat.required_tool:
            named = {chat.required_tool: named[chat.required_tool]}
        elif chat.tool_choice == "none" or written:
            named = {}
        if must_call and not named:
            raise InputError("tool_choice requires a call, but there are no tools")
        several = chat.parallel_tool_calls and not chat.required_tool
        functions = [*map(_read_function, named.values())]
        return cls(answer, written, functions, must_call, several, chat.unfinished is not None)


def _read_function(tool: Mapping[str, Any]) -> Function:
    fields = tool.get("function", tool)
    schema = fields.get("parameters") or {"properties": {}}
    is_strict = fields.get("strict") is True
    if isinstance(schema, dict):
        # JSON Schema allows members that it does not list, but a function would not take them.
        is_listed = "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf"}
        is_listed = is_listed and "$ref" not in schema and _lists_all_required(schema)
        schema = {"additionalProperties": not is_listed, **schema, "type": "object"}
        cause = schema_problem(schema, is_strict=is_strict)
        if cause and not is_strict:
            schema = without_unenforceable(schema)
            cause = schema_problem(schema, is_strict=False)
    else:
        cause = "its parameters must be an object"
    function = Function(fields["name"], {"type": "object"} if cause else schema, is_strict)
    if cause and is_strict:
        raise function.refusal(cause)
    return function


def _lists_all_required(schema: Mapping[str, Any]) -> bool:
    match schema:
        case {"properties": dict(listed), "required": list(required)}:
            return all(isinstance(name, str) and name in listed for name in required)
    return True
