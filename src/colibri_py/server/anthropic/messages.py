"""The messages of Anthropic's API, each of which turns into messages of OpenAI's.

Each turn and block is translated as soon as it is checked. A schema's instance takes twice the
memory of its translation, and a body may hold tens of thousands.
"""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainValidator

from colibri_py.server.body import Json
from colibri_py.text.chat.content import Thought, data_text, part_text, without_billing_line
from colibri_py.text.schema import Each, Schema, needed


def blocks_of(content: object) -> list[Any]:
    if not isinstance(content, str | list):
        raise needed("a string or a list of blocks")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def system_messages(texts: list[str]) -> list[Json]:
    text = _joined(map(without_billing_line, texts))
    return [{"role": "system", "content": text}] if text else []


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _shown(block: object) -> str:
    if not isinstance(block, dict):
        raise needed("an object")
    return part_text(block)


def _result_text(content: object) -> str:
    try:
        return _joined(map(_shown, blocks_of(content)))
    except ValueError:  # Some clients pass on whatever the tool returned.
        return data_text(content)


Texts = Annotated[Each[Annotated[str, PlainValidator(_shown)]], BeforeValidator(blocks_of)]


class _ToolResult(Schema):
    tool_use_id: str | None = None
    content: Annotated[str, PlainValidator(_result_text)] = ""
    is_error: bool = False

    def message(self) -> Json:
        text = f"Error: {self.content}" if self.is_error else self.content
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": text}


class _ToolUse(Schema):
    id: str | None = None
    name: str | None = None
    input: Any = None

    def call(self) -> Json:
        return {"id": self.id, "function": {"name": self.name, "arguments": self.input}}


class _Thinking(Schema):
    thinking: str = ""


def _user_block(block: object) -> str | Json:
    match block:
        case {"type": "tool_result"}:
            return _ToolResult.nested(block).message()
    return _shown(block)


def _assistant_block(block: object) -> str | Thought | Json:
    match block:
        case {"type": "thinking"}:
            return Thought(_Thinking.nested(block).thinking)
        case {"type": "redacted_thinking"}:
            return ""  # Only the model that wrote it could read it.
        case {"type": "tool_use"}:
            return _ToolUse.nested(block).call()
        case {"type": "text"}:
            return _shown(block)
    return f"\n{_shown(block)}\n"  # such as a server tool's call and result


_UserBlock = Annotated[str | Json, PlainValidator(_user_block)]
_AssistantBlock = Annotated[str | Thought | Json, PlainValidator(_assistant_block)]


class _User(Schema):
    role: Literal["user", "assistant"]  # This schema also gets the turns of no known role.
    content: Annotated[Each[_UserBlock], BeforeValidator(blocks_of)]

    def messages(self) -> list[Json]:
        messages = [block for block in self.content if isinstance(block, dict)]
        texts = [block for block in self.content if isinstance(block, str)]
        if texts or not messages:
            messages.append({"role": "user", "content": _joined(texts)})
        return messages


class _Assistant(Schema):
    content: Annotated[Each[_AssistantBlock], BeforeValidator(blocks_of)]

    def messages(self) -> list[Json]:
        blocks = self.content
        message = {
            "role": "assistant",
            "content": "".join(block for block in blocks if isinstance(block, str)),
            "reasoning_content": "".join(b.text for b in blocks if isinstance(b, Thought)),
            "tool_calls": [block for block in blocks if isinstance(block, dict)],
        }
        return [message]


class _System(Schema):
    content: Texts


def _translated(turn: object) -> list[Json]:
    match turn:
        case {"role": "assistant"}:
            return _Assistant.nested(turn).messages()
        case {"role": "system" | "developer"}:
            return system_messages(_System.nested(turn).content)
    return _User.nested(turn).messages()


Turn = Annotated[list[Json], PlainValidator(_translated)]
