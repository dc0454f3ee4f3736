"""Reads the tool calls that models with a chat template write, in JSON or in GLM's tags."""

import json
import math
import re
from collections.abc import Container, Mapping

from colibri_py.text.json_text import parse_usable_object
from colibri_py.text.replies.bare_arguments import BareArguments
from colibri_py.text.replies.draft import Draft
from colibri_py.text.replies.json_reader import HeldBack, JsonReader
from colibri_py.text.replies.symbols import END, SPACE, Mismatch, Reading, Symbols
from colibri_py.text.replies.tool_schemas import argument_types

TOOL_CALL = "<|tool_call|>"  # Granite: a JSON list follows
OPEN_CALL = "<tool_call>"  # GLM, Qwen and Hermes: a pair of tags around each call
CLOSE_CALL = "</tool_call>"
ARGUMENT_TAGS = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_OPEN_KEY, _CLOSE_KEY, _OPEN_VALUE, _CLOSE_VALUE = ARGUMENT_TAGS

_NAME_CHARACTER = re.compile(r"[\w.:/-]")
# Characters. A call in JSON whose arguments are no longer is given out whole or not at all.
HELD_ARGUMENTS = 32


class JsonCall:
    """Reads one object with a function's name and arguments, in either order.

    It raises `Mismatch` at any member that might be an argument out of its place.

    Args:
        untagged_names: For an object that no tag announced, the tools that it may name. It is
            a call only if it names one of them and has arguments.
    """

    def __init__(
        self, symbols: Symbols, draft: Draft, untagged_names: Container[str] | None = None
    ) -> None:
        self._untagged_names = untagged_names
        self._symbols = symbols
        self._draft = draft
        self._name = ""
        self._arguments: HeldBack | None = None
        self._written: list[str] = []  # of the arguments

    def read(self) -> Reading[None]:
        yield from self._read_object(is_outermost=True)
        if self._name and self._arguments:
            self._arguments.release()
        elif self._name and self._untagged_names is None:
            self._pass_on("{}")
        else:
            raise Mismatch
        self._draft.complete_call()

    def _read_object(self, *, is_outermost: bool) -> Reading[None]:
        yield from self._symbols.expect("{")
        while True:
            key = yield from self._read_whole()
            yield from self._symbols.peek_past_space()
            yield from self._symbols.expect(":")
            is_object = (yield from self._symbols.peek_past_space()) == "{"
            if key == "function" and is_object and is_outermost:  # OpenAI's wrapper
                yield from self._read_object(is_outermost=False)
            else:
                yield from self._read_member(key, is_object)

            following = yield from self._symbols.peek_past_space()
            if self._arguments and self._name and self._closes_call(following):
                return  # Only a brace is missing, which holds no argument.
            if (yield from self._symbols.expect(",", "}")) == "}":
                return

    def _closes_call(self, symbol: str) -> bool:
        return symbol in ("]", CLOSE_CALL) or (symbol == END and self._symbols.ends_turn)

    def _read_member(self, key: object, is_object: bool) -> Reading[None]:
        if key in ("arguments", "parameters") and self._arguments is None:
            self._arguments = HeldBack(
                self._pass_on, HELD_ARGUMENTS if self._name and is_object else math.inf
            )
            if is_object:
                yield from JsonReader(self._symbols, self._take_arguments).value()
            else:
                self._take_arguments(_quoted_arguments((yield from self._read_whole())))
            return
        value = yield from self._read_whole()
        if key == "name" and isinstance(value, str) and not self._name:
            if self._untagged_names is not None and value not in self._untagged_names:
                raise Mismatch
            self._name = value
        elif key in ("arguments", "parameters"):  # Granite sometimes writes them twice
            if value != json.loads("".join(self._written)):
                raise Mismatch
        elif key != "id" and (key, value) not in (("type", "function"), ("name", self._name)):
            raise Mismatch

    def _read_whole(self) -> Reading[object]:
        parts: list[str] = []
        yield from self._symbols.peek_past_space()
        yield from JsonReader(self._symbols, parts.append).value()
        value: object = json.loads("".join(parts))
        return value

    def _take_arguments(self, text: str) -> None:
        assert self._arguments is not None
        self._written.append(text)
        self._arguments(text)

    def _pass_on(self, text: str) -> None:
        if not self._draft.is_in_call:
            self._draft.begin_call(self._name)
        self._draft.add_arguments(text)


def _quoted_arguments(value: object) -> str:
    """Some models write the object inside a string, as OpenAI's API does."""
    if value is None or value == "":
        return "{}"
    if not isinstance(value, str) or parse_usable_object(value) is None:
        raise Mismatch
    return value


class TaggedCalls:
    """Reads GLM's calls: a name, and then each key and value in tags of its own."""

    def __init__(self, symbols: Symbols, draft: Draft, parameters: Mapping[str, object]) -> None:
        self._symbols = symbols
        self._draft = draft
        self._parameters = parameters  # the schema of each tool, by its name

    def read(self) -> Reading[None]:
        """Read a call up to its closing tag, or up to what shows that the model left that out."""
        symbols = self._symbols
        name = yield from self._read_name()
        arguments = BareArguments(symbols, self._draft, name)
        while (following := (yield from symbols.peek_past_space())) == _OPEN_KEY:
            symbols.take()
            key = (yield from symbols.take_until((_CLOSE_KEY, CLOSE_CALL))).strip()
            yield from symbols.expect(_CLOSE_KEY)
            yield from symbols.peek_past_space()
            yield from symbols.expect(_OPEN_VALUE)
            types = argument_types(self._parameters.get(name), key)
            yield from arguments.read(key, types, (_CLOSE_VALUE,))
            symbols.take()

        if following != CLOSE_CALL:
            is_over = following == OPEN_CALL or (following == END and symbols.ends_turn)
            # A lone word after the tag may be prose, unless it names a tool.
            if not is_over or not (self._draft.is_in_call or name in self._parameters):
                raise Mismatch
        arguments.complete()

    def _read_name(self) -> Reading[str]:
        start = self._symbols.position
        while (symbol := (yield from self._symbols.peek())) != END:
            if not _NAME_CHARACTER.fullmatch(symbol):
                longer = self._symbols.since(start) + symbol
                if not any(name.startswith(longer) for name in self._parameters):
                    break
            self._symbols.take()
        name = self._symbols.since(start).rstrip("".join(SPACE))
        if not name:
            raise Mismatch
        return name
