"""What stands between a caller and every public function: checks of plain values, and a lock."""

import functools
import inspect
import os
import threading
from collections.abc import Callable
from numbers import Integral, Real
from typing import ParamSpec, TypeVar

import numpy as np

from colibri_py.errors import ComputeError, InputError

P = ParamSpec("P")
R = TypeVar("R")

_INTEGER_LIMIT = 2**31  # the narrowest integer that native code takes

# A backend's threads and scratch memory serve one program at a time. The lock goes by process id,
# since a forked child may inherit its parent's from a thread that will never release it.
_turns: dict[int, threading.RLock] = {}


def as_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputError(f"{name} must be a number, got {type(value).__name__}")
    try:
        return float(value)
    except OverflowError:
        raise InputError(f"{name} is too large for a float") from None


def _as_integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(f"{name} must be an integer, got {type(value).__name__}")
    if abs(int(value)) >= _INTEGER_LIMIT:
        raise InputError(f"{name} must be an integer between -2^31 and 2^31")
    return int(value)


def _as_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, got {type(value).__name__}")
    return bool(value)


def _as_name(name: str, value: object) -> str:
    if not isinstance(value, str) or not value.isascii():
        raise InputError(f"{name} must be a name in ASCII, got {value!r}")
    return value


_CONVERTERS = {float: as_number, int: _as_integer, bool: _as_flag, str: _as_name}


def _converted(parameter: inspect.Parameter, value: object) -> object:
    for kind, convert in _CONVERTERS.items():
        if parameter.annotation is kind:
            return convert(parameter.name, value)
        if value is not None and parameter.annotation == kind | None:
            return convert(parameter.name, value)
    return value


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Holds numbers, flags and names to their annotations, and reports a lack of memory."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            bound.arguments[name] = _converted(signature.parameters[name], value)
        try:
            return function(*bound.args, **bound.kwargs)
        except MemoryError as error:
            raise ComputeError(f"[{function.__qualname__}] out of memory: {error}") from None

    return call


def operation(function: Callable[P, R]) -> Callable[P, R]:
    """As `checked`, for a function that uses a backend. Threads take turns at these."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with _turns.setdefault(os.getpid(), threading.RLock()):
            return function(*args, **kwargs)

    return checked(call)
