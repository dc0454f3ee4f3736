"""Runs a checkpoint's Jinja chat template in a sandbox, in the dialect that transformers set."""

import io
import json
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
from jinja2.defaults import DEFAULT_NAMESPACE
from jinja2.exceptions import SecurityError
from jinja2.lexer import Token, TokenStream
from jinja2.nodes import Node
from jinja2.parser import Parser

from colibri_py.errors import CheckpointError, InputError
from colibri_py.text.chat.control_marks import ControlMarks
from colibri_py.text.chat.templates.roles import (
    ROLE_INDEX,
    RoleIndex,
    select_by_role,
    with_indexed_roles,
)
from colibri_py.text.chat.templates.sandbox import (
    BoundedEnvironment,
    allowance,
    charge,
    check_size,
    check_width,
)

_MOST_SOURCE_CHARACTERS = 200_000
_ROLE_LOOKAHEAD = 4  # the lexer's tokens in `+ message['role'`
GLOBALS = frozenset({*DEFAULT_NAMESPACE, "raise_exception", "strftime_now"})


class TemplateOverrun(CheckpointError):
    """The sandbox stopped a template, so that trying it again is no use."""


class Template:
    """A compiled template whose own control spellings come out marked."""

    def __init__(self, source: str, path: Path, marks: ControlMarks) -> None:
        self._file = path.name  # A client may be told, and must not learn of the folders above.
        self._marks = marks
        if len(source) > _MOST_SOURCE_CHARACTERS:
            raise CheckpointError(
                f"{path}: the chat template has more than {_MOST_SOURCE_CHARACTERS:,} characters"
            )
        environment = _make_environment(marks)
        try:
            tree = environment.with_charges(with_indexed_roles(environment.parse(source)))
            with allowance():  # compiling evaluates what is constant
                self.variables = jinja2.meta.find_undeclared_variables(tree)
                self._compiled = environment.from_string(tree)
        except (jinja2.TemplateError, SyntaxError, RecursionError, ValueError) as error:
            cause = marks.unmark(str(error))
            raise CheckpointError(f"{path}: the chat template is not valid: {cause}") from None

    def render(self, variables: dict[str, Any]) -> str:
        index = RoleIndex(variables.get("messages"))
        try:
            with allowance(variables):
                return _joined(self._compiled.generate(variables | {ROLE_INDEX: index}))
        except InputError as error:
            cause = self._marks.unmark(str(error))
            raise InputError(f"the chat template in {self._file} refuses this: {cause}") from None
        except Exception as error:  # a template is a program, and can raise anything
            cause = self._marks.unmark(str(error))
            kind = TemplateOverrun if isinstance(error, SecurityError) else CheckpointError
            raise kind(f"{self._file}: the chat template failed: {cause}") from None


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks replies for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it as an instance variable)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _make_environment(marks: ControlMarks) -> BoundedEnvironment:
    class MarkLiterals(jinja2.ext.Extension):
        def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
            return _mark_literals(list(stream), marks)

    environment = BoundedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[jinja2.ext.loopcontrols, _GenerationTag, MarkLiterals],
    )
    environment.filters["tojson"] = _tojson
    environment.filters[ROLE_INDEX] = select_by_role
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = _strftime_now
    return environment


def _mark_literals(tokens: list[Token], marks: ControlMarks) -> Iterator[Token]:
    for place, token in enumerate(tokens):
        if token.type not in ("data", "string"):
            yield token
            continue
        text = token.value
        # Some templates build a token as '<|' + role + '|>'. Roles come from a fixed list.
        following = tokens[place + 1 : place + 1 + _ROLE_LOOKAHEAD]
        if any(later.value == "role" for later in following):
            text = marks.mark_open_end(text)
        yield Token(token.lineno, token.type, marks.mark(text))


def _tojson(
    value: object, ensure_ascii: bool = False, indent: int | None = None, **layout: Any
) -> str:
    """Unlike Jinja's own filter, this keeps the order of keys and does not escape HTML."""
    check_width(indent)
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, **layout)
    return _joined(encoder.iterencode(value))


def _joined(pieces: Iterator[str]) -> str:
    text = io.StringIO(newline="")
    for piece in pieces:
        check_size(text.tell() + len(piece))
        text.write(piece)
    charge(joined := text.getvalue())
    return joined


def _raise_exception(message: str) -> NoReturn:
    raise InputError(message)


def _strftime_now(pattern: str) -> str:
    check_width(pattern)
    return datetime.now().strftime(pattern)
