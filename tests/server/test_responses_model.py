"""The Responses API over a model that computes: the tiny Kimi K3, with its reference's chats."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.cli.command import EXACT
from tests.server.process import serving

GREEDY = {"model": "any", "temperature": 0}


@pytest.fixture(scope="module")
def client(golden):
    with serving(golden / "kimi-k3-tiny", *EXACT) as server:
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="module")
def chats(golden):
    expected = json.loads((golden / "kimi-k3-tiny" / "expected.json").read_text())
    return {chat["name"]: chat for chat in expected["chats"]}


def request_of(chat):
    request = chat["request"]
    tools = [{"type": "function", **tool["function"]} for tool in request.get("tools", [])]
    effort = {} if request.get("thinking", True) else {"effort": "none"}
    return {"input": request["messages"], "tools": tools, "reasoning": effort, **GREEDY}


@pytest.mark.parametrize("name", ["chat_think", "chat_plain", "chat_tool"])
def test_it_gets_the_golden_chats(client, chats, name):
    chat, parsed = chats[name], chats[name]["parsed"]
    response = client.responses.create(**request_of(chat))
    thoughts = [item.content[0].text for item in response.output if item.type == "reasoning"]
    calls = [item for item in response.output if item.type == "function_call"]
    calls = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls]

    assert (response.output_text, calls) == (parsed["content"], parsed["tool_calls"])
    assert "".join(thoughts) == (parsed["reasoning_content"] or "")
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (len(chat["ids"]), len(chat["greedy_ids"]))
    again = client.responses.create(**request_of(chat), max_output_tokens=1)
    assert again.usage.input_tokens_details.cached_tokens == len(chat["ids"])


def test_logprobs_are_those_of_the_text_without_reasoning_or_markup(client, chats):
    request = request_of(chats["chat_think"])
    request |= {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    thought, message = client.responses.create(**request).output
    (part,) = message.content
    assert thought.type == "reasoning"
    assert b"".join(bytes(token.bytes) for token in part.logprobs) == part.text.encode()
    for token in part.logprobs:
        best, second = token.top_logprobs
        assert second.logprob < best.logprob == token.logprob <= 0

    events = client.responses.create(**request, stream=True)
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    streamed = [(token.token, token.logprob) for event in deltas for token in event.logprobs]
    assert streamed == [(token.token, token.logprob) for token in part.logprobs]


class Order(pydantic.BaseModel):
    size: Literal["small", "large"]
    to_go: bool


def test_parse_gets_an_instance_of_its_format(client):
    request = {"input": "Coffee?", "reasoning": {"effort": "none"}, "text_format": Order, **GREEDY}
    whole = client.responses.parse(**request).output_parsed
    with client.responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == whole
    assert isinstance(whole, Order)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "name": "Order"}])
def test_a_strict_tool_that_is_chosen_is_called(client, choice):
    request = {"input": "Coffee?", "reasoning": {"effort": "none"}, "tool_choice": choice, **GREEDY}
    tools = [openai.pydantic_function_tool(Order)]
    response = client.responses.parse(**request, tools=tools, parallel_tool_calls=False)
    assert isinstance(response.output[-1].parsed_arguments, Order)
