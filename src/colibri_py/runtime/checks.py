"""Checks of the values passed to operations. Each raises an `InputError` that names the value."""

from collections.abc import Hashable, Sequence
from numbers import Integral

from colibri_py.errors import InputError


def check_integer(name: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, got {value!r}")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if not isinstance(value, Hashable) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, got {value!r}")
