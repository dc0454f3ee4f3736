"""A reply that goes on from the assistant's last message."""

import pytest

from colibri_py.errors import InputError
from colibri_py.text import ChatRequest, Piece
from colibri_py.text.chat.request import preamble_length
from tests.text.chats import calling, controls, parse, spell, user
from tests.text.enforcing import Family

END_OF_THOUGHT = {"glm": "</think>", "k3": "<|close|>think<|sep|><|open|>response<|sep|>"}


def continuing(content, think=None, **fields):
    messages = [user("Hi"), {"role": "assistant", "content": content, **fields}]
    return ChatRequest(messages, think=think, continue_final_message=True)


def added_to_prompt(family, request):
    fresh = ChatRequest(request.messages[:-1], think=request.think)
    before, after = (spell(family.tokenizer, family.format.render(r)) for r in (fresh, request))
    assert after.startswith(before)
    return after.removeprefix(before)


def reply(family, request, text):
    return parse(family.format, request, family.tokenizer.encode(text, allow_control=True))


@pytest.mark.parametrize("name", ["k3", "glm", "granite"])
def test_the_prompt_ends_with_the_text_and_the_reply_is_only_what_is_new(name, tmp_path):
    family, request = Family(name, tmp_path), continuing("A list: ", "off")
    assert added_to_prompt(family, request) == "A list: "
    assert reply(family, request, "\n[1]") == Piece("\n[1]")
    assert added_to_prompt(family, continuing("", "off")) == ""


@pytest.mark.parametrize("name", END_OF_THOUGHT)
def test_a_message_with_an_answer_has_done_its_thinking(name, tmp_path):
    family, request = Family(name, tmp_path), continuing("It is", reasoning_content="Hm")
    assert added_to_prompt(family, request) == f"Hm{END_OF_THOUGHT[name]}It is"
    assert reply(family, request, " blue") == Piece(" blue")


@pytest.mark.parametrize("name", END_OF_THOUGHT)
def test_a_message_with_only_reasoning_thinks_on(name, tmp_path):
    family, request = Family(name, tmp_path), continuing("", reasoning_content="Hm")
    assert added_to_prompt(family, request) == "Hm"
    assert reply(family, request, f", so{END_OF_THOUGHT[name]}Yes") == Piece("Yes", ", so")


@pytest.mark.parametrize("name", ["k3", "glm"])
def test_the_message_stays_text(name, tmp_path):
    family = Family(name, tmp_path)
    spellings = "x" + "".join(family.tokenizer.control_ids)
    plain, spelled = (
        family.format.render(continuing(text, reasoning_content=text)) for text in ("x", spellings)
    )
    assert controls(family.tokenizer, spelled) == controls(family.tokenizer, plain)


def test_the_system_prompt_is_still_shared(templated):
    _, chat_format = templated()
    messages = [{"role": "system", "content": "Be brief."}, *continuing("A").messages]
    request = ChatRequest(messages, continue_final_message=True)
    assert preamble_length(chat_format, request, chat_format.render(request)) > len("Be brief.")


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([user("Hi")], "that is the assistant's"),
        ([user("Hi"), calling("f", "{}")], "tool calls cannot be continued"),
        ([{"role": "assistant", "content": "A"}], "another message before it"),
    ],
)
def test_what_cannot_be_continued(xtml, messages, cause):
    with pytest.raises(InputError, match=cause):
        xtml[1].render(ChatRequest(messages, continue_final_message=True))
