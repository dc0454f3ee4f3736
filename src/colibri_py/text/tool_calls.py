"""Reads the tool calls that models with a chat template write, in JSON or in GLM's tags."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from colibri_py.text.json_text import is_writable, parse_object, scan_members, to_json
from colibri_py.text.reply import ToolCall
from colibri_py.text.tokenizer import Tokenizer, decode
from colibri_py.text.tool_schemas import argument_types, read_bare_value

ARGUMENT_TAGS = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_NAME = re.compile(r"[\w.:/-]+")


def read_json_calls(text: str) -> tuple[ToolCall, ...]:
    """The complete calls in a JSON list that may be cut off. A call without a list counts too."""
    if text.lstrip().startswith("["):
        entries = [entry for entry, _ in scan_members(text)]
    else:
        entries = [parse_object(text)]
    return tuple(call for entry in entries if (call := _read_json_call(entry)))


def read_tagged_calls(
    ids: Sequence[int], tokenizer: Tokenizer, tools: Sequence[Mapping[str, Any]]
) -> tuple[ToolCall, ...]:
    """What stood between `<tool_call>` and `</tool_call>`; nothing if it is not well formed."""
    head, *fields = _split_at_argument_tags(ids, tokenizer)
    name = head.strip()
    if name.startswith(("{", "[")):
        return read_json_calls(decode(tokenizer, ids))

    functions = [tool.get("function", tool) for tool in tools]
    parameters = {function["name"]: function.get("parameters") for function in functions}
    if name not in parameters and not _NAME.fullmatch(name):
        return ()
    keys, values, gaps = fields[0::4], fields[2::4], fields[1::2]
    if len(fields) % len(ARGUMENT_TAGS) or "".join(gaps).strip():
        return ()
    arguments = {
        key: read_bare_value(value, argument_types(parameters.get(name), key))
        for key, value in zip(map(str.strip, keys), values, strict=True)
    }
    return (ToolCall(name, to_json(arguments)),)


def _split_at_argument_tags(ids: Sequence[int], tokenizer: Tokenizer) -> list[str]:
    """The name, then key, gap, value and gap for each argument. A tag out of turn is text."""
    tags = [tokenizer.control_ids.get(tag) for tag in ARGUMENT_TAGS]
    fields: list[list[int]] = [[]]
    for token in ids:
        if token == tags[(len(fields) - 1) % len(tags)]:
            fields.append([])
        else:
            fields[-1].append(token)
    return [decode(tokenizer, field) for field in fields]


def _read_json_call(entry: object) -> ToolCall | None:
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
        return None
    arguments = entry.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_object(arguments)
    if not isinstance(arguments, dict) or not is_writable([entry["name"], arguments]):
        return None
    return ToolCall(entry["name"], to_json(arguments))
