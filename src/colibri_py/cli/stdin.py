"""Text from stdin: UTF-8, or UTF-16 with a byte order mark, as Windows saves it."""

import codecs
import sys
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

import click

_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def open_stdin() -> BinaryIO:
    if sys.stdin is None:
        raise click.UsageError("stdin is closed")
    return sys.stdin.buffer


def read_stdin() -> str:
    """All of it, less the line end that `echo` and editors add."""
    text = _decoded(open_stdin().read())
    return text.removesuffix("\r\n" if text.endswith("\r\n") else "\n")


def stdin_lines() -> Iterator[str]:
    """Without their ends. UTF-8 comes as it arrives, and its bad bytes as lone surrogates."""
    stdin = open_stdin()
    first = stdin.readline()
    if first.startswith(_UTF16_MARKS):  # in which a newline's byte need not end a line
        for text in _decoded(first + stdin.read()).split("\n"):
            yield text.rstrip("\r")
        return
    for line in chain([first.removeprefix(codecs.BOM_UTF8)], stdin):
        yield line.decode(errors="surrogateescape").rstrip("\r\n")


def _decoded(content: bytes) -> str:
    encoding = "UTF-16" if content.startswith(_UTF16_MARKS) else "UTF-8"
    try:
        return content.decode(encoding).removeprefix("\N{BYTE ORDER MARK}")
    except UnicodeDecodeError as error:
        raise click.UsageError(f"stdin is not valid {encoding} at byte {error.start}") from error
