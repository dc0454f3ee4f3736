"""The grammar of a reply in a template's format, with its calls in JSON, GLM's tags or XML."""

import json
from functools import cached_property

from colibri_py.text.enforce.bare_values import BareValues, TextEnding
from colibri_py.text.enforce.demands import Demands, Function
from colibri_py.text.enforce.grammar import ANY_TEXT, Grammar, either, literal, token
from colibri_py.text.enforce.matcher import Reasoning
from colibri_py.text.replies.template_parser import END_THINK, THINK
from colibri_py.text.replies.tool_calls import ARGUMENT_TAGS, CLOSE_CALL, OPEN_CALL, TOOL_CALL
from colibri_py.text.replies.xml_calls import (
    CLOSE_FUNCTION,
    CLOSE_PARAMETER,
    OPEN_FUNCTION,
    OPEN_PARAMETER,
    PYTHON_WORDS,
)
from colibri_py.text.tokenizers.base import Tokenizer

_GAP = r"[ \n]{0,12}"
_SPACE = r"[ \t\r\n]*"


class TemplateTurn:
    """The `Turn` of a template format.

    Args:
        is_thinking: The prompt has opened the reasoning.
        may_think: The reply may open it.
        spells_thinking: The tags around it are plain letters.
        has_xml_calls: The template writes calls as Qwen3-Coder does.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        demands: Demands,
        *,
        is_thinking: bool,
        may_think: bool,
        spells_thinking: bool,
        has_xml_calls: bool,
    ) -> None:
        self._has_xml_calls = has_xml_calls
        self._ids = tokenizer.control_ids
        self._demands = demands
        self._grammar = Grammar()
        self.written = demands.written
        self.reasoning = None
        start = ""
        if (is_thinking or may_think) and {THINK, END_THINK} <= self._ids.keys():
            opening = None if is_thinking else self._ids[THINK]
            self.reasoning = Reasoning(self._ids[END_THINK], opening)
            start = rf"{self._tag(END_THINK)} /\n\n?/?"
            start = start if is_thinking else f"({self._tag(THINK)} {start})?"
        elif (is_thinking or may_think) and spells_thinking:
            thought = f"{'' if is_thinking else literal(THINK)} {ANY_TEXT} {literal(END_THINK)}"
            start = rf"{self._grammar.rule(self._grammar.terminal(thought), '[lazy]')} /\n\n?/?"
            start = start if is_thinking else f"({start})?"
        self.grammar = self._grammar.starting_with(f"{start} {self._body()}")

    def _body(self) -> str:
        demands = self._demands
        answer = self._grammar.answer(demands.answer) if demands.answer else None
        if not demands.functions:
            return answer or ANY_TEXT
        if self._has_xml_calls:
            return self._with_xml_calls(answer)
        if OPEN_CALL not in self._ids:
            return self._with_listed_calls(answer)
        is_tagged = self._ids.keys() >= set(ARGUMENT_TAGS)
        inside = self._tagged_call() if is_tagged else f"{self._json_call(_GAP)} /{_GAP}/"
        call = self._grammar.rule(f"{self._tag(OPEN_CALL)} {inside} {self._tag(CLOSE_CALL)}")
        calls = f'{call} ("\\n"? {call})*' if demands.may_call_several else call
        if demands.must_call:
            return calls
        return either([answer, calls]) if answer else f"{ANY_TEXT} ({calls})?"

    def _with_xml_calls(self, answer: str | None) -> str:
        grammar, demands = self._grammar, self._demands
        functions = either([*map(self._xml_function, demands.functions)])
        closing = literal(CLOSE_FUNCTION + "\n")
        rest = grammar.rule(f"{functions} {closing} {self._tag(CLOSE_CALL)}")
        opening = literal(OPEN_FUNCTION)
        call = grammar.rule(f'{self._tag(OPEN_CALL)} "\\n" {opening} {rest}')
        more = f'("\\n"? {call})*' if demands.may_call_several else ""
        if demands.must_call:
            return f"{call} {more}"
        if answer:
            return either([answer, f"{call} {more}"])
        # The parser takes a function with no tag before it for a call, so that is held too.
        text = grammar.terminal(f"{ANY_TEXT} & ~({ANY_TEXT} {opening} {ANY_TEXT})")
        untagged = grammar.rule(grammar.terminal(f"{text} {opening}"), "[lazy]")
        return either([text, f"({text} {call} | {untagged} {rest}) {more}"])

    def _xml_function(self, function: Function) -> str:
        def layout(key: str, value: str, types: list[str]) -> str:
            return f'{literal(OPEN_PARAMETER)} {key} ">\\n" {value}'

        ending = TextEnding(CLOSE_PARAMETER, PYTHON_WORDS)
        values = BareValues(self._grammar, function, names_types=False, ending=ending)
        return f'{literal(function.name)} ">\\n" {values.arguments(layout)}'

    def _with_listed_calls(self, answer: str | None) -> str:
        """Granite writes a list after a token, after a tag in plain letters, or after nothing."""
        grammar, demands = self._grammar, self._demands
        more = f'("," {self._json_call(_GAP)})*' if demands.may_call_several else ""
        first = self._json_call(rf"{_GAP}\[{_GAP}")
        calls = grammar.rule(rf"{first} {more} /{_GAP}\]/")
        tags = [literal(OPEN_CALL), *([self._tag(TOOL_CALL)] if TOOL_CALL in self._ids else [])]
        if demands.must_call:
            # The parser takes a list with no tag for calls only at the start of a message.
            return f"{either(tags)}{'' if demands.is_continued else '?'} {calls}"
        if answer:
            return either([answer, f"{either(tags)} {calls}"])
        # A free answer is all that the parser would not take for a call.
        names = either([_json_name(function) for function in demands.functions])
        member = f'/"name"{_SPACE}:{_SPACE}/ {names} | /"(arguments|parameters|function)"/'
        untagged = rf"/{_SPACE}(\[{_SPACE})?\{{{_SPACE}/ ({member}) {ANY_TEXT}"
        text = grammar.terminal(f"{ANY_TEXT} & ~({untagged} | {ANY_TEXT} {tags[0]} {ANY_TEXT})")
        up_to_tag = grammar.rule(grammar.terminal(f"{text} {tags[0]}"), "[lazy]")
        openings = [up_to_tag, *(f"{text} {tag}" for tag in tags[1:])]
        return either([text, f"{either(openings)}? {calls}", self._json_call(_GAP)])

    def _json_call(self, before: str) -> str:
        """All up to the arguments is one terminal, which a free answer may start like."""
        choices = []
        for function, arguments in zip(self._demands.functions, self._json_arguments, strict=True):
            name = _json_name(function)
            head = rf'/{before}\{{{_GAP}"name": ?/ {name} /,{_GAP}"arguments": ?/'
            choices.append(f"{self._grammar.terminal(head)} {arguments}")
        return self._grammar.rule(rf"{either(choices)} /{_GAP}\}}/")

    @cached_property
    def _json_arguments(self) -> list[str]:
        functions = self._demands.functions
        return [self._grammar.json(each.parameters, is_strict=each.is_strict) for each in functions]

    def _tagged_call(self) -> str:
        return either([*map(self._tagged_function, self._demands.functions)])

    def _tagged_function(self, function: Function) -> str:
        open_key, close_key, open_value, close_value = map(self._tag, ARGUMENT_TAGS)

        def layout(key: str, value: str, types: list[str]) -> str:
            return f"{open_key} {key} {close_key} {open_value} {value} {close_value}"

        arguments = BareValues(self._grammar, function, names_types=False).arguments(layout)
        return f"{literal(function.name)} {arguments}"

    def _tag(self, spelling: str) -> str:
        return token(self._ids[spelling]) if spelling in self._ids else literal(spelling)


def _json_name(function: Function) -> str:
    return literal(json.dumps(function.name, ensure_ascii=False))
