"""Reasoning whose tags are plain letters, as Granite 3.3 writes it."""

import pytest

from colibri_py.models.chat_facts import ChatFacts
from tests.text.chats import WEATHER, user
from tests.text.enforcing import with_template
from tests.text.vocabularies import TEMPLATE

FACTS = ChatFacts("Granite")
ASKING = "{{ 'Use <think></think>, then <response></response>.' if thinking }}" + TEMPLATE
AS_JSON = {"response_format": {"type": "json_object"}}


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return with_template(tmp_path_factory.mktemp("granite"), ASKING, [], FACTS)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<think>a </th b</think><response>Yes.</response>\n", ("a </th b", "Yes.", [])),
        ("<think>Hm.</think>\n\nYes.</response>", ("Hm.", "Yes.</response>", [])),
        ("<think></think><response>A </response> tag</response>", ("", "A </response> tag", [])),
        ('<think>Hm.</think><|tool_call|>[{"name": "weather"}]', ("Hm.", "", [("weather", {})])),
        ("<thin> and <think>", ("", "<thin> and <think>", [])),
    ],
)
def test_replies(granite, reply, expected):
    assert granite.read(reply, think="max", tools=[WEATHER]) == expected


def test_an_enforced_answer_may_follow_reasoning(granite):
    assert granite.allows("<think>a < b</think>{}", think="max", **AS_JSON)
    assert granite.allows("{}", think="max", **AS_JSON)
    assert not granite.allows("<think>Hm.</think>No</think>{}", think="max", **AS_JSON)


def test_the_prompt_may_open_the_reasoning(tmp_path):
    family = with_template(tmp_path, TEMPLATE + "{{ '<think>\\n' }}", [], FACTS)
    assert family.read("Hm.</think>Yes.") == ("Hm.", "Yes.", [])
    assert family.allows("Hm.</think>{}", **AS_JSON)
    assert not family.allows("{}", **AS_JSON)
    messages = [user("Hi"), {"role": "assistant", "content": "", "reasoning_content": "H"}]
    reply = family.read("m.</think>Yes.", messages=messages, continue_final_message=True)
    assert reply == ("m.", "Yes.", [])


def test_the_tags_are_text_for_a_model_that_does_not_think(tmp_path):
    reply = "<think>Hm.</think>Yes."
    assert with_template(tmp_path, TEMPLATE, [], FACTS).read(reply) == ("", reply, [])
