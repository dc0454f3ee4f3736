"""Parsing a request's body as JSON, within limits that pydantic's parser does not have."""

import json
import re
from typing import Any, NoReturn

from colibri_py.errors import ContextError, InputError
from colibri_py.server.errors import ApiError

Json = dict[str, Any]

# Beside a context's worth of token ids. Three bytes of JSON can make a value of a hundred.
_MAX_VALUES = 250_000
_PROMPT_OF_IDS = re.compile(rb'"prompt"\s*+:\s*+\[[\[\s]*+[\d,\s]*+\]')
_MAX_DEPTH = 100  # far above any schema, and far below Python's limit on recursion
_MAX_DIGITS = 100  # so that every integer converts to a float


def parse_body(body: bytearray, context: int) -> Json:
    _check_values(body, context)
    too_deep = f"the body is nested more than {_MAX_DEPTH} levels deep"
    try:
        text = body.decode("utf-8-sig", "surrogatepass")
        value = json.loads(text, parse_constant=_refuse_constant, parse_int=_parse_integer)
    except RecursionError:
        raise InputError(too_deep) from None
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError("the body must be a JSON object")
    if _is_too_deep(value):
        raise InputError(too_deep)
    return value


def _check_values(body: bytearray, context: int) -> None:
    """Refuse a body of too many values before any is made."""
    most = _MAX_VALUES + context
    if not _has_more_values(body, most):
        return
    ids = _PROMPT_OF_IDS.search(body)
    least_tokens = body.count(b",", *ids.span()) + 1 if ids else body.count(b'"role"')
    if least_tokens > context:
        raise ContextError(least_tokens, context, is_exact=ids is not None)
    raise ApiError(413, f"the body holds more than {most} JSON keys and values")


def _has_more_values(body: bytearray, most: int) -> bool:
    def openings(text: bytes | bytearray) -> int:
        """One of these marks comes before each key and each value."""
        return sum(map(text.count, b"[{,:"))

    if openings(body) <= most:
        return False
    unescaped = bytes(body).replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 2 * most:
        return True
    return openings(b"".join(unescaped.split(b'"')[::2])) > most  # what is outside strings


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _parse_integer(digits: str) -> int:
    if len(digits) > _MAX_DIGITS:
        raise ValueError(f"an integer has more than {_MAX_DIGITS} digits")
    return int(digits)


def _is_too_deep(root: Json) -> bool:
    level: list[Any] = [root]
    for _ in range(_MAX_DEPTH):
        below: list[Any] = []
        for parent in level:
            children = parent.values() if isinstance(parent, dict) else parent
            below.extend(child for child in children if isinstance(child, dict | list))
        level = below
    return bool(level)
