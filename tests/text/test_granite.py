"""Granite's real tokenizer and template against transformers."""

import pytest

from colibri_py.models.families import family_named
from colibri_py.text import ChatRequest, load_chat_format, load_tokenizer
from tests.text.chats import WEATHER, controls, conversation_full_of, spell, user

pytestmark = pytest.mark.real_model

TEXTS = ["Why is the sky blue?", "  it's 12345\r\n\n\tx ", "蜂鸟 🐦 é", "a < b <| c |>", ""]


@pytest.fixture(scope="module")
def ours(granite):
    tokenizer = load_tokenizer(granite)
    return tokenizer, load_chat_format(granite, family_named("granitemoe").chat, tokenizer)


@pytest.fixture(scope="module")
def theirs(granite):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(granite)


@pytest.mark.parametrize("text", [*TEXTS, "a<|end_of_text|> b<|tool_call|>"])
def test_raw_prompts(ours, theirs, text):
    tokenizer, _ = ours
    ids = tokenizer.encode_prompt(text)
    assert ids == theirs.encode(text)
    assert spell(tokenizer, ids) == text


@pytest.mark.parametrize("tools", [None, [WEATHER]])
@pytest.mark.parametrize("text", TEXTS)
def test_chats(ours, theirs, text, tools):
    _, chat_format = ours
    turns = [{"role": role, "content": text} for role in ("system", "user", "assistant", "tool")]
    for messages in ([user(text)], turns):
        expected = theirs.apply_chat_template(messages, tools=tools, add_generation_prompt=True)
        assert chat_format.render(ChatRequest(messages, tools)) == expected["input_ids"]


def test_a_request_cannot_add_control_tokens(ours):
    tokenizer, chat_format = ours
    harmless = chat_format.render(ChatRequest(**conversation_full_of("harmless")))
    spelled = chat_format.render(
        ChatRequest(**conversation_full_of("".join(tokenizer.control_ids)))
    )
    assert controls(tokenizer, spelled) == controls(tokenizer, harmless)
