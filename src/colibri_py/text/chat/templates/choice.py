"""Choosing between a folder's chat template and the one that its family has built in."""

from pathlib import Path

from colibri_py.models.chat_facts import ChatFacts
from colibri_py.text.chat.request import require_tokens
from colibri_py.text.chat.templates.files import (
    DEFAULT,
    TEMPLATE_FILE,
    TemplateSource,
    find_templates,
)
from colibri_py.text.chat.templates.format import TemplateFormat
from colibri_py.text.replies.tool_calls import OPEN_CALL
from colibri_py.text.replies.xml_calls import OPEN_FUNCTION, OPEN_PARAMETER
from colibri_py.text.tokenizers.base import Tokenizer
from colibri_py.text.tokenizers.config import TokenizerConfig


def load_template_format(
    family: ChatFacts,
    folder: Path,
    config: TokenizerConfig,
    tokenizer: Tokenizer,
    format_type: type[TemplateFormat] = TemplateFormat,
) -> TemplateFormat | None:
    """The folder's template, or else the built-in one; None if that does not fit the tokenizer."""
    known = tokenizer.control_ids
    named_end = config.named_tokens.get("eos_token", family.eos_token)
    has_usual_end = family.eos_token in (None, named_end)
    sources = find_templates(folder, config)
    name = no_tools = ""
    if not sources:
        fits = has_usual_end and {*family.stop_tokens, *family.other_tokens} <= known.keys()
        if family.built_in_template is None or not fits:
            return None
        sources = {DEFAULT: TemplateSource(family.built_in_template, folder)}
        name = f"the built-in chat format of {family.name}"
        no_tools = (
            f"tools need {family.name}'s own chat template: download {TEMPLATE_FILE} from "
            f"{family.tools_template_from} on Hugging Face and put it in the model's folder"
            if config.has_folder
            else f"tools need {family.name}'s own chat template, which this GGUF file lacks"
        )
    require_tokens(format_type.needed_tokens, tokenizer, config.path, family.name)
    text = "".join(source.text for source in sources.values())
    has_xml_calls = OPEN_CALL in known and all(
        tag in text for tag in (OPEN_CALL, OPEN_FUNCTION, OPEN_PARAMETER)
    )
    if not family.has_tools:
        no_tools = f"colibri does not support tools for {family.name}"
    elif OPEN_FUNCTION in text and not has_xml_calls:  # as Functionary writes JSON after it
        no_tools = f"colibri cannot read this model's tool calls, which begin with {OPEN_FUNCTION}"

    stop_tokens = family.stop_tokens if has_usual_end else ()
    stop_ids = frozenset(known[spelling] for spelling in stop_tokens if spelling in known)
    return format_type(
        sources,
        config,
        tokenizer,
        name=name,
        no_tools=no_tools,
        more_stop_ids=stop_ids,
        has_xml_calls=has_xml_calls,
    )
