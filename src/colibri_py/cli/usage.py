"""Telling the user about the command line: what in it is wrong, and what has no effect."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import click
from click.core import ParameterSource

from colibri_py.errors import InputError

_log = logging.getLogger(__name__)


def is_given(name: str) -> bool:
    """Whether the option that fills this parameter is on the command line."""
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


def warn_unused(names: Iterable[str], reason: str) -> None:
    """A variable is only a default, so it gets no warning."""
    options = {option.name: option for option in click.get_current_context().command.params}
    for name in filter(is_given, names):
        _log.warning("%s has no effect %s", max(options[name].opts, key=len), reason)


@contextmanager
def as_usage_error() -> Iterator[None]:
    """For a check whose `InputError` can only be the fault of an option or a variable."""
    try:
        yield
    except InputError as error:
        raise click.UsageError(str(error)) from error
