"""Checks of the values that callers pass. Each raises an `InputError` that names the value."""

import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from numbers import Integral, Real

from colibri_py.errors import InputError


def check_integer(name: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, got {value!r}")


def check_number(name: str, value: object, maximum: float = math.inf) -> None:
    """Require a finite number from 0 to `maximum`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):  # an integer beyond all floats
            if math.isfinite(value) and 0 <= float(value) <= maximum:
                return
    wanted = "a finite number of at least 0" if maximum == math.inf else f"from 0 to {maximum:,.0f}"
    raise InputError(f"{name} must be {wanted}, got {value!r}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, got {value!r}")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if not isinstance(value, Hashable) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, got {value!r}")
