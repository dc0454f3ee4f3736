"""Llama 3's calls, and the other templates that models with its layers have."""

import json

import pytest

from benchmarks.schemas import record
from colibri_py.errors import InputError
from colibri_py.models.chat_facts import ChatFacts
from tests.text import vocabularies
from tests.text.chats import two_calls, user
from tests.text.enforcing import XML_TEMPLATE, XML_TOKENS, tool, with_template, xml_call

FACTS = ChatFacts("Llama", syntax="llama3")
TAG = "<|python_tag|>"
TEMPLATE = """\
{{ tools | tojson if tools }}
{%- for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>
  {%- if not m.tool_calls %}{{ m.content }}
  {%- elif m.tool_calls | length > 1 %}{{ raise_exception('one call only') }}
  {%- else %}{% set f = m.tool_calls[0].function -%}
    {"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
  {%- endif %}
{%- endfor %}<|start_of_role|>assistant<|end_of_role|>"""
TOOLS = [tool("f", record(n={"enum": [1, 2]}), strict=True)]
CALL, PARSED = '{"name": "f", "parameters": {"n": 1}}', ("f", {"n": 1})
TYPED = '{"type": "function", ' + CALL[1:]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return with_template(tmp_path_factory.mktemp("llama"), TEMPLATE, [TAG], FACTS)


@pytest.mark.parametrize(
    ("reply", "text", "calls"),
    [
        (CALL, "", 1),
        (TAG + TYPED, "", 1),
        (f"{TAG}{CALL}; {CALL}\n", "", 2),
        (f"Wait.{TAG}{CALL}", "Wait.", 1),
        *[(text, text, 0) for text in (" Hi", '{"name": "Ann"}', f"So {CALL}", TAG + "print(1)")],
    ],
)
def test_replies(llama, reply, text, calls):
    assert llama.read(reply, tools=TOOLS) == ("", text, [PARSED] * calls)


def test_an_object_is_text_unless_a_call_may_be_meant(llama):
    as_json = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    for fields in ({}, {"tools": TOOLS, "tool_choice": "none"}, as_json):
        assert llama.read(CALL, **fields) == ("", CALL, [])
    assert llama.allows(TAG + CALL, **as_json)
    _, parser = llama.start(tools=TOOLS, tool_choice="none")
    assert parser.forbidden_ids() == [llama.tokenizer.control_ids[TAG]]


def test_calls_are_enforced(llama):
    for reply in (CALL, TYPED, f"Wait.{TAG}{CALL}"):
        assert llama.allows(reply, tools=TOOLS)
        assert not llama.allows(reply.replace("1", "3"), tools=TOOLS)
    assert llama.allows('{"name": "Ann"}', tools=TOOLS)
    for seed in range(4):
        (call,) = llama.random_reply(seed, tools=TOOLS, tool_choice="required").tool_calls
        assert json.loads(call.arguments) in ({"n": 1}, {"n": 2})


def test_several_calls_are_shown_in_turn(llama):
    turns = llama.prompt([user("Hi"), *two_calls(content="Wait.")]).split("<|start_of_role|>")
    bodies = [turn.partition("<|end_of_role|>")[2] for turn in turns[2:-1]]
    f, g = (json.dumps({"name": name, "parameters": {}}) for name in "fg")
    assert bodies == ["Wait.", f, "F", g, "G"]


@pytest.mark.parametrize(
    ("template", "error"),
    [
        ("{{ messages[0].content }}", "does not support tools"),
        (vocabularies.TEMPLATE, "does not support tools for Llama with this chat template"),
    ],
)
def test_tools_are_refused_where_calls_cannot_be_read(tmp_path, template, error):
    family = with_template(tmp_path, template, [TAG], FACTS)
    assert "Hi" in family.prompt()
    with pytest.raises(InputError, match=error):
        family.prompt(tools=TOOLS)


def test_a_fine_tune_keeps_its_tags(tmp_path):
    family = with_template(tmp_path, XML_TEMPLATE, [TAG, *XML_TOKENS], FACTS)
    assert family.read(xml_call(*PARSED), tools=TOOLS) == ("", "", [PARSED])
