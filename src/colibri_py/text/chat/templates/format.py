"""The chat format of a model that ships a Jinja template."""

from collections.abc import Mapping, Sequence

from colibri_py.text.chat.control_marks import ControlMarks
from colibri_py.text.chat.length import SHORT_PROMPT, check_length, count_tokens
from colibri_py.text.chat.reading import read_conversation
from colibri_py.text.chat.request import ChatRequest
from colibri_py.text.chat.templates.files import DEFAULT, TOOL_USE, TemplateSource
from colibri_py.text.chat.templates.layout import TemplateLayout
from colibri_py.text.chat.tools import read_tools
from colibri_py.text.replies.pieces import ReplyParser
from colibri_py.text.replies.template_parser import TemplateParser
from colibri_py.text.tokenizers.base import Tokenizer
from colibri_py.text.tokenizers.config import TokenizerConfig


class TemplateFormat:
    """The `ChatFormat` of a folder's templates. Given a `no_tools` reason, it takes none."""

    def __init__(
        self,
        sources: Mapping[str, TemplateSource],
        config: TokenizerConfig,
        tokenizer: Tokenizer,
        *,
        name: str = "",
        no_tools: str = "",
        more_stop_ids: frozenset[int] = frozenset(),
    ) -> None:
        self._tokenizer = tokenizer
        self._marks = ControlMarks(tokenizer)
        layouts = {
            use: TemplateLayout(source, config, tokenizer, self._marks, name, no_tools)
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
        return TemplateParser(self._tokenizer, prompt_ids, tools, may_call=may_call)

    def _write(self, request: ChatRequest) -> str:
        layout = self._with_tools if request.tools else self._plain
        return layout.write(read_conversation(request, self._tokenizer, thinks=layout.thinks))
