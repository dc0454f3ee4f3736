"""Files of JSON that the user names on the command line, in the encodings that stdin may have."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import click

from colibri_py.cli.stdin import as_text
from colibri_py.errors import InputError
from colibri_py.files import expand_folder

MOST_CHARACTERS = 100_000_000  # of one JSON value: far beyond any context
_UNDECODED = re.compile(r"[\x00\ud800-\udfff]")  # UTF-16 without its mark is full of zeros
_ENCODINGS = "UTF-8, or UTF-16 with a byte order mark"


def read_schema(ctx: click.Context, option: click.Parameter, name: str | None) -> Any:
    """The `response_format` for the JSON Schema in the file `name`."""
    if name is None:
        return None
    from colibri_py.text.enforce.grammar import schema_problem
    from colibri_py.text.json_text import is_writable

    try:
        with expand_folder(name).open("rb", buffering=0) as file:
            schema = parse_object(as_text(file, "surrogateescape").read(MOST_CHARACTERS + 1))
        if not is_writable(schema):
            raise InputError("it holds a number too large or a character that is not Unicode")
        schema = _unwrapped(schema)
        if cause := schema_problem(schema):
            raise InputError(f"it cannot be enforced: {cause}")
    except OSError as error:
        raise click.BadParameter(f"{name} cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise click.BadParameter(f"{name}: it is not {_ENCODINGS}") from None
    except InputError as error:
        raise click.BadParameter(f"{name}: {error}") from None
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def _unwrapped(content: dict[str, Any]) -> dict[str, Any]:
    """The schema in OpenAI's wrappers. Read as a schema itself, a wrapper would allow anything."""
    for key in "json_schema", "schema":  # Neither is a keyword of JSON Schema.
        if key in content:
            if not isinstance(content[key], dict):
                raise InputError(f"its {key} must be an object")
            content = content[key]
            if key == "json_schema" and "schema" not in content:
                raise InputError("its json_schema must hold a schema")
    return content


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, numbered from 1."""
    with path.open("rb", buffering=0) as file:
        text, number = as_text(file, "surrogateescape"), 0
        try:
            while line := text.readline(MOST_CHARACTERS + 1):
                number += 1
                if line.strip():
                    yield number, line.rstrip("\r\n")
        except UnicodeError:
            raise InputError(f"{path} is not {_ENCODINGS}") from None


def parse_object(text: str) -> dict[str, Any]:
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"it has more than {MOST_CHARACTERS:,} characters")
    if _UNDECODED.search(text):
        raise InputError(f"it is not {_ENCODINGS}")
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, " * ("\n" in text) + f"column {error.colno}"
        raise InputError(f"it is not valid JSON: {error.msg} ({place})") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError("it must be a JSON object")
    return value


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")
