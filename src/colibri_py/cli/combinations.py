"""Refusing options that would have no effect. A variable is only a default, and is let pass."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import click
from click.core import ParameterSource

from colibri_py.errors import InputError


def is_given(name: str) -> bool:
    """Whether the option that fills this parameter is on the command line."""
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


def flag(name: str) -> str:
    options = {option.name: option for option in click.get_current_context().command.params}
    return next(spelling for spelling in options[name].opts if spelling.startswith("--"))


def refuse_given(names: Iterable[str], reason: str) -> None:
    """`reason` ends a sentence that starts with the option."""
    for name in names:
        if is_given(name):
            raise click.UsageError(f"{flag(name)} {reason}")


@contextmanager
def as_usage_error() -> Iterator[None]:
    """For a check whose `InputError` can only be the fault of an option or a variable."""
    try:
        yield
    except InputError as error:
        raise click.UsageError(str(error)) from error
