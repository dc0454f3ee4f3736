"""Llama 3's tool calls. Many models share Llama's layers, so the template says if these apply."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from colibri_py.models.chat_facts import ChatFacts
from colibri_py.text.chat.request import ChatFormat, ChatRequest
from colibri_py.text.chat.templates.choice import load_template_format
from colibri_py.text.chat.templates.files import find_templates
from colibri_py.text.chat.templates.format import TemplateFormat
from colibri_py.text.enforce.enforcer import Turn
from colibri_py.text.replies.tool_calls import OPEN_CALL
from colibri_py.text.syntaxes.llama3.parser import PYTHON_TAG, Llama3Parser
from colibri_py.text.tokenizers.base import Tokenizer
from colibri_py.text.tokenizers.config import TokenizerConfig


def load_format(
    family: ChatFacts, folder: Path, config: TokenizerConfig, tokenizer: Tokenizer
) -> ChatFormat | None:
    text = "".join(source.text for source in find_templates(folder, config).values())
    if OPEN_CALL not in text:  # which fine-tunes such as Hermes write
        if '"parameters": ' in text and PYTHON_TAG in tokenizer.control_ids:
            return load_template_format(family, folder, config, tokenizer, Llama3Format)
        if "tools" in text:  # It would offer them, and the calls would come back as text.
            family = replace(family, name=f"{family.name} with this chat template", has_tools=False)
    return load_template_format(family, folder, config, tokenizer)


class Llama3Format(TemplateFormat):
    parser_type = Llama3Parser

    def turn(self, request: ChatRequest, prompt_ids: Sequence[int]) -> Turn:
        from colibri_py.text.enforce.demands import Demands
        from colibri_py.text.syntaxes.llama3.turn import Llama3Turn

        chat = self._read(request)
        return Llama3Turn(self._tokenizer, Demands.of(chat, chat.tools))
