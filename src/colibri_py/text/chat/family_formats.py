"""What GLM, Kimi Linear and OLMoE add to a chat template, and what stands in for a missing one."""

from dataclasses import dataclass
from pathlib import Path

from colibri_py.text.chat.templates.files import (
    DEFAULT,
    TEMPLATE_FILE,
    TemplateSource,
    find_templates,
)
from colibri_py.text.chat.templates.format import TemplateFormat
from colibri_py.text.tokenizers.base import Tokenizer
from colibri_py.text.tokenizers.config import TokenizerConfig

_GLM = """\
[gMASK]<sop>
{%- set thinks = enable_thinking is not false %}
{%- if thinks %}
<|system|>Reasoning Effort: {{ 'High' if reasoning_effort == 'high' else 'Max' }}
{%- endif %}
{%- set latest = namespace(question=0) %}
{%- for message in messages %}
    {%- if message.role == 'user' %}{% set latest.question = loop.index %}{% endif %}
{%- endfor %}
{%- for message in messages %}
    {%- if message.role == 'assistant' %}
        {%- set is_past = loop.index < latest.question and clear_thinking is not false %}
        {%- set reasoning = '' if is_past else message.reasoning_content | trim %}
        {{- '<|assistant|><think>' + reasoning + '</think>' + message.content | trim }}
    {%- else %}
        {{- ('<|user|>' if message.role == 'user' else '<|system|>') + message.content }}
    {%- endif %}
{%- endfor %}
<|assistant|><think>{{ '' if thinks else '</think>' }}"""

_KIMI_LINEAR = """\
{%- for message in messages %}
    {{- '<|im_' + message.role + '|>' + (message.name or message.role) }}
    {{- '<|im_middle|>' + message.content + '<|im_end|>' }}
{%- endfor %}
<|im_assistant|>assistant<|im_middle|>"""

# Its role headers are ordinary text. The spelling of its BOS and EOS is no mistake.
_OLMOE_END = "|||IP_ADDRESS|||"
_OLMOE = r"""|||IP_ADDRESS|||
{%- for message in messages %}
    {{- '<|' + message.role + '|>\n' + message.content }}
    {{- '|||IP_ADDRESS|||\n' if message.role == 'assistant' else '\n' }}
{%- endfor %}
{{- '<|assistant|>\n' }}"""


@dataclass(frozen=True)
class Family:
    """A family's way of chatting. Tokens are given by their spellings."""

    name: str
    built_in_template: str
    stop_tokens: tuple[str, ...]
    other_tokens: tuple[str, ...] = ()  # that the built-in template writes
    tools_template_from: str | None = None  # None if the family's tool calls cannot be read


FAMILIES = {
    "glm_moe_dsa": Family(
        "GLM",
        _GLM,
        stop_tokens=("<|endoftext|>", "<|user|>", "<|observation|>"),
        other_tokens=("[gMASK]", "<sop>", "<|system|>", "<|assistant|>", "<think>", "</think>"),
        tools_template_from="zai-org/GLM-5.2-FP8",
    ),
    "kimi_linear": Family(
        "Kimi Linear",
        _KIMI_LINEAR,
        stop_tokens=("<|im_end|>",),
        other_tokens=("<|im_system|>", "<|im_user|>", "<|im_assistant|>", "<|im_middle|>"),
    ),
    "olmoe": Family("OLMoE", _OLMOE, stop_tokens=(_OLMOE_END,)),
}


def load_family_format(
    family: Family, folder: Path, config: TokenizerConfig, tokenizer: Tokenizer
) -> TemplateFormat | None:
    """The folder's template, or else the built-in one; None if that does not fit the tokenizer."""
    sources = find_templates(folder, config)
    name = no_tools = ""
    if not sources:
        if not _fits_built_in(family, config, tokenizer):
            return None
        sources = {DEFAULT: TemplateSource(family.built_in_template, folder)}
        name = f"the built-in chat format of {family.name}"
        no_tools = (
            f"tools need {family.name}'s own chat template: download {TEMPLATE_FILE} from "
            f"{family.tools_template_from} on Hugging Face and put it in the model's folder"
        )
    if family.tools_template_from is None:
        no_tools = f"colibri does not support tools for {family.name}"

    known = tokenizer.control_ids
    stop_tokens = family.stop_tokens if _means_stop(family, config) else ()
    stop_ids = frozenset(known[spelling] for spelling in stop_tokens if spelling in known)
    return TemplateFormat(
        sources, config, tokenizer, name=name, no_tools=no_tools, more_stop_ids=stop_ids
    )


def _fits_built_in(family: Family, config: TokenizerConfig, tokenizer: Tokenizer) -> bool:
    if not _means_stop(family, config):
        return False
    return {*family.stop_tokens, *family.other_tokens} <= tokenizer.control_ids.keys()


def _means_stop(family: Family, config: TokenizerConfig) -> bool:
    """Where OLMoE's files name another EOS, its odd spelling is only a stand-in for an address."""
    named_end = config.named_tokens.get("eos_token", _OLMOE_END)
    return _OLMOE_END not in family.stop_tokens or named_end == _OLMOE_END
