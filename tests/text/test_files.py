"""Tokenizer and template files mean what they mean to transformers."""

import json

import pytest

from colibri_py.models.families import family_named
from colibri_py.text import ChatRequest, load_chat_format, load_tokenizer
from tests.text.chats import WEATHER, spell, user
from tests.text.vocabularies import END_OF_TEXT, write_tokenizer_json_files

CONFIG = "tokenizer_config.json"
PLAIN = "plain {{ messages[0].content }}"
TOOLS = "{% for tool in tools %}{{ tool.function.name }} {% endfor %}{{ messages[0].content }}"
NAMED = [{"name": "tool_use", "template": TOOLS}, {"name": "default", "template": PLAIN}]
ADDED = {"267": {"content": "<new>", "special": True, "rstrip": True}}
STRIPPING = {"264": {"content": "<|start_of_role|>", "special": True, "rstrip": True}}

# The files that differ from the usual, and the tokens of the prompt without tools and with them.
CASES = {
    "named": ({CONFIG: {"chat_template": NAMED}}, "plain Hi", "weather Hi"),
    "folder": (
        {"chat_template.jinja": PLAIN, "additional_chat_templates/tool_use.jinja": TOOLS},
        "plain Hi",
        "weather Hi",
    ),
    "file over list": ({CONFIG: {"chat_template": NAMED}, "chat_template.jinja": "a"}, "a", None),
    "CRLF": ({"chat_template.jinja": "{% if true %}\r\na\r\n{% endif %}\r\nb\r\n"}, "a\nb", None),
    "added in the config": (
        {CONFIG: {"added_tokens_decoder": ADDED, "chat_template": "<new>  a"}},
        "<new>a",
        None,
    ),
    "changed in the config": (
        {CONFIG: {"added_tokens_decoder": STRIPPING, "chat_template": "<|start_of_role|>  a"}},
        "<|start_of_role|>a",
        None,
    ),
    "added_tokens.json": (
        {"added_tokens.json": {"<new>": 267}, "chat_template.jinja": "<new>"},
        "<new>",
        None,
    ),
    "other names": (
        {
            CONFIG: {
                "sep_token": "<|tool_call|>",
                "eot_token": END_OF_TEXT,
                "chat_template": "{{ sep_token }}{{ eot_token }}",
            }
        },
        f"<|tool_call|>{END_OF_TEXT}",
        None,
    ),
    "older map": (
        {
            "special_tokens_map.json": {"eos_token": "<|tool_call|>"},
            "chat_template.jinja": "{{ eos_token }}",
        },
        "<|tool_call|>",
        None,
    ),
    "add_bos_token": ({CONFIG: {"add_bos_token": True, "chat_template": "a"}}, "a", None),
}


def write(folder, files):
    write_tokenizer_json_files(folder, None)
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        if name == CONFIG:
            content = json.loads(path.read_text()) | content
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    tokenizer = load_tokenizer(folder)
    return tokenizer, load_chat_format(folder, family_named("granitemoe").chat, tokenizer)


@pytest.mark.parametrize("case", CASES)
def test_what_the_files_mean(tmp_path, case):
    files, plain, with_tools = CASES[case]
    tokenizer, chat_format = write(tmp_path, files)
    ids = chat_format.render(ChatRequest([user("Hi")]))
    assert spell(tokenizer, ids) == plain and ids == tokenizer.encode_prompt(plain)
    assert tokenizer.is_control(ids[0]) == plain.startswith("<")
    if with_tools:
        ids = chat_format.render(ChatRequest([user("Hi")], [WEATHER]))
        assert spell(tokenizer, ids) == with_tools


@pytest.mark.parametrize("case", CASES)
def test_transformers_agrees(tmp_path, case):
    files, _, with_tools = CASES[case]
    tokenizer, chat_format = write(tmp_path, files)
    theirs = pytest.importorskip("transformers").PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert tokenizer.encode_prompt("a <new> b") == theirs.encode("a <new> b")
    for tools in [None, [WEATHER]] if with_tools else [None]:
        expected = theirs.apply_chat_template([user("Hi")], tools=tools)["input_ids"]
        assert chat_format.render(ChatRequest([user("Hi")], tools)) == expected


def test_a_processors_template_serves_where_there_is_no_other(tmp_path):
    tokenizer, chat_format = write(tmp_path, {"chat_template.json": {"chat_template": PLAIN}})
    assert spell(tokenizer, chat_format.render(ChatRequest([user("Hi")]))) == "plain Hi"
