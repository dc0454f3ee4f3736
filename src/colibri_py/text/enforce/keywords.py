"""Finds single keywords in a JSON Schema, which are not to be confused with names or with data."""

from collections.abc import Iterator
from typing import Any

_MOST_EXACT = 2**53  # llguidance reads numbers as doubles.
_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


def subschemas(schema: object) -> Iterator[dict[str, Any]]:
    """The schema and all those within it. The caller may change each as it comes."""
    pending = [schema]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            yield value
            for keyword, member in value.items():
                if keyword in _BY_NAME and isinstance(member, dict):
                    pending += member.values()
                elif keyword not in _DATA:
                    pending.append(member)


def rounding_problem(schema: object) -> str:
    """Names a keyword whose value would be written rounded, or nothing."""
    for part in subschemas(schema):
        for keyword in "const", "enum":
            if _has_large_integer(part.get(keyword)):
                return f"{keyword} holds an integer beyond 2**53: use a string"
    return ""


def _has_large_integer(data: object) -> bool:
    pending = [data]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and abs(value) > _MOST_EXACT:
            return True
    return False
