"""Writing to the user: results go to stdout, and all else to stderr. Pipes get plain text."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

import click


def note(line: str) -> None:
    click.secho(line, dim=True, err=True)


class Channel:
    """Text written as it comes, unaltered, by a writer that knows if its last line is open."""

    def __init__(self, file: TextIO, *, dim: bool = False) -> None:
        self._file = file
        self._dim = dim and file.isatty()
        self._line_is_open = False

    def write(self, text: str) -> None:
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
