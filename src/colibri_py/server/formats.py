"""The form that a request wants its answer in, in the spellings of the usual local servers."""

import json
import re
from collections.abc import Callable

from colibri_py.errors import InputError
from colibri_py.server.body import Json
from colibri_py.server.fields import only_supported
from colibri_py.text.json_text import described

_REGEX_MARKS = re.compile(r"[\\.+*?()|\[\]{}^$]")
_UNSUPPORTED_OUTPUTS: dict[str, tuple[object, ...]] = {
    "structural_tag": (),
    "whitespace_pattern": (),
    "disable_any_whitespace": (False,),
    "disable_additional_properties": (False,),
}


def wanted_format(body: Json, own: Json | None, own_name: str) -> Json | None:
    """As a `response_format`. `own` is what the API's own field, `own_name`, asks for."""
    outputs = body.get("structured_outputs") or {}
    if not isinstance(outputs, dict):
        raise InputError(f"structured_outputs must be an object, got {described(outputs)}")
    only_supported(outputs, _UNSUPPORTED_OUTPUTS, "structured_outputs.")
    given = body | {f"structured_outputs.{key}": value for key, value in outputs.items()}
    formats = {
        name: read(given[name], name)
        for name, read in _READERS.items()
        if given.get(name) not in (None, "", False)
    }
    if own and own.get("type") != "text":
        formats[own_name] = own
        if own.get("type") in ("json_object", "json_schema") and own.get("schema") is not None:
            formats[own_name] = _schema(own["schema"], f"{own_name}.schema")  # llama.cpp's place
    if len(formats) > 1:
        raise InputError(f"{' and '.join(formats)} each set the answer's format: give only one")
    return next(iter(formats.values()), None)


def _schema(value: object, name: str) -> Json:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{name} must be a JSON schema, got {described(value)}")
    return {"type": "json_schema", "json_schema": {"schema": value}}


def _any_object(value: object, name: str) -> Json:
    if value is not True:
        raise InputError(f"{name} must be true or false, got {described(value)}")
    return {"type": "json_object"}


def _regex(value: object, name: str) -> Json:
    return {"type": "regex", "pattern": _text(value, name)}


def _grammar(value: object, name: str) -> Json:
    return {"type": "grammar", "grammar": _text(value, name)}


def _choice(value: object, name: str) -> Json:
    if not isinstance(value, list) or not value:
        raise InputError(f"{name} must be a list of one or more strings, got {described(value)}")
    texts = (_text(each, f"{name}[{index}]") for index, each in enumerate(value))
    return _regex("|".join(_REGEX_MARKS.sub(r"\\\g<0>", text) for text in texts), name)


def _text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be a string, got {described(value)}")
    return value


_VLLM_READERS = {"json": _schema, "regex": _regex, "choice": _choice, "grammar": _grammar}
_READERS: dict[str, Callable[[object, str], Json]] = {
    # llama.cpp's, and then SGLang's
    "json_schema": _schema,
    "grammar": _grammar,
    "regex": _regex,
    "ebnf": _grammar,
    **{f"guided_{key}": read for key, read in _VLLM_READERS.items()},
    **{f"structured_outputs.{key}": read for key, read in _VLLM_READERS.items()},
    "structured_outputs.json_object": _any_object,
}
