"""Checks that the schemas of all the APIs share."""

from collections.abc import Mapping
from typing import Any

from pydantic import AfterValidator

from colibri_py.errors import InputError

_MAX_STOP_CHARACTERS = 10_000  # They stay in the queue, and are sought after every token.


def only_supported(
    fields: Mapping[str, Any], harmless_values: Mapping[str, tuple[object, ...]]
) -> Mapping[str, Any]:
    """Refuses a field that would change the answer, unless its value is one that does not."""
    for name, harmless in harmless_values.items():
        if fields.get(name) is not None and fields[name] not in harmless:
            raise InputError(f"{name} is not supported: leave it out")
    return fields


def _check_stop(stop: object) -> object:
    texts = stop if isinstance(stop, list) else [stop]
    if sum(len(text) for text in texts if isinstance(text, str)) > _MAX_STOP_CHARACTERS:
        raise InputError(f"it has more than {_MAX_STOP_CHARACTERS} characters in all")
    return stop


FewStopCharacters = AfterValidator(_check_stop)
