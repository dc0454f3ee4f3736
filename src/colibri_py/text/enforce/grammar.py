"""Puts a grammar together for llguidance, in its dialect of Lark, and has each part checked."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher, LLParserLimits, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from colibri_py.errors import InputError
from colibri_py.text.chat.conversation import ResponseFormat
from colibri_py.text.enforce.keywords import rounding_problem, subschemas
from colibri_py.text.enforce.limits import (
    MOST_CHARACTERS,
    grammar_excess,
    pattern_excess,
    schema_excess,
)

ANY_TEXT = "/(?s:.*)/"
LIMITS = LLParserLimits(verbose_errors=False)  # A verbose error would quote the reply.

_MOST_WHOLE = 4_000_000  # characters that all of a request's parts come to
_LONGEST_CAUSE = 300  # characters of llguidance's error that ours repeats
# A small model can write whitespace for ever. A gap is a space, or a line break and its indent.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,40}"}
_LENIENT = {"lenient": True, "coerce_one_of": True}
# Keywords with values that llguidance refuses even when it is lenient.
_FALLIBLE = (
    *("const", "enum", "pattern", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)


class Grammar:
    """Each method takes a part, and returns the expression by which other parts refer to it."""

    def __init__(self) -> None:
        self._rules: list[str] = []
        self._parts: list[dict[str, Any]] = []
        self._characters = 0

    def rule(self, body: str, options: str = "") -> str:
        return self._define(f"rule_{len(self._rules)}", options, body)

    def terminal(self, body: str) -> str:
        """A regular expression, which is matched as one piece and may use `&` and `~`."""
        return self._define(f"TERMINAL_{len(self._rules)}", "", body)

    def any_order(self, required: list[str], optional: list[str]) -> str:
        """Each of the `required` once, and each of the `optional` at most once."""
        members = required + optional
        if not 1 < len(members) <= 64:  # the bits in which a rule notes what it has seen
            return " ".join([*required, *(f"({member})?" for member in optional)])
        name = f"rule_{len(self._rules)}"
        choices = [f'"" %if is_ones([0:{len(required)}])' if required else '""']
        for bit, member in enumerate(members):
            choices.append(f"{member} {name}::set_bit({bit}) %if bit_clear({bit})")
        return self._define(name, "::_", " | ".join(choices)) + "::0x0"

    def json(self, schema: Mapping[str, Any], *, is_strict: bool = True) -> str:
        """A JSON value. Unless `is_strict`, keywords that cannot be enforced are passed over."""
        return self._include(_json_part(schema, is_strict))

    def answer(self, wanted: ResponseFormat) -> str:
        if wanted.type == "regex":
            part = {"lark_grammar": f"start: {regex(wanted.source)}"}
        elif wanted.type == "grammar":
            part = {"lark_grammar": _as_lark(wanted.source)}
        else:
            part = _json_part({"type": "object"} if wanted.schema is None else wanted.schema, True)
        if cause := pattern_excess(wanted.source) or _problem(part):
            raise InputError(f"response_format cannot be enforced: {cause}")
        return self._include(part)

    def starting_with(self, start: str) -> str:
        """The whole, as a matcher takes it."""
        main = "\n".join([f"start: {start}", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": main}, *self._parts]})

    def _define(self, name: str, options: str, body: str) -> str:
        self._count(body)
        self._rules.append(f"{name}{options}: {body or literal('')}")
        return name

    def _include(self, part: dict[str, Any]) -> str:
        self._count(json.dumps(part))
        name = f"part_{len(self._parts)}"
        self._parts.append({"name": name, **part})
        return f"@{name}"

    def _count(self, text: str) -> None:
        self._characters += len(text)
        if self._characters > _MOST_WHOLE:
            raise InputError("the tools' schemas are too large to be enforced together")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def token(token_id: int) -> str:
    return f"<[{token_id}]>"


def regex(pattern: str) -> str:
    r"""`\d` and `\w` are ASCII, as in JSON Schema."""
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else literal("")


def either(choices: list[str]) -> str:
    return f"({' | '.join(choices)})"


def schema_problem(schema: Mapping[str, Any], *, is_strict: bool = True) -> str:
    """Why a schema cannot be enforced, or nothing if it can."""
    return _problem(_json_part(schema, is_strict))


def without_unenforceable(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema less each keyword whose value cannot be enforced, such as a look-ahead."""
    text = json.dumps(schema, ensure_ascii=False)
    if len(text) > MOST_CHARACTERS:  # Trying each keyword would take too long.
        return schema
    kept: dict[str, Any] = json.loads(text)
    for part in subschemas(kept):
        kind = {"type": part["type"]} if "type" in part else {}
        for keyword in part.keys() & _FALLIBLE:
            if schema_problem(kind | {keyword: part[keyword]}, is_strict=False):
                del part[keyword]
    return kept


def brief(error: str) -> str:
    """llguidance's error on one line, without the source that it quotes."""
    lines = (line for line in error.splitlines() if not re.match(r"\s*\d*\s*\||<non-verb", line))
    cause = " ".join(" ".join(lines).split())
    if cause.startswith("oneOf constraints"):  # Its advice is of an option that no request can set.
        return "the choices of oneOf may overlap: use anyOf"
    if cause == "NoExtensionBias":
        return "no text fits"
    half = _LONGEST_CAUSE // 2
    return cause if len(cause) <= _LONGEST_CAUSE else f"{cause[:half]} ... {cause[-half:]}"


def _json_part(schema: Mapping[str, Any], is_strict: bool) -> dict[str, Any]:
    options = _JSON_OPTIONS if is_strict else _JSON_OPTIONS | _LENIENT
    return {"json_schema": {**schema, "x-guidance": options}}  # in the place of a request's own


def _problem(part: Mapping[str, Any]) -> str:
    text = json.dumps({"grammars": [part]}, ensure_ascii=False)
    if len(text) > MOST_CHARACTERS:
        return f"it has more than {MOST_CHARACTERS:,} characters"
    schema = part.get("json_schema")
    if cause := schema_excess(schema) or rounding_problem(schema):
        return cause
    try:
        return brief(LLMatcher.validate_grammar(text, limits=LIMITS))
    except ValueError as error:
        return brief(str(error))


def _as_lark(source: str) -> str:
    if cause := grammar_excess(source):  # before the converter, which is slow
        raise InputError(f"response_format cannot be enforced: {cause}")
    try:
        return any_to_lark(source)
    except Exception as error:  # The converter raises no narrower class.
        raise InputError(
            f"the grammar is neither Lark with a start rule nor GBNF: {brief(str(error))}"
        ) from None
