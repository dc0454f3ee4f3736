"""Kimi K3's tokenizer and chat format against cases from Moonshot AI's own rules."""

import hashlib
import json

import pytest

from colibri_py.models.families import family_named
from colibri_py.text import ChatRequest, load_chat_format, load_tokenizer
from tests.text.chats import parse


@pytest.fixture(scope="module")
def models(golden):
    """Tokenizer and format, by the key under which a case gives its ids."""
    loaded = {}
    for key, name in (("ids", "kimi-k3-real"), ("tiny_ids", "kimi-k3-tiny")):
        tokenizer = load_tokenizer(golden / name)
        loaded[key] = (
            tokenizer,
            load_chat_format(golden / name, family_named("kimi_k3").chat, tokenizer),
        )
    return loaded


def read(golden, name, key):
    cases = json.loads((golden / name).read_bytes())[key]
    assert cases
    return cases


def to_request(options):
    think = options.get("thinking_effort") if options.get("thinking", True) else "off"
    fields = {key: options.get(key) for key in ("tools", "tool_choice", "response_format")}
    return ChatRequest(options["messages"], think=think, **fields)


@pytest.mark.parametrize("key", ["ids", "tiny_ids"])
def test_tokenizer_cases(golden, models, key):
    tokenizer, _ = models[key]
    for case in read(golden, "kimi-k3-real/tokenizer_cases.json", "cases"):
        ids = tokenizer.encode(case["text"], allow_control=case["allow_special"])
        assert ids == case[key], case["name"]
        assert b"".join(map(tokenizer.token_bytes, ids)).decode() == case["text"]


def test_long_texts_are_cut_at_the_same_places(golden, models):
    tokenizer, _ = models["ids"]
    for case in read(golden, "kimi-k3-real/tokenizer_cases.json", "long_cases"):
        ids = tokenizer.encode(case["unit"] * case["repeat"] + case["suffix"], allow_control=False)
        digest = hashlib.sha256(",".join(map(str, ids)).encode()).hexdigest()
        assert (len(ids), digest) == (case["count"], case["sha256"]), case["name"]


@pytest.mark.parametrize("key", ["ids", "tiny_ids"])
def test_chat_cases(golden, models, key):
    tokenizer, chat_format = models[key]
    end_of_message = tokenizer.control_ids["<|end_of_msg|>"]
    for case in read(golden, "kimi-k3-real/chat_cases.json", "cases"):
        options = case["request"]
        ids = chat_format.render(to_request(options))
        # A ChatRequest always has an effort and asks for a reply. Where a case does not, that
        # one message is cut from our prompt.
        if options.get("thinking_effort", "max") is None:
            ids = ids[ids.index(end_of_message) + 1 :]
        if not options.get("add_generation_prompt", True):
            ids = ids[: len(ids) - ids[::-1].index(end_of_message)]
        assert ids == case[key], case["name"]


def test_replies_of_the_tiny_model(golden, models):
    _, chat_format = models["tiny_ids"]
    for case in read(golden, "kimi-k3-tiny/expected.json", "chats"):
        request = to_request(case["request"])
        assert chat_format.render(request) == case["ids"]
        *ids, stop = case["greedy_ids"]
        assert stop in chat_format.stop_ids

        reply = parse(chat_format, request, ids)
        assert case["parsed"] == {
            "reasoning_content": reply.reasoning or None,
            "content": reply.text,
            "tool_calls": [
                {"name": call.name, "arguments": json.loads(call.arguments)}
                for call in reply.tool_calls
            ],
        }
