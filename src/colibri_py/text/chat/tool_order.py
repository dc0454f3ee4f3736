"""One order for the keys of a tool's description, which stands at the start of a prompt.

Some clients write an object's keys in another order each time. This is the order in which people
usually write them, and so the one that models have seen most.
"""

from typing import Any

_USUAL_KEYS = (
    *("type", "function", "name", "description", "parameters"),
    *("enum", "items", "properties", "required"),
)
_RANKS = {key: rank for rank, key in enumerate(_USUAL_KEYS)}


def in_usual_order(fields: dict[str, Any]) -> dict[str, Any]:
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
