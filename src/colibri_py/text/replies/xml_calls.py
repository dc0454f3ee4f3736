"""Reads the calls of Qwen3-Coder and Qwen3.5, whose inner tags are ordinary text.

    <function=NAME>
    <parameter=KEY>
    VALUE
    </parameter>
    </function>

Nothing in a value is escaped, so only what follows a closing tag shows whether it ends the value.
"""

from collections.abc import Iterable, Mapping

from colibri_py.text.json_text import to_json
from colibri_py.text.replies.bare_arguments import BareArguments
from colibri_py.text.replies.draft import Draft
from colibri_py.text.replies.symbols import END, Mismatch, Reading, Symbols
from colibri_py.text.replies.tool_calls import CLOSE_CALL, OPEN_CALL
from colibri_py.text.replies.tool_schemas import admits, argument_names, argument_types

OPEN_FUNCTION = "<function="
CLOSE_FUNCTION = "</function>"
OPEN_PARAMETER = "<parameter="
CLOSE_PARAMETER = "</parameter>"
# Most of these templates print a value with Jinja's `string`, and the models have learned that.
PYTHON_WORDS = {"True": True, "False": False, "None": None}


class XmlCall:
    """Reads one function. `parameters` has the schema of each tool, by the tool's name."""

    def __init__(self, symbols: Symbols, draft: Draft, parameters: Mapping[str, object]) -> None:
        self._symbols = symbols
        self._draft = draft
        self._parameters = parameters
        # The values alone, each followed by its closing tag as one symbol, as GLM writes them.
        self._values = Symbols()

    def read(self) -> Reading[None]:
        """Read up to the function's end, or up to what shows that the model left that out."""
        symbols = self._symbols
        yield from self._expect(OPEN_FUNCTION)
        name = yield from self._read_name(self._parameters)
        schema = self._parameters.get(name)
        arguments = BareArguments(self._values, self._draft, name)
        yield from symbols.peek_past_space()
        while not (yield from self._accept_function_end()):
            is_closing = yield from symbols.accept("</")
            yield from self._expect(
                CLOSE_FUNCTION.removeprefix("</") if is_closing else OPEN_PARAMETER
            )
            key = yield from self._read_name(argument_names(schema))
            yield from self._read_value(arguments, key, argument_types(schema, key))
        arguments.complete()

    def _expect(self, tag: str) -> Reading[None]:
        """Take as much of the tag as is there, so that a call cut inside it is seen to be cut."""
        for character in tag:
            yield from self._symbols.expect(character)

    def _accept_function_end(self) -> Reading[bool]:
        following = yield from self._symbols.peek()
        if following in (CLOSE_CALL, OPEN_CALL) or (following == END and self._symbols.ends_turn):
            return True
        return (yield from self._symbols.accept(CLOSE_FUNCTION))

    def _read_name(self, declared: Iterable[str]) -> Reading[str]:
        """The rest of an opening tag. A declared name may hold any character."""
        for name in sorted(declared, key=len, reverse=True):
            if (yield from self._symbols.accept(f"{name}>")):
                return name
        name = (yield from self._symbols.take_until((">", "<", "\n", CLOSE_CALL))).strip()
        yield from self._symbols.expect(">")
        if not name:
            raise Mismatch
        return name

    def _read_value(self, arguments: BareArguments, key: str, types: set[str]) -> Reading[None]:
        symbols = self._symbols
        is_inline = not (yield from symbols.accept("\n"))
        reader = arguments.read(key, types, (CLOSE_PARAMETER,))
        if word := (yield from self._accept_python_word(types, is_inline)):
            self._values.extend(word)
        else:
            while not (yield from self._accept_end(is_inline)):
                if (yield from symbols.peek()) == END:
                    raise Mismatch
                self._values.extend([symbols.take()])
                next(reader, None)
        self._values.extend([CLOSE_PARAMETER])
        next(reader, None)
        self._values.take()

    def _accept_python_word(self, types: set[str], is_inline: bool) -> Reading[str]:
        """If the whole value is such a word and no string, take it and return it as JSON."""
        start = self._symbols.position
        for word, value in PYTHON_WORDS.items():
            is_word = admits(types, type(value)) and (yield from self._symbols.accept(word))
            if is_word and (yield from self._accept_end(is_inline)):
                return to_json(value)
            self._symbols.position = start
        return ""

    def _accept_end(self, is_inline: bool) -> Reading[bool]:
        """Take the end of a value and the space after it, if that comes next."""
        symbols = self._symbols
        start = symbols.position
        starts_line = yield from symbols.accept("\n")
        tag = symbols.position
        if (yield from symbols.accept(CLOSE_PARAMETER)):
            # With no line break on either side, the tag may be inside a string of JSON.
            stands_out = is_inline or starts_line or (yield from symbols.peek()) in ("\n", END)
            yield from symbols.peek_past_space()
            if stands_out and (yield from self._is_at_boundary()):
                return True
        elif (yield from symbols.accept(CLOSE_FUNCTION)):
            following = yield from symbols.peek_past_space()
            if following == CLOSE_CALL:  # The last value's own tag was left out.
                symbols.position = tag
                return True
        symbols.position = start
        return False

    def _is_at_boundary(self) -> Reading[bool]:
        symbols = self._symbols
        start = symbols.position
        is_there = (
            (yield from symbols.peek()) in (CLOSE_CALL, OPEN_CALL, END)
            or (yield from symbols.accept(OPEN_PARAMETER))
            or (yield from symbols.accept(CLOSE_FUNCTION))
        )
        symbols.position = start
        return is_there
