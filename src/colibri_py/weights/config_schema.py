"""What schemas of a config.json are made of, and the wording of their errors."""

import json
import math
import threading
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails

from colibri_py.errors import CheckpointError
from colibri_py.weights.config import MOST_SIZE, Config, wrong_value

_T = TypeVar("_T")
_BUILDING = threading.Lock()  # Two threads must not build one schema at once.
_REASONS = {
    "bool_type": "need true or false",
    "finite_number": "need a finite number",
    "float_type": "need a finite number",
    "greater_than": "need a positive number",
    "greater_than_equal": "need an integer of at least {ge}",
    "int_type": "need an integer",
    "less_than_equal": "the limit is {le:,}",
    "list_type": "need a list",
    "missing": "the model needs it",
    "model_type": "need an object",
    "string_type": "need a string",
    "too_long": "the limit is {max_length:,} items",
    "value_error": "{error}",
}

# Some tools write 8 as 8.0.
_WHOLE = BeforeValidator(lambda v: int(v) if isinstance(v, float) and v.is_integer() else v)
EMPTY_IS_ABSENT = BeforeValidator(lambda value: value or None)

Integer = Annotated[int, _WHOLE]
Size = Annotated[int, Field(ge=1, le=MOST_SIZE), _WHOLE]
Count = Annotated[int, Field(ge=0, le=MOST_SIZE), _WHOLE]
# Planning takes time for each layer and expert. A context costs nothing until it is used.
LayerCount = Annotated[int, Field(ge=1, le=512), _WHOLE]
ExpertCount = Annotated[int, Field(ge=1, le=8192), _WHOLE]
Positions = Annotated[int, Field(ge=1, le=2**31 - 1), _WHOLE]
Positive = Annotated[float, Field(gt=0)]
Items = Annotated[list[_T], Field(max_length=4096, fail_fast=True)]
# A string counts as the list of its letters.
Kinds = Annotated[Items[str], BeforeValidator(lambda v: list(v) if isinstance(v, str) else v)]


def _or_infinity(infinity: float) -> WrapValidator:
    """JSON has no infinity, so transformers writes one as an object."""

    def check(value: object, as_finite: ValidatorFunctionWrapHandler) -> object:
        is_infinite = value in (infinity, {"__float__": json.dumps(infinity)})
        return infinity if is_infinite else as_finite(value)

    return WrapValidator(check)


UpperBound = Annotated[float, _or_infinity(math.inf)]
LowerBound = Annotated[float, _or_infinity(-math.inf)]


def spelled(*keys: str) -> Any:
    """A field's names in the file, of which the first that is there counts."""
    return Field(validation_alias=AliasChoices(*keys))


def only(*supported: object, reason: str = "") -> AfterValidator:
    """For a key whose other values ask for mathematics that we do not have."""

    def check(value: object) -> object:
        if value not in supported:
            raise ValueError(reason or f"only {supported[0]} is supported")
        return value

    return AfterValidator(check)


class Section(BaseModel):
    """An object in the file. Types are strict, and unknown keys and nulls are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def prepare(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Where a schema looks at its keys as they are written."""
        return values

    @model_validator(mode="before")
    @classmethod
    def _prepared(cls, values: object) -> object:
        if not isinstance(values, dict):
            return values
        return cls.prepare({key: value for key, value in values.items() if value is not None})


class ConfigSchema(Section):
    """The keys that someone reads from a whole file. Errors name the file, a key and its value."""

    _file: Config

    @classmethod
    def of(cls, file: Config) -> Self:
        with _BUILDING:
            cls.model_rebuild()  # which does nothing after the first time
        try:
            config = cls.model_validate(file.values)
        except ValidationError as error:
            raise _refusal(file, error.errors(include_url=False)[0]) from None
        config._file = file
        return config

    def refuse(self, field: str, reason: str) -> CheckpointError:
        """An error, for the caller to raise, about a field that does not go with the others."""
        name, _, inner = field.partition(".")
        value = getattr(self, name)
        alias = type(self).model_fields[name].validation_alias
        keys = list(map(str, alias.choices)) if isinstance(alias, AliasChoices) else [name]
        key = next(filter(self._file.has, keys), keys[0])
        if inner:
            return wrong_value(self._file.path, f"{key}.{inner}", getattr(value, inner), reason)
        return wrong_value(self._file.path, key, self._file.values.get(key, value), reason)


def _refusal(file: Config, error: ErrorDetails) -> CheckpointError:
    key = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])
    reason = error["msg"]
    if error["type"] in _REASONS:
        reason = _REASONS[error["type"]].format_map(error.get("ctx", {}))
    value = None if error["type"] == "missing" else error["input"]
    return wrong_value(file.path, key.removeprefix("."), value, reason)
