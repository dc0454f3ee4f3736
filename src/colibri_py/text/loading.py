"""Finds a folder's tokenizer and chat format. Each library is imported only if it is needed."""

from importlib import import_module
from pathlib import Path

from colibri_py.files import is_present
from colibri_py.models.chat_facts import ChatFacts
from colibri_py.text.chat.request import ChatFormat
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


def load_chat_format(folder: Path, family: ChatFacts, tokenizer: Tokenizer) -> ChatFormat | None:
    """The family's own syntax, the folder's template or a built-in one; None if there is none."""
    config = TokenizerConfig(folder)
    if family.syntax:
        syntax = import_module(f"colibri_py.text.syntaxes.{family.syntax}")
        own: ChatFormat | None = syntax.load_format(family, folder, config, tokenizer)
        return own

    from colibri_py.text.chat.templates.choice import load_template_format

    return load_template_format(family, folder, config, tokenizer)
