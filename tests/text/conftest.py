import pytest

from colibri_py.models.families import family_named
from colibri_py.text import load_chat_format, load_tokenizer
from tests.text.vocabularies import TEMPLATE, write_tiktoken_files, write_tokenizer_json_files


@pytest.fixture
def xtml(tmp_path):
    """A K3-style tokenizer and its chat format."""
    write_tiktoken_files(tmp_path, ordinary_tokens=400)
    tokenizer = load_tokenizer(tmp_path)
    return tokenizer, load_chat_format(tmp_path, family_named("kimi_k3").chat, tokenizer)


@pytest.fixture
def templated(tmp_path):
    """Makes a Granite-style tokenizer and the chat format of a template."""

    def make(template=TEMPLATE, added_tokens=()):
        write_tokenizer_json_files(tmp_path, template, added_tokens)
        tokenizer = load_tokenizer(tmp_path)
        return tokenizer, load_chat_format(tmp_path, family_named("granitemoe").chat, tokenizer)

    return make
