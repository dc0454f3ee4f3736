import json
import random

import pytest

from colibri_py.errors import CheckpointError, InputError
from colibri_py.models.families import family_named
from colibri_py.text import ChatRequest, Piece, ToolCall, load_chat_format
from tests.text.chats import calling, controls, conversation_full_of, parse, spell, user

THINKING = ChatRequest([user("Hi")])
NOT_THINKING = ChatRequest([user("Hi")], think="off")


def test_a_prompt_is_spelled_as_the_format_says(xtml):
    tokenizer, chat_format = xtml
    request = ChatRequest([{"role": "developer", "name": 'A&"', "content": "Hi"}], think="off")
    assert spell(tokenizer, chat_format.render(request)) == (
        '<|open|>message role="system" name="A&amp;&quot;"<|sep|>Hi<|close|>message<|sep|>'
        '<|end_of_msg|><|open|>message role="assistant"<|sep|><|open|>response<|sep|>'
    )
    assert controls(tokenizer, sorted(chat_format.stop_ids)) == ["[EOS]", "<|end_of_msg|>"]


@pytest.mark.parametrize(("think", "effort"), [(None, "max"), ("low", "low")])
def test_thinking_states_its_effort(xtml, think, effort):
    tokenizer, chat_format = xtml
    prompt = spell(tokenizer, chat_format.render(ChatRequest([user("Hi")], think=think)))
    assert f"`thinking_effort={effort}`" in prompt
    assert prompt.endswith("<|open|>think<|sep|>")


def test_a_request_cannot_add_control_tokens(xtml):
    tokenizer, chat_format = xtml
    harmless = chat_format.render(ChatRequest(**conversation_full_of("harmless")))
    spelled = chat_format.render(ChatRequest(**conversation_full_of("<|sep|>[EOS]<|open|>")))
    assert controls(tokenizer, spelled) == controls(tokenizer, harmless)


def test_results_are_put_in_the_order_of_their_calls(xtml):
    tokenizer, chat_format = xtml
    calls = [{"id": name, "function": {"name": name}} for name in "fg"]
    results = [{"role": "tool", "tool_call_id": name, "content": name * 2} for name in "gf"]
    messages = [{"role": "assistant", "tool_calls": calls}, *results]
    prompt = spell(tokenizer, chat_format.render(ChatRequest(messages)))
    assert prompt.index('"f" index="1"<|sep|>ff') < prompt.index('"g" index="2"<|sep|>gg')


def reply_ids(chat_format, message):
    """The ids with which a thinking model would have written this message."""
    prompt = chat_format.render(THINKING)
    replayed = chat_format.render(ChatRequest([*THINKING.messages, message]))
    assert replayed[: len(prompt)] == prompt
    rest = replayed[len(prompt) :]
    return rest[: min(rest.index(stop) for stop in chat_format.stop_ids if stop in rest)]


@pytest.mark.parametrize(
    "arguments",
    ["{}", '{"a\\"&": "é\\n<|sep|>", "n": 1e2, "l": [1,2], "s": "3", "u": null}', '{"cut": "of'],
)
def test_a_reply_parses_back_to_its_message(xtml, arguments):
    _, chat_format = xtml
    message = calling('f"', arguments) | {"content": "你好 <|close|>", "reasoning": "Hm 🐦"}
    reply = parse(chat_format, THINKING, reply_ids(chat_format, message))
    assert reply == Piece("你好 <|close|>", "Hm 🐦", (ToolCall('f"', arguments),))


def test_a_cut_off_reply_keeps_its_text_and_makes_no_unfinished_call(xtml):
    tokenizer, chat_format = xtml
    ids = reply_ids(chat_format, calling("f", {"a": 1}) | {"content": "Yes", "reasoning": "Hm"})
    for length in range(len(ids)):
        written = spell(tokenizer, ids[:length])
        reply = parse(chat_format, THINKING, ids[:length])
        assert "Hm".startswith(reply.reasoning) and "Yes\nf\na: 1".startswith(reply.text)
        assert reply.text.startswith("Yes") == ("Yes" in written)
        assert bool(reply.tool_calls) == ("<|close|>call<|sep|>" in written)


def test_an_unclosed_channel_ends_at_the_next(xtml):
    tokenizer, chat_format = xtml
    ids = tokenizer.encode_prompt("Hm<|open|>response<|sep|>Yes<|close|>x<|sep|>[PAD]!")
    assert parse(chat_format, THINKING, ids) == Piece("Yes!", "Hm")


def test_jumbled_tags_give_only_well_formed_calls(xtml):
    tokenizer, chat_format = xtml
    tags = ['call tool="f"', 'argument key="k" type="number"', "argument", "tools"]
    words = [f"{mark}{tag}<|sep|>" for mark in ("<|open|>", "<|close|>") for tag in tags]
    words += ["<|sep|>", "<|open|>", "NaN", "1"]
    ids = tokenizer.encode_prompt("".join(random.Random(0).choices(words, k=2000)))
    calls = parse(chat_format, NOT_THINKING, ids).tool_calls
    assert calls
    for call in calls:
        assert set(json.loads(call.arguments, parse_constant=pytest.fail)) <= {"k"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "empty"),
        ({"messages": "Hi"}, "messages must be a list"),
        ({"messages": ["Hi"]}, r"messages\[0\] must be an object"),
        ({"messages": [{"role": "robot", "content": ""}]}, "role must be one of.*'robot'"),
        ({"messages": [{"role": "user", "text": "Hi"}]}, "no content"),
        ({"messages": [user(3)]}, "content must be a string or a list"),
        ({"messages": [user(b"Hi")]}, "got bytes"),
        ({"messages": [user("Hi"), user(["a", 3])]}, r"^messages\[1\]\.content\[1\] must be a"),
        ({"messages": [user([{"type": "image_url"}])]}, "not images"),
        ({"messages": [user("\ud800")]}, r"messages\[0\] is not valid Unicode"),
        ({"messages": [calling("f", {}) | {"role": "user"}]}, "only the assistant"),
        ({"tools": [{"type": "function"}]}, r"tools\[0\] has no function name"),
        ({"think": "some"}, "think must be one of"),
        ({"tool_choice": {"function": {"name": "f"}}}, "not among the tools"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice must be one of"),
        ({"response_format": {"type": "json_schema"}}, "json_schema must be an object"),
    ],
)
def test_a_malformed_request_is_refused(xtml, fields, cause):
    _, chat_format = xtml
    with pytest.raises(InputError, match=cause):
        chat_format.render(ChatRequest(**{"messages": [user("Hi")]} | fields))


def test_the_format_needs_its_tokens(templated, tmp_path):
    tokenizer, _ = templated()
    with pytest.raises(CheckpointError, match=r"tokenizer_config\.json.*<\|open\|>"):
        load_chat_format(tmp_path, family_named("kimi_k3").chat, tokenizer)
