"""Writing to the user: results go to stdout, and all else to stderr. Pipes get plain text."""

import codecs
import io
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

import click

# All of C0 but tab and newline, DEL, C1, and surrogates, which stand for raw bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out what a terminal would obey, a character at a time, so that no split can hide it."""
    with suppress(UnicodeError):  # an ASCII locale hands over a path's accents as raw bytes
        text = text.encode(errors="surrogateescape").decode()
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def show(report: str) -> None:
    """Print a result that may quote a model's files."""
    click.echo(printable(report))


def note(line: str) -> None:
    click.secho(printable(line), dim=True, err=True)


def prefer_utf8() -> None:
    """An ASCII locale is nearly always one that nobody chose, so it is taken to mean UTF-8."""
    for file in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(file, io.TextIOWrapper) and codecs.lookup(file.encoding).name == "ascii":
            file.reconfigure(encoding="utf-8", errors=file.errors)


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        line = f"{record.levelname.capitalize()}: {self.format(record)}"
        with suppress(OSError):  # a closed stderr must not fail the work that warned
            print(printable(line), file=sys.stderr, flush=True)


@contextmanager
def showing_warnings() -> Iterator[None]:
    logger, handler = logging.getLogger("colibri_py"), _LogLines(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class Channel:
    """Text written as it comes, by a writer that knows if its last line is open.

    A pipe gets it unaltered, and a terminal without control characters.
    """

    def __init__(self, file: TextIO, *, dim: bool = False) -> None:
        self._file = file
        self._is_terminal = file.isatty()
        self._dim = dim and self._is_terminal
        self._line_is_open = False

    def write(self, text: str) -> None:
        if self._is_terminal:
            text = printable(text.replace("\r", ""))  # so that CRLF is an ordinary line end
        if not text:
            return
        self._line_is_open = not text.endswith("\n")
        encoding = self._file.encoding
        text = text.encode(encoding, errors="replace").decode(encoding)
        self._file.write(click.style(text, dim=True) if self._dim else text)
        self._file.flush()

    def end_line(self) -> None:
        if self._line_is_open:
            self.write("\n")


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """A function that shows the fraction done, on a terminal only.

    The bar appears at the first call, so that it never fights with that of a download.
    """
    if not sys.stderr.isatty():
        yield lambda fraction: None
        return

    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=1)

    def show(fraction: float) -> None:
        bar.update(task, completed=fraction)
        bar.start()

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
