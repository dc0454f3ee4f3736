"""The chat format of a model that ships a Jinja template."""

from collections.abc import Mapping, Sequence

from colibri_py.text.chat.control_marks import ControlMarks
from colibri_py.text.chat.conversation import Conversation, Message
from colibri_py.text.chat.length import SHORT_PROMPT, check_length, count_tokens
from colibri_py.text.chat.reading import read_conversation, read_response_format
from colibri_py.text.chat.request import ChatRequest
from colibri_py.text.chat.templates.files import DEFAULT, TOOL_USE, TemplateSource
from colibri_py.text.chat.templates.layout import TemplateLayout
from colibri_py.text.chat.tools import read_tools
from colibri_py.text.enforce.enforcer import Turn
from colibri_py.text.replies.pieces import ReplyParser
from colibri_py.text.replies.template_parser import END_THINK, THINK, TemplateParser, final_tag
from colibri_py.text.tokenizers.base import Tokenizer, decode
from colibri_py.text.tokenizers.config import TokenizerConfig


class TemplateFormat:
    """The `ChatFormat` of a folder's templates. Given a `no_tools` reason, it takes none.

    A family's own syntax overrides `parser` and `turn`, and these attributes.

    Attributes:
        layout_type: What writes the prompt.
        parser_type: What reads the reply, unless `parser` is overridden.
        needed_tokens: A vocabulary that lacks one of these control tokens is refused.
    """

    layout_type: type[TemplateLayout] = TemplateLayout
    parser_type: type[TemplateParser] = TemplateParser
    needed_tokens: tuple[str, ...] = ()

    def __init__(
        self,
        sources: Mapping[str, TemplateSource],
        config: TokenizerConfig,
        tokenizer: Tokenizer,
        *,
        name: str = "",
        no_tools: str = "",
        more_stop_ids: frozenset[int] = frozenset(),
        has_xml_calls: bool = False,
    ) -> None:
        self._has_xml_calls = has_xml_calls
        self._tokenizer = tokenizer
        self._marks = ControlMarks(tokenizer)
        layouts = {
            use: self.layout_type(source, config, tokenizer, self._marks, name, no_tools)
            for use, source in sources.items()
        }
        self._plain = layouts.get(DEFAULT) or layouts[TOOL_USE]
        self._with_tools = layouts.get(TOOL_USE, self._plain)
        self.stop_ids = tokenizer.stop_ids | more_stop_ids

    def render(self, request: ChatRequest) -> list[int]:
        prompt = self._write(request)
        check_length(self._marks.segments(prompt), len(prompt), self._tokenizer, request.context)
        return self._marks.encode(prompt)

    def count(self, request: ChatRequest) -> int:
        prompt = self._write(request)
        if len(prompt) <= SHORT_PROMPT:
            return len(self._marks.encode(prompt))
        return count_tokens(self._marks.segments(prompt), self._tokenizer)

    def parser(self, request: ChatRequest, prompt_ids: Sequence[int]) -> ReplyParser:
        tools = read_tools(request.tools, "tools")
        may_call = request.tool_choice != "none"
        unfinished = self._read(request).unfinished if request.continue_final_message else None
        is_free = request.tool_choice not in (None, "auto") or not read_response_format(
            request.response_format
        )
        layout = self._layout(request)
        return self.parser_type(
            self._tokenizer,
            self._opening(prompt_ids, unfinished),
            tools,
            may_call=may_call,
            is_answering=bool(unfinished and unfinished.text),
            calls_need_tags=not is_free,
            spells_thinking=layout.spells_thinking,
            wraps_answer=layout.wraps_answer,
            has_xml_calls=self._has_xml_calls,
        )

    def turn(self, request: ChatRequest, prompt_ids: Sequence[int]) -> Turn:
        from colibri_py.text.enforce.demands import Demands
        from colibri_py.text.enforce.template_turn import TemplateTurn

        chat = self._read(request)
        layout = self._layout(request)
        opening = self._opening(prompt_ids, chat.unfinished)
        tag = final_tag(opening, self._tokenizer, spells_thinking=layout.spells_thinking)
        is_answering = tag == END_THINK or bool(chat.unfinished and chat.unfinished.text)
        return TemplateTurn(
            self._tokenizer,
            Demands.of(chat, chat.tools),
            is_thinking=tag == THINK and not is_answering,
            may_think=layout.thinks and not is_answering,
            spells_thinking=layout.spells_thinking,
            has_xml_calls=self._has_xml_calls,
        )

    def _opening(self, prompt_ids: Sequence[int], unfinished: Message | None) -> Sequence[int]:
        """The prompt without the reasoning that is to be continued, so that it ends in its tag."""
        if not unfinished or unfinished.text:
            return prompt_ids
        end = len(prompt_ids)
        while end and not self._tokenizer.is_control(prompt_ids[end - 1]):
            end -= 1
        if THINK in self._tokenizer.control_ids:
            return prompt_ids[:end]
        letters = decode(self._tokenizer, prompt_ids[end:]).removesuffix(unfinished.reasoning)
        return [*prompt_ids[:end], *self._tokenizer.encode(letters, allow_control=False)]

    def _layout(self, request: ChatRequest) -> TemplateLayout:
        return self._with_tools if request.tools else self._plain

    def _read(self, request: ChatRequest) -> Conversation:
        return read_conversation(request, self._tokenizer, thinks=self._layout(request).thinks)

    def _write(self, request: ChatRequest) -> str:
        return self._layout(request).write(self._read(request))
