"""Reading the requests of Anthropic's API, by turning them into OpenAI's shapes."""

from colibri_py.errors import InputError
from colibri_py.server.anthropic_replies import MessageReply
from colibri_py.server.body import Json, objects, optional, refuse_unsupported, required
from colibri_py.server.served_model import (
    ServedModel,
    decoding_options,
    only_tool,
    think_of_effort,
)
from colibri_py.text.chat import ChatRequest, Think

_UNSUPPORTED: dict[str, tuple[object, ...]] = {"mcp_servers": ([],), "container": ()}
_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


def read_message(body: Json, model: ServedModel) -> MessageReply:
    refuse_unsupported(body, _UNSUPPORTED)
    stop = optional(body, "stop_sequences", list)
    options = decoding_options(body, max_tokens=body.get("max_tokens"), stop=stop)
    choice = optional(body, "tool_choice", dict) or {"type": "auto"}
    output = optional(body, "output_config", dict) or {}
    chat = ChatRequest(
        messages=_messages(body),
        tools=_tools(body, choice),
        think=_think(body, output),
        tool_choice=_tool_choice(choice),
        response_format=_response_format(body, output),
    )
    return MessageReply(
        model.chat(chat, options),
        model.name,
        streamed=bool(optional(body, "stream", bool)),
        single_call=bool(optional(choice, "disable_parallel_tool_use", bool)),
    )


def count_message_tokens(body: Json, model: ServedModel) -> int:
    return len(read_message(body, model).stream.prompt_ids)


def _messages(body: Json) -> list[Json]:
    turns = objects(body, "messages")
    if not turns:
        raise InputError("messages is missing or empty: a chat needs at least one")
    if turns[-1].get("role") == "assistant":
        raise InputError("continuing a last message of the assistant's is not supported")
    system = _text(_blocks(body, "system"))
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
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
            return [{"role": "system", "content": _text(blocks)}]
    raise InputError(f"role must be user or assistant, got {turn.get('role')!r}")


def _user_messages(blocks: list[Json]) -> list[Json]:
    messages = [_tool_message(block) for block in blocks if block.get("type") == "tool_result"]
    others = [block for block in blocks if block.get("type") != "tool_result"]
    if others or not messages:
        messages.append({"role": "user", "content": _text(others)})
    return messages


def _tool_message(block: Json) -> Json:
    text = _text(_blocks(block, "content"))
    return {
        "role": "tool",
        "tool_call_id": required(block, "tool_use_id", str),
        "content": f"Error: {text}" if optional(block, "is_error", bool) else text,
    }


def _assistant_message(blocks: list[Json]) -> Json:
    text, reasoning, calls = "", "", []
    for block in blocks:
        match block.get("type"):
            case "thinking":
                reasoning += required(block, "thinking", str)
            case "redacted_thinking":
                pass  # Only the model that wrote it could read it.
            case "tool_use":
                name, arguments = required(block, "name", str), required(block, "input", dict)
                function = {"name": name, "arguments": arguments}
                calls.append({"id": required(block, "id", str), "function": function})
            case _:
                text += _text([block])
    message = {"role": "assistant", "content": text, "reasoning_content": reasoning}
    return {**message, "tool_calls": calls}


def _blocks(fields: Json, name: str) -> list[Json]:
    if isinstance(fields.get(name), str):
        return [{"type": "text", "text": fields[name]}]
    return objects(fields, name)


def _text(blocks: list[Json]) -> str:
    for block in blocks:
        if block.get("type") != "text":
            raise InputError(
                f"a block has type {block.get('type')!r}: only text is supported here, "
                "not images or documents"
            )
    return "\n\n".join(required(block, "text", str) for block in blocks)


def _tools(body: Json, choice: Json) -> list[Json]:
    tools = [_tool(tool) for tool in objects(body, "tools")]
    if choice.get("type") == "tool":
        return only_tool(tools, required(choice, "name", str))
    return tools


def _tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise InputError(f"tools of type {tool['type']!r} are not supported, only custom ones")
    function: Json = {"name": required(tool, "name", str)}
    if description := optional(tool, "description", str):
        function["description"] = description
    function["parameters"] = required(tool, "input_schema", dict)
    return {"type": "function", "function": function}


def _tool_choice(choice: Json) -> str:
    kind = optional(choice, "type", str)
    if kind not in _TOOL_CHOICES:
        raise InputError(f"tool_choice.type must be one of {', '.join(_TOOL_CHOICES)}")
    return _TOOL_CHOICES[kind]


def _think(body: Json, output: Json) -> Think:
    thinking = optional(body, "thinking", dict)
    if not thinking or thinking.get("type") == "disabled":
        return "off"
    return think_of_effort(optional(output, "effort", str) or "max")


def _response_format(body: Json, output: Json) -> Json | None:
    wanted = optional(output, "format", dict) or optional(body, "output_format", dict)
    if not wanted:
        return None
    return {"type": "json_schema", "json_schema": {"schema": required(wanted, "schema", dict)}}
