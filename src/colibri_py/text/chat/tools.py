"""The tools that a request declares. Each reaches the prompt whole, so only its name is checked."""

import json
from typing import Any

from colibri_py.errors import InputError
from colibri_py.text.chat.content import strict_json
from colibri_py.text.chat.length import Gauge
from colibri_py.text.json_text import described

# Some clients write an object's keys in another order each time. This is the order in which people
# usually write them, and so the one that models have seen most.
_USUAL_KEYS = (
    *("type", "function", "name", "description", "parameters"),
    *("enum", "items", "properties", "required"),
)
_RANKS = {key: rank for rank, key in enumerate(_USUAL_KEYS)}


def read_tools(entries: object, where: str, gauge: Gauge | None = None) -> list[dict[str, Any]]:
    if entries is None:
        return []
    if not isinstance(entries, list | tuple):
        raise InputError(f"{where} must be a list, got {described(entries)}")
    if gauge:
        gauge.add_entries(len(entries))
    return [_read_tool(entry, f"{where}[{index}]", gauge) for index, entry in enumerate(entries)]


def _read_tool(entry: object, where: str, gauge: Gauge | None) -> dict[str, Any]:
    text = strict_json(entry, where)
    if gauge:
        gauge.add_text(text)
    tool = json.loads(text, object_hook=_in_usual_order)
    if not isinstance(tool, dict):
        raise InputError(f"{where} must be an object, got {described(entry)}")
    match tool.get("function", tool):  # with or without OpenAI's wrapper around it
        case {"name": str(name)} as function if name:
            for fields in (tool, function):
                fields.pop("cache_control", None)  # which clients move from request to request
            return tool
    raise InputError(f"{where} has no function name")


def _in_usual_order(fields: dict[str, Any]) -> dict[str, Any]:
    """An `object_hook` for JSON. Required arguments come first, as their list has them."""
    ordered = _sorted(fields, _RANKS)
    if isinstance(properties := fields.get("properties"), dict):
        required = fields.get("required")
        names = enumerate(required if isinstance(required, list) else [])
        ranks = {name: rank for rank, name in names if isinstance(name, str)}
        ordered["properties"] = _sorted(properties, ranks)
    return ordered


def _sorted(fields: dict[str, Any], ranks: dict[str, int]) -> dict[str, Any]:
    keys = sorted(fields, key=lambda key: (key not in ranks, ranks.get(key, 0), key))
    return {key: fields[key] for key in keys}
