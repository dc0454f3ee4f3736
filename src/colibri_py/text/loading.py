"""Finds a folder's tokenizer and chat format. Each library is imported only if it is needed."""

from pathlib import Path

from colibri_py.files import is_present
from colibri_py.text.chat.request import ChatFormat
from colibri_py.text.chat.xtml_format import XtmlFormat
from colibri_py.text.tokenizers.base import Tokenizer
from colibri_py.text.tokenizers.config import TokenizerConfig


def load_tokenizer(folder: Path) -> Tokenizer | None:
    """Load `tiktoken.model` or else `tokenizer.json`; None if the folder has neither."""
    if is_present(path := folder / "tiktoken.model"):
        from colibri_py.text.tokenizers.from_tiktoken import TiktokenTokenizer

        return TiktokenTokenizer(path, TokenizerConfig(folder))
    if is_present(path := folder / "tokenizer.json"):
        from colibri_py.text.tokenizers.from_json import JsonTokenizer

        return JsonTokenizer(path, TokenizerConfig(folder))
    return None


def load_chat_format(folder: Path, model_type: str, tokenizer: Tokenizer) -> ChatFormat | None:
    """Kimi K3's format, the folder's Jinja template or a built-in one; None if there is none."""
    config = TokenizerConfig(folder)
    if model_type in ("kimi_k3", "kimi_k31"):
        return XtmlFormat(tokenizer, config.path)

    from colibri_py.text.chat.family_formats import FAMILIES, load_family_format
    from colibri_py.text.chat.templates.files import find_templates
    from colibri_py.text.chat.templates.format import TemplateFormat

    if model_type in FAMILIES:
        return load_family_format(FAMILIES[model_type], folder, config, tokenizer)
    sources = find_templates(folder, config)
    return TemplateFormat(sources, config, tokenizer) if sources else None
