"""JSON inside prompts and replies, where broken text is expected and is no error."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

_QUOTED = 40  # characters of a wrong string that an error repeats


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)
_PUNCTUATION = re.compile(r"[\s,:]*")


def to_json(value: object) -> str:
    """JSON as models write it: a space after `,` and `:`, and no escapes beyond ASCII."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def is_json(text: str) -> bool:
    try:
        _DECODER.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def is_writable(value: object) -> bool:
    """JSON can spell what nobody can use: 1e999, or a lone surrogate."""
    try:
        to_json(value).encode()
    except (ValueError, RecursionError):
        return False
    return True


def parse_object(text: str) -> dict[str, Any] | None:
    """The object that `text` spells, or None if it is anything else."""
    value = _DECODER.decode(text) if is_json(text) else None
    return value if isinstance(value, dict) else None


def parse_usable_object(text: str) -> dict[str, Any] | None:
    """`parse_object`, and None too for an object that cannot be written again."""
    value = parse_object(text)
    return value if is_writable(value) else None


def scan_members(text: str) -> Iterator[tuple[Any, str]]:
    """Yield each value inside an array or object with its spelling, for as long as they parse.

    An object gives keys and values in turn.
    """
    end = len(text) - len(text.lstrip()) + 1  # just after the opening bracket
    while gap := _PUNCTUATION.match(text, end):
        try:
            value, end = _DECODER.raw_decode(text, gap.end())
        except (ValueError, RecursionError):
            return
        yield value, text[gap.end() : end]


def described(value: object) -> str:
    """A wrong value, for an error: the start of a string, or else its type. It may be huge."""
    if isinstance(value, str):
        return repr(value[:_QUOTED]) + "..." * (len(value) > _QUOTED)
    return "nothing" if value is None else type(value).__name__
