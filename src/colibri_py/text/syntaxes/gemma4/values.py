"""The grammar of a JSON Schema's values in the notation of Gemma 4's calls.

llguidance knows only JSON's notation. So objects and lists are spelled out here, and it is left
with what looks the same in both: numbers, booleans and null.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from colibri_py.text.enforce.bare_values import BareValues
from colibri_py.text.enforce.demands import Function
from colibri_py.text.enforce.grammar import Grammar, either, literal, schema_problem
from colibri_py.text.replies.tool_schemas import resolve

Schema = dict[str, Any]

_SCALAR_TYPES = ("integer", "number", "boolean", "null")
_TYPES = (*_SCALAR_TYPES, "string", "object", "array")
_NUMBER_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_BOUNDS = {
    *_NUMBER_BOUNDS,
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
}
_SCALAR_KEYWORDS = {*_NUMBER_BOUNDS, "enum", "const", "multipleOf"}
_KEPT_KEYWORDS = {
    *_SCALAR_KEYWORDS,
    *_BOUNDS,
    *("type", "pattern", "format", "items", "prefixItems"),
    *("properties", "required", "additionalProperties"),
}
_BARE_KEY = re.compile(r'[^\s":,{}]([^:,{}]*[^\s:,{}])?')
_MOST_ALTERNATIVES = 1000  # of one value, since those of an allOf multiply


class RecursiveGrammar(Grammar):
    """A grammar whose rules may refer to themselves."""

    def __init__(self) -> None:
        super().__init__()
        self._reserved = 0

    def reserve(self) -> str:
        self._reserved += 1
        return f"value_{self._reserved}"

    def define(self, name: str, body: str) -> None:
        self._define(name, "", body)


class Values(BareValues):
    """The values of one function. A method gives None where no value fits."""

    _grammar: RecursiveGrammar

    def __init__(self, grammar: RecursiveGrammar, function: Function, quote: str) -> None:
        super().__init__(grammar, function, names_types=True)
        self._quote = quote
        self._rules: dict[str, str | None] = {}

    def of_call(self) -> str:
        arguments = self._of(self._root)
        if arguments is None and self._function.is_strict:
            raise self._function.refusal("no arguments fit its schema")
        return arguments or str(self._of({"type": "object"}))

    def _of(self, schema: object) -> str | None:
        key = json.dumps(schema, sort_keys=True)
        if key not in self._rules:
            name = self._rules[key] = self._grammar.reserve()
            choices = [each for plain in self._plain(schema) for each in self._choices(plain)]
            # The name needs a rule in any case, as a schema within this one may have used it.
            self._grammar.define(name, " | ".join(choices) or name)
            self._rules[key] = name if choices else None
        return self._rules[key]

    def _plain(self, schema: object) -> list[Schema]:
        """Schemas with no reference or combination at their top, of which a value fits any."""
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        own = {keyword: schema[keyword] for keyword in schema.keys() & _KEPT_KEYWORDS}
        if "patternProperties" in schema:
            self._cannot_keep("'patternProperties'")
            own.pop("additionalProperties", None)
        if isinstance(own.get("items"), list):  # as before the draft of 2020
            own |= {"prefixItems": own["items"], "items": schema.get("additionalItems", True)}

        demands = [self._plain(part) for part in schema.get("allOf", [])]
        for keyword in schema.keys() & {"anyOf", "oneOf"}:  # A strict oneOf has no overlap.
            demands.append([each for part in schema[keyword] for each in self._plain(part)])
        if "$ref" in schema:
            if (target := resolve(schema["$ref"], self._root)) is None:
                self._cannot_keep("a '$ref' that is no path from '#'")
            demands.append(self._plain(target))
        alternatives = [own]
        for demand in demands:
            if len(alternatives) * len(demand) > _MOST_ALTERNATIVES:
                self._cannot_keep(f"more than {_MOST_ALTERNATIVES:,} alternatives")
            else:
                alternatives = [self._both(one, other) for one in alternatives for other in demand]
        return alternatives

    def _both(self, one: Schema, other: Schema) -> Schema:
        both = one | other
        for keyword in one.keys() & other.keys():
            first, second = one[keyword], other[keyword]
            if keyword == "type":
                both[keyword] = [name for name in _types(one) if name in _types(other)]
            elif keyword == "required":
                both[keyword] = [*first, *second]
            elif keyword == "enum":
                both[keyword] = [value for value in first if value in second]
            elif keyword in ("additionalProperties", "items"):
                both[keyword] = _all_of(first, second)
            elif keyword in _BOUNDS:
                both[keyword] = (
                    max(first, second) if "min" in keyword.lower() else min(first, second)
                )
            elif keyword not in ("properties", "prefixItems") and first != second:
                self._cannot_keep(f"two values of {keyword!r} at once")
        if keys := {*one.get("properties", ()), *other.get("properties", ())}:
            both["properties"] = {
                key: _all_of(_member(one, key), _member(other, key)) for key in keys
            }
        if places := range(max(len(each.get("prefixItems", ())) for each in (one, other))):
            both["prefixItems"] = [_all_of(_item(one, at), _item(other, at)) for at in places]
        return both

    def _choices(self, schema: Schema) -> Iterator[str]:
        types = _types(schema)
        if "string" in types and (text := self._string(schema)):
            yield f"{self._quote} {self._grammar.terminal(text)} {self._quote}"
        scalar = {keyword: schema[keyword] for keyword in schema.keys() & _SCALAR_KEYWORDS}
        scalar["type"] = [name for name in types if name in _SCALAR_TYPES]
        if scalar["type"] and not schema_problem(scalar, is_strict=False):
            yield self._grammar.json(scalar, is_strict=False)

        containers: list[tuple[str, type, Callable[[Schema], str | None]]] = [
            ("object", dict, self._object),
            ("array", list, self._array),
        ]
        values: Any = [schema["const"]] if "const" in schema else schema.get("enum")
        for name, kind, spell in containers:
            if name in types and values is None:
                yield from filter(None, [spell(schema)])
            elif name in types:
                fixed = [_schema_of(value) for value in values if isinstance(value, kind)]
                yield from filter(None, (spell(self._both(schema, each)) for each in fixed))

    def _object(self, schema: Schema) -> str | None:
        """Members come in the order of the alphabet, which is how the template writes them."""
        grammar = self._grammar
        required = set(schema.get("required", []))
        keys = sorted(
            {*schema.get("properties", ()), *required}, key=lambda key: (key.lower(), key)
        )
        least, most = int(schema.get("minProperties", 0)), schema.get("maxProperties")
        if (least or most is not None) and len(keys) > len(required):
            self._cannot_keep("a number of properties of which some are optional")
            least, most = 0, None
        least = max(0, least - len(keys))  # From here on, they count the unlisted members.
        most = None if most is None else int(most) - len(keys)
        value = self._of(schema.get("additionalProperties", True))
        if (most is not None and most < least) or (least and not value):
            return None

        # From the last member backwards: all that remain, with a comma before them or with none.
        after_comma = opening = literal("")
        if value and most != 0:
            taken = [literal(f"{key}:") for key in keys]
            free = grammar.terminal(r"/[\w.-]{1,64}:/" + (f" & ~{either(taken)}" if taken else ""))
            opening = grammar.rule(_listed(f"{free} {value}", least, most))
            after_comma = grammar.rule(f'"," {opening}')
            if not least:
                opening, after_comma = f"{opening}?", f"{after_comma}?"
        for key in reversed(keys):
            value = self._of(_member(schema, key))
            if value is None and key in required:
                return None
            if value:
                rest = grammar.rule(f"{self._key(key)} {value} {after_comma}")
                opening = rest if key in required else grammar.rule(f"{rest} | {opening}")
                skipped = "" if key in required else f" | {after_comma}"
                after_comma = grammar.rule(f'"," {rest}{skipped}')
        return f'"{{" {opening} "}}"'

    def _key(self, key: str) -> str:
        if _BARE_KEY.fullmatch(key):
            return literal(f"{key}:")
        return f'{self._quote} {literal(key)} {self._quote} ":"'

    def _array(self, schema: Schema) -> str | None:
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        items = [*map(self._of, schema.get("prefixItems", []))]
        items.append(self._of(schema.get("items", True)))  # This one repeats.
        if None in items:
            most = items.index(None) if most is None else min(most, items.index(None))
        if most is not None and most < least:
            return None
        inside = ""
        for place, item in reversed([*enumerate(items)][: None if most is None else int(most)]):
            if place == len(items) - 1:
                item = _listed(
                    str(item), least - place, None if most is None else int(most) - place
                )
            comma = '","' if place else ""
            inside = self._grammar.rule(f"{comma} {item} {inside}") + "?" * (place >= least)
        return f'"[" {inside} "]"'

    def _cannot_keep(self, what: str) -> None:
        if self._function.is_strict:
            raise self._function.refusal(f"this model's calls have no way to keep {what}")


def _listed(item: str, least: int, most: int | None) -> str:
    """One item or more, with commas between them."""
    if most == 1:
        return item
    return f'{item} ("," {item}){{{max(0, least - 1)},{"" if most is None else most - 1}}}'


def _member(schema: Schema, key: str) -> object:
    return schema.get("properties", {}).get(key, schema.get("additionalProperties", True))


def _item(schema: Schema, place: int) -> object:
    listed = schema.get("prefixItems", ())
    return listed[place] if place < len(listed) else schema.get("items", True)


def _all_of(one: object, other: object) -> object:
    if one is True or one == other:
        return other
    return one if other is True else {"allOf": [one, other]}


def _types(schema: Schema) -> list[str]:
    named = schema.get("type", _TYPES)
    names = [named] if isinstance(named, str) else list(named)
    return [name for name in _TYPES if name in names or (name == "integer" and "number" in names)]


def _schema_of(value: Any) -> Schema:
    """The schema that only this object or list fits."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"prefixItems": items, "items": False, "minItems": len(value)}
    members = {key: {"const": member} for key, member in value.items()}
    return {"properties": members, "required": [*value], "additionalProperties": False}
