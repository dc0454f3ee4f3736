"""Finds a model's tokenizer and chat format. Each library is imported only if it is needed."""

from importlib import import_module
from pathlib import Path

from colibri_py.files import is_present, read_json_table
from colibri_py.models.chat_facts import ChatFacts
from colibri_py.text.chat.request import ChatFormat
from colibri_py.text.tokenizers.base import Tokenizer
from colibri_py.text.tokenizers.config import TokenizerConfig
from colibri_py.weights.sources.gguf.header import is_gguf


def load_tokenizer(folder: Path) -> Tokenizer | None:
    """A GGUF file's, or a folder's `tiktoken.model` or `tokenizer.json`; None if there is none."""
    if is_gguf(folder):
        from colibri_py.text.tokenizers.gguf.tokenizer import load_gguf_tokenizer

        return load_gguf_tokenizer(folder)
    if is_present(path := folder / "tiktoken.model"):
        from colibri_py.text.tokenizers.from_tiktoken import read_tiktoken

        return read_tiktoken(path, TokenizerConfig(folder))
    if is_present(path := folder / "tokenizer.json"):
        from colibri_py.text.tokenizers.from_json import JsonTokenizer

        return JsonTokenizer(read_json_table(path), path, TokenizerConfig(folder))
    return None


def load_chat_format(folder: Path, family: ChatFacts, tokenizer: Tokenizer) -> ChatFormat | None:
    """The family's own syntax, the model's template or a built-in one; None if there is none."""
    config = TokenizerConfig(folder)
    if family.syntax:
        syntax = import_module(f"colibri_py.text.syntaxes.{family.syntax}")
        own: ChatFormat | None = syntax.load_format(family, folder, config, tokenizer)
        return own

    from colibri_py.text.chat.templates.choice import load_template_format

    return load_template_format(family, folder, config, tokenizer)
