"""Gemma 4's chats. The folder's template writes the prompt, and a reply looks like this:

<|channel>thought
REASONING
<channel|>ANSWER<|tool_call>call:NAME{city:<|"|>Oslo<|"|>,days:[1,2]}<tool_call|>
"""

from pathlib import Path

from colibri_py.models.chat_facts import ChatFacts
from colibri_py.text.chat.request import ChatFormat
from colibri_py.text.chat.templates.choice import load_template_format
from colibri_py.text.syntaxes.gemma4.format import GemmaFormat
from colibri_py.text.syntaxes.gemma4.marks import STOP_TOKENS
from colibri_py.text.tokenizers.base import Tokenizer
from colibri_py.text.tokenizers.config import TokenizerConfig


def load_format(
    family: ChatFacts, folder: Path, config: TokenizerConfig, tokenizer: Tokenizer
) -> ChatFormat | None:
    chat_format = load_template_format(family, folder, config, tokenizer, GemmaFormat)
    if chat_format:
        chat_format.stop_ids |= {tokenizer.control_ids[spelling] for spelling in STOP_TOKENS}
    return chat_format
