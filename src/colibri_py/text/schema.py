"""The base of the schemas that check what comes from outside, and the wording of their errors.

pydantic is slow to import, so nothing imports this module until it has something to check.
"""

import threading
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, FailFast, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from colibri_py.errors import InputError
from colibri_py.text.json_text import described

_T = TypeVar("_T")
Each = Annotated[list[_T], FailFast()]  # A plain list would hold an error for each bad entry.

_NEEDS = {
    "bool_type": "true or false",
    "dict_type": "an object",
    "list_type": "a list",
    "literal_error": "one of {expected}",
    "model_type": "an object",
    "needed": "{what}",
    "string_type": "a string",
    "string_unicode": "valid Unicode",
}
_LONGEST_KEY = 40  # characters of it in an error
_BUILDING = threading.Lock()  # Two threads must not build one schema at once.


class Schema(BaseModel):
    """Types are strict, unknown fields are ignored, and null is the same as leaving a field out."""

    model_config = ConfigDict(strict=True, defer_build=True)

    @classmethod
    def read(cls, value: object, where: str = "") -> Self:
        """Raises an `InputError` that names the wrong field by its path from `where`."""
        try:
            return cls.nested(value)
        except ValidationError as error:
            raise _input_error(error, where) from None
        except RecursionError:
            raise InputError(f"{where or 'the request'} is nested too deeply") from None

    @classmethod
    def nested(cls, value: object) -> Self:
        """`read` for a validator of another schema, which knows the path."""
        with _BUILDING:
            cls.model_rebuild()  # which does nothing after the first time
        return cls.model_validate(value)

    @classmethod
    def prepare(cls, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        """Where a schema resolves other spellings, or refuses a mix of fields."""
        return fields

    @model_validator(mode="before")
    @classmethod
    def _as_json(cls, fields: object) -> object:
        """Python's callers may pass any mapping for an object, and a tuple for a list."""
        if not isinstance(fields, dict | Mapping):
            return fields
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in cls.prepare(fields).items()
            if value is not None
        }


def needed(what: str) -> PydanticCustomError:
    """For a validator to raise. It reads "PATH must be `what`, got ..."."""
    return PydanticCustomError("needed", "{what}", {"what": what})


def _input_error(error: ValidationError, where: str) -> InputError:
    first = error.errors(include_url=False)[0]
    kind, details = first["type"], first.get("ctx", {})
    steps = (f"[{s}]" if isinstance(s, int) else f".{s[:_LONGEST_KEY]}" for s in first["loc"])
    path = (where + "".join(steps)).removeprefix(".")
    if kind == "missing":
        return InputError(f"{path} is missing")
    if kind in _NEEDS:
        need = _NEEDS[kind].format_map(details)
        return InputError(f"{path} must be {need}, got {described(first['input'])}")
    cause = str(details.get("error", first["msg"]))
    return InputError(f"{path}: {cause}" if path else cause)
