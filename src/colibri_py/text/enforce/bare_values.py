"""The grammar of arguments that stand between tags, with strings bare and all else as JSON."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from colibri_py.text.enforce.demands import Function
from colibri_py.text.enforce.grammar import (
    ANY_TEXT,
    Grammar,
    either,
    literal,
    regex,
    schema_problem,
)
from colibri_py.text.replies.tool_schemas import argument_types, resolve

# Writes one argument, given expressions for its key and its value, and the types of that value.
Layout = Callable[[str, str, list[str]], str]

_TYPES = {"string", "number", "boolean", "null", "object", "array"}
# Of the arguments as a whole, which one rule for each argument cannot express.
_JOINT_KEYWORDS = (
    *("$ref", "allOf", "anyOf", "oneOf", "enum", "const"),
    *("patternProperties", "minProperties", "maxProperties"),
)
# Where only the schema tells a string from another type, a string must not look like that type.
_LOOKS = {
    **dict.fromkeys(("number", "integer"), r"-?[0-9][0-9.eE+-]*\s*"),
    "boolean": r"(true|false)\s*",
    "null": r"null\s*",
    "object": r"\{(?s:.*)",
    "array": r"\[(?s:.*)",
}

_DAY = (
    r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"  # any year
)
_LEAP_YEAR = r"[1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DATE = rf"([1-9]\d{{3}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_LABEL = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,30}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL}){{0,6}}"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_GROUPS = rf"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,%d}})?"
_SPAN = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_URI_TEXT = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"
_AUTHORITY = rf"//({_HOST}(:\d+)?)?([/?]{_URI_TEXT})?"
# llguidance has these for strings in quotes only.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_SPAN})?|{_SPAN}|\d+W)",
    "email": rf"[\w%+-]+(\.[\w%+-]+)*@{_LABEL}\.{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": rf"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|{_GROUPS % 3}::{_GROUPS % 2}",
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-z][a-z0-9+.-]*:({_AUTHORITY}|\w{_URI_TEXT})(#{_URI_TEXT})?",
}


@dataclass(frozen=True)
class TextEnding:
    """For a syntax in which ordinary text ends a value, and no control token.

    Attributes:
        tag: Stands on a line of its own after each value. No string may hold it.
        words: More spellings of JSON's constants.
    """

    tag: str
    words: Mapping[str, bool | None]

    @property
    def lines(self) -> str:
        return literal(f"\n{self.tag}\n")


class BareValues:
    """The arguments of one function. With `names_types`, the syntax says each value's type.

    Given an `ending`, the value that a layout gets includes that.
    """

    def __init__(
        self,
        grammar: Grammar,
        function: Function,
        *,
        names_types: bool,
        ending: TextEnding | None = None,
    ) -> None:
        self._ending = ending
        self._grammar = grammar
        self._function = function
        self._root = function.parameters
        self._names_types = names_types
        self._referred: dict[str, str | None] = {}

    def arguments(self, layout: Layout, spell_key: Callable[[str], str] = str) -> str:
        for keyword in _JOINT_KEYWORDS:
            if keyword in self._root and self._function.is_strict:
                cause = f"this model's calls have no way to keep {keyword!r} across arguments"
                raise self._function.refusal(cause)
        listed = self._root.get("properties", {})
        others = self._root.get("additionalProperties", True)
        required = dict.fromkeys(self._root.get("required", []))
        keys = {key: literal(spell_key(key)) for key in required | listed}
        rules = {
            key: self._argument(layout, spelled, key, listed.get(key, others))
            for key, spelled in keys.items()
            if listed.get(key, others) is not False
        }
        optional = [rule for key, rule in rules.items() if key not in required]
        arguments = self._grammar.any_order([rules[key] for key in required], optional)
        if others is False:
            return arguments
        unlisted = r"/[\w.-]{1,64}/" + (f" & ~{either([*keys.values()])}" if keys else "")
        return (
            f"{arguments} {self._argument(layout, self._grammar.terminal(unlisted), '', others)}*"
        )

    def _argument(self, layout: Layout, spelled_key: str, key: str, schema: object) -> str:
        types = argument_types(self._root, key) or _TYPES
        others = sorted(types - {"string"})
        choices = []
        if "string" in types and (text := self._string(schema)):
            choices.append(layout(spelled_key, self._bare_string(text, others), ["string"]))
        value = self._value(key, schema, others)
        # A schema may name a type and then rule it out, as an enum without null does.
        if others and not (choices and "Unsatisfiable" in schema_problem(value, is_strict=False)):
            choices.append(layout(spelled_key, self._json(value, others), others))
        if not choices:
            raise self._function.refusal(f"no value fits its argument {key!r}")
        return self._grammar.rule(either(choices))

    def _bare_string(self, text: str, other_types: list[str]) -> str:
        looks = [] if self._names_types else [_LOOKS[name] for name in other_types]
        looks += self._words(other_types)
        if looks:
            # The lexer never goes back, so it must know by the end of the line which type it has.
            more_lines = r"(\n(?s:.*))?" if self._ending else ""
            text += f" & ~/\\s*({'|'.join(looks)}){more_lines}/"
        if self._ending:  # in the same terminal, or the string would run on through it
            holds_tag = f"{ANY_TEXT} {literal(self._ending.tag)} {ANY_TEXT}"
            text = f"({text} & ~({holds_tag})) {self._ending.lines}"
        return self._grammar.terminal(text)

    def _json(self, schema: dict[str, Any], types: list[str]) -> str:
        written = self._grammar.json(schema, is_strict=self._function.is_strict)
        if not self._ending:
            return written
        words = [
            literal(word)
            for word, value in self._words(types).items()
            if not schema_problem(schema | {"const": value}, is_strict=False)
        ]
        return f"{either([written, *words])} {self._ending.lines}"

    def _words(self, types: list[str]) -> dict[str, bool | None]:
        words = self._ending.words if self._ending else {}
        return {
            word: value
            for word, value in words.items()
            if ("null" if value is None else "boolean") in types
        }

    def _value(self, key: str, schema: object, types: list[str]) -> dict[str, Any]:
        """An argument's schema for these types, with the function's if it refers to that."""
        if '"$ref"' not in json.dumps(schema):
            return {"allOf": [schema, {"type": types}]}
        step = quote(key.replace("~", "~0").replace("/", "~1"))
        is_listed = key in self._root.get("properties", {})
        path = f"properties/{step}" if is_listed else "additionalProperties"
        function = {name: value for name, value in self._root.items() if name != "$id"}
        text = json.dumps({"$defs": {"function": function}, "$ref": f"#/{path}", "type": types})
        return dict(json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/function')))

    def _string(self, schema: Any) -> str | None:
        """An expression for the strings that a schema allows, or None if it allows none."""
        if not isinstance(schema, dict):
            return ANY_TEXT if schema else None
        if "string" not in schema.get("type", "string"):  # in a name, or in a list of them
            return None
        parts: list[str | None] = [*map(self._string, schema.get("allOf", []))]
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                parts.append(_any_of([*map(self._string, schema[keyword])]))
        if "$ref" in schema:
            parts.append(self._referred_string(schema["$ref"]))
        if "enum" in schema or "const" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            parts.append(_any_of([literal(value) for value in values if isinstance(value, str)]))
        if "minLength" in schema or "maxLength" in schema:
            parts.append(f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/")
        if "pattern" in schema:
            parts.append(_found_anywhere(schema["pattern"]))
        if schema.get("format") in _FORMATS:
            parts.append(regex(_FORMATS[schema["format"]]))
        if None in parts:
            return None
        return f"({' & '.join(filter(None, parts)) or ANY_TEXT})"

    def _referred_string(self, reference: str) -> str | None:
        if reference not in self._referred:
            target = resolve(reference, self._root)
            if target is None and self._function.is_strict:
                raise self._function.refusal(f"'$ref' must be a path from '#', got {reference!r}")
            self._referred[reference] = None  # for a schema that leads back to itself
            text = self._string(True if target is None else target)
            self._referred[reference] = text and self._grammar.terminal(text)
        return self._referred[reference]


def _any_of(choices: list[str | None]) -> str | None:
    possible = list(filter(None, choices))
    return either(possible) if possible else None


def _found_anywhere(pattern: str) -> str:
    """A schema's pattern need only match a part of the string, unless it has anchors."""
    before = "" if "^" in pattern.replace("[^", "") else ANY_TEXT
    after = "" if "$" in pattern.replace(r"\$", "") else ANY_TEXT
    return f"({before} {regex(pattern)} {after})"
