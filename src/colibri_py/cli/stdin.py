"""Text from stdin: UTF-8, or UTF-16 with a byte order mark, as Windows saves it."""

import codecs
import errno
import io
import os
import select
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import click

from colibri_py.cli.terminal import note

_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_MOST_BYTES = 100_000_000  # far beyond any context
_PATIENCE_S = 3  # with a stdin that may only have been left open by whoever started us


class Piped(NamedTuple):
    text: str  # less the line end that `echo` and editors add
    is_open: bool  # it has brought nothing, and has not ended


def open_stdin() -> BinaryIO:
    if sys.stdin is None:
        raise click.UsageError("stdin is closed")
    return sys.stdin.buffer


def read_stdin() -> str:
    """All of it, however long that takes."""
    return _read(patience_s=None).text


def read_piped() -> Piped:
    """What a file or a pipe brings unasked. A terminal or a closed stdin brings nothing."""
    if sys.stdin is None or sys.stdin.isatty():
        return Piped("", is_open=False)
    try:
        return _read(_PATIENCE_S)
    except OSError as error:
        if error.errno != errno.EBADF:  # nohup leaves it open for writing only
            raise
        return Piped("", is_open=False)


def refuse_late_text() -> None:
    """For the end of a command that went on while stdin was open."""
    if _is_ready(0) and open_stdin().read(1):
        raise click.ClickException(
            f"text came on stdin after {_PATIENCE_S} s of silence, and the answer was made "
            "without it: give - as the prompt to wait for all of it"
        )


def stdin_lines() -> Iterator[str]:
    """Without their ends, as they arrive. Bytes that are not UTF-8 come as lone surrogates."""
    stdin = open_stdin()
    # A buffer on top of another would hold back each line until it was full.
    for line in as_text(getattr(stdin, "raw", stdin), errors="surrogateescape"):
        yield line.rstrip("\r\n")


def _read(patience_s: float | None) -> Piped:
    if not (_is_ready(patience_s) or _is_fed_by_a_pipeline()):
        note(f"stdin is open but silent for {patience_s} s, so going on; </dev/null skips this")
        return Piped("", is_open=True)
    content = open_stdin().read(_MOST_BYTES + 1) or b""
    if len(content) > _MOST_BYTES:
        raise click.UsageError(f"stdin holds more than {_MOST_BYTES // 10**6} MB")
    try:
        text = as_text(io.BytesIO(content), errors="strict").read()
    except UnicodeDecodeError as error:
        name = error.encoding.upper()
        raise click.UsageError(f"stdin is not valid {name} at byte {error.start}") from error
    return Piped(text.removesuffix("\r\n" if text.endswith("\r\n") else "\n"), is_open=False)


def as_text(unbuffered: Any, errors: str) -> io.TextIOWrapper:
    buffered = io.BufferedReader(unbuffered)
    codec = "utf-16" if buffered.peek(2).startswith(_UTF16_MARKS) else "utf-8-sig"
    return io.TextIOWrapper(buffered, codec, errors, newline="\n")


def _is_ready(patience_s: float | None) -> bool:
    try:
        return bool(select.select([open_stdin()], [], [], patience_s)[0])
    except io.UnsupportedOperation:  # a program has put text of its own in stdin's place
        return True


def _is_fed_by_a_pipeline() -> bool:
    """Whether stdin is the output of another command, and not of one above us. Only Linux tells."""
    import psutil

    stdin = os.fstat(open_stdin().fileno())
    above = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    for process in set(psutil.pids()) - above:
        with suppress(OSError):
            if os.path.samestat(stdin, Path(f"/proc/{process}/fd/1").stat()):
                return True
    return False
