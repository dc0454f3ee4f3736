"""Reading a request's body, within limits, and the fields in it."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from starlette.requests import ClientDisconnect, Request

from colibri_py.errors import InputError
from colibri_py.server.errors import ApiError
from colibri_py.server.options import MEGABYTE

Json = dict[str, Any]
T = TypeVar("T")

CLIENT_LEFT = 499  # nginx's status for it. Only the metrics see it.
_MAX_DEPTH = 100  # far above any schema, and far below Python's limit on recursion
_MAX_DIGITS = 100  # so that every integer converts to a float
_TYPE_NAMES = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


async def read_body(request: Request, max_megabytes: int) -> bytearray:
    limit = max_megabytes * MEGABYTE
    too_large = f"the body is larger than the limit of {max_megabytes} MB"
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(413, too_large)
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise ApiError(413, too_large)
    except ClientDisconnect:
        raise ApiError(CLIENT_LEFT, "the client left") from None
    return body


def parse_body(body: bytearray) -> Json:
    too_deep = f"the body is nested more than {_MAX_DEPTH} levels deep"
    try:
        value = json.loads(body, parse_constant=_refuse_constant, parse_int=_parse_integer)
    except RecursionError:
        raise InputError(too_deep) from None
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError("the body must be a JSON object")
    if _is_too_deep(value):
        raise InputError(too_deep)
    return value


def optional(fields: Json, name: str, kind: type[T]) -> T | None:
    value = fields.get(name)
    if value is None or isinstance(value, kind):
        return value
    raise InputError(f"{name} must be {_TYPE_NAMES[kind]}")


def required(fields: Json, name: str, kind: type[T]) -> T:
    value = optional(fields, name, kind)
    if value is None:
        raise InputError(f"{name} is missing")
    return value


def objects(fields: Json, name: str) -> list[Json]:
    """A list of objects, which is empty if the field is missing."""
    entries = optional(fields, name, list) or []
    if not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{name} must be a list of objects")
    return entries


def refuse_unsupported(fields: Json, harmless_values: Mapping[str, tuple[object, ...]]) -> None:
    for name, harmless in harmless_values.items():
        if fields.get(name) is not None and fields[name] not in harmless:
            raise InputError(f"{name} is not supported: leave it out")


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
