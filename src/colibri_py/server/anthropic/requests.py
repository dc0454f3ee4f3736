"""Reading the requests of Anthropic's API, by turning them into OpenAI's shapes."""

from collections.abc import Iterable

from colibri_py.errors import InputError
from colibri_py.server.anthropic.replies import MessageReply
from colibri_py.server.body import Json, objects, optional, refuse_unsupported, required
from colibri_py.server.effort import read_template_variables, read_think
from colibri_py.server.served_model import ServedModel, sampling_options
from colibri_py.text.chat.content import data_text, part_text, refuse_media, without_billing_line
from colibri_py.text.chat.length import check_entries
from colibri_py.text.chat.request import ChatRequest

_UNSUPPORTED: dict[str, tuple[object, ...]] = {"mcp_servers": ([],), "container": ()}
_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


def read_message(body: Json, model: ServedModel) -> MessageReply:
    turns = optional(body, "messages", list) or []
    check_entries(len(turns) + len(optional(body, "tools", list) or []), model.context)
    chat = _chat(body)
    if turns[-1]["role"] == "assistant":
        raise InputError("continuing a last message of the assistant's is not supported")
    if turns[-1]["role"] == "user" and "tool" not in (m["role"] for m in chat.messages[-2:]):
        refuse_media(_blocks(turns[-1], "content"))
    options = sampling_options(body, model.context, stop=optional(body, "stop_sequences", list))
    choice = optional(body, "tool_choice", dict) or {}
    return MessageReply(
        model.chat(chat, options),
        model.name,
        streamed=bool(optional(body, "stream", bool)),
        single_call=bool(optional(choice, "disable_parallel_tool_use", bool)),
    )


def count_message_tokens(body: Json, model: ServedModel) -> int:
    return model.count_tokens(_chat(body))


def _chat(body: Json) -> ChatRequest:
    refuse_unsupported(body, _UNSUPPORTED)
    output = optional(body, "output_config", dict) or {}
    return ChatRequest(
        messages=_messages(body),
        tools=[_tool(tool) for tool in objects(body, "tools")],
        think=read_think(body, effort=optional(output, "effort", str)) or "off",
        tool_choice=_tool_choice(optional(body, "tool_choice", dict) or {"type": "auto"}),
        response_format=_response_format(body, output),
        template_variables=read_template_variables(body),
    )


def _messages(body: Json) -> list[Json]:
    turns = objects(body, "messages")
    if not turns:
        raise InputError("messages is missing or empty: a chat needs at least one")
    messages = _system_messages(_blocks(body, "system"))
    for index, turn in enumerate(turns):
        try:
            messages += _read_turn(turn)
        except InputError as error:
            raise InputError(f"messages[{index}]: {error}") from None
    return messages


def _read_turn(turn: Json) -> list[Json]:
    if turn.get("content") is None:
        raise InputError("content is missing")
    blocks = _blocks(turn, "content")
    match turn.get("role"):
        case "user":
            return _user_messages(blocks)
        case "assistant":
            return [_assistant_message(blocks)]
        case "system" | "developer":
            return _system_messages(blocks)
    raise InputError(f"role must be user or assistant, got {turn.get('role')!r}")


def _system_messages(blocks: list[Json]) -> list[Json]:
    text = _joined(without_billing_line(part_text(block)) for block in blocks)
    return [{"role": "system", "content": text}] if text else []


def _user_messages(blocks: list[Json]) -> list[Json]:
    messages = [_tool_message(block) for block in blocks if block.get("type") == "tool_result"]
    others = [block for block in blocks if block.get("type") != "tool_result"]
    if others or not messages:
        messages.append({"role": "user", "content": _text(others)})
    return messages


def _tool_message(block: Json) -> Json:
    try:
        text = _text(_blocks(block, "content"))
    except InputError:  # Some clients pass on whatever the tool returned.
        text = data_text(block["content"])
    return {
        "role": "tool",
        "tool_call_id": optional(block, "tool_use_id", str),
        "content": f"Error: {text}" if optional(block, "is_error", bool) else text,
    }


def _assistant_message(blocks: list[Json]) -> Json:
    texts, thoughts, calls = [], [], []
    for block in blocks:
        match block.get("type"):
            case "thinking":
                thoughts.append(optional(block, "thinking", str) or "")
            case "redacted_thinking":
                pass  # Only the model that wrote it could read it.
            case "tool_use":
                function = {"name": optional(block, "name", str), "arguments": block.get("input")}
                calls.append({"id": optional(block, "id", str), "function": function})
            case "text":
                texts.append(part_text(block))
            case _:  # such as a server tool's call and result
                texts.append(f"\n{part_text(block)}\n")
    message = {"role": "assistant", "content": "".join(texts), "tool_calls": calls}
    return {**message, "reasoning_content": "".join(thoughts)}


def _blocks(fields: Json, name: str) -> list[Json]:
    if isinstance(fields.get(name), str):
        return [{"type": "text", "text": fields[name]}]
    return objects(fields, name)


def _text(blocks: list[Json]) -> str:
    return _joined(map(part_text, blocks))


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise InputError(f"tools of type {tool['type']!r} are not supported, only custom ones")
    function: Json = {"name": required(tool, "name", str)}
    if description := optional(tool, "description", str):
        function["description"] = description
    function["parameters"] = required(tool, "input_schema", dict)
    return {"type": "function", "function": function}


def _tool_choice(choice: Json) -> str | Json:
    kind = optional(choice, "type", str)
    if kind not in _TOOL_CHOICES:
        raise InputError(f"tool_choice.type must be one of {', '.join(_TOOL_CHOICES)}")
    if kind == "tool":
        return {"function": {"name": required(choice, "name", str)}}
    return _TOOL_CHOICES[kind]


def _response_format(body: Json, output: Json) -> Json | None:
    wanted = optional(output, "format", dict) or optional(body, "output_format", dict)
    if not wanted:
        return None
    return {"type": "json_schema", "json_schema": {"schema": required(wanted, "schema", dict)}}
