"""Where strings are written bare and all else as JSON, only a tool's schema tells 12 from "12"."""

from urllib.parse import unquote

_SCHEMA_TYPES: dict[type, set[str]] = {
    str: {"string"},
    int: {"integer", "number"},
    float: {"number"},
    bool: {"boolean"},
    type(None): {"null"},
    dict: {"object"},
    list: {"array"},
}


def admits(types: set[str], kind: type) -> bool:
    """Whether text that spells a JSON value of this kind means that value, and not a string."""
    return "string" not in types or bool(types & _SCHEMA_TYPES[kind])


def argument_names(parameters: object) -> list[str]:
    properties = _member(parameters, "properties")
    return list(properties) if isinstance(properties, dict) else []


def argument_types(parameters: object, key: str) -> set[str]:
    """The types that a function's schema names for an argument. Any schema may be malformed."""
    properties = _member(parameters, "properties")
    pending = [_member(properties, key) or _member(parameters, "additionalProperties")]
    followed: set[str] = set()
    types: set[str] = set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict):
            continue
        types.update(name for name in _listed(schema.get("type")) if isinstance(name, str))
        for keyword in ("enum", "const"):
            for value in _listed(schema[keyword]) if keyword in schema else []:
                types |= _SCHEMA_TYPES[type(value)]
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += _listed(schema.get(keyword))
        reference = schema.get("$ref")
        if isinstance(reference, str) and reference not in followed:
            followed.add(reference)
            pending.append(resolve(reference, parameters))
    return types


def resolve(reference: str, root: object) -> object:
    """Follow a reference inside the schema, such as `#/$defs/Unit`. Others lead to None."""
    document, *steps = reference.split("/")
    target = root if document == "#" else None
    for step in steps:
        target = _member(target, unquote(step).replace("~1", "/").replace("~0", "~"))
    return target


def _member(value: object, key: str) -> object:
    return value.get(key) if isinstance(value, dict) else None


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]
