"""A tool's round trip in the harmony format. The model answers only if its history is whole."""

import pytest

from tests.server.process import serving
from tests.server.test_clients import (
    anthropic_chat,
    openai_chat,
    openai_client,
    text_of,
)
from tests.text.chats import user
from tests.text.test_harmony import SCHEMA, TEMPLATE, TOKENS, TOOLS
from tests.text.vocabularies import write_tokenizer_json_files

ARGUMENTS, ANSWER = '{"n": 1}', "It is sunny."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmony")
    write_tokenizer_json_files(folder, TEMPLATE, TOKENS)
    with serving(folder, module="tests.server.harmonist") as server:
        yield server


def test_openai_chat(server):
    (choice,) = openai_chat(server, True, messages=[user("Hi")], tools=TOOLS).choices
    message, (call,) = choice.message, choice.message.tool_calls
    assert (message.reasoning_content, message.content) == ("Hm.", "Wait.")
    assert (choice.finish_reason, call.function.arguments) == ("tool_calls", ARGUMENTS)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    messages = [user("Hi"), message.model_dump(), result]
    (choice,) = openai_chat(server, False, messages=messages, tools=TOOLS).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", ANSWER)


def test_responses(server):
    responses = openai_client(server).responses
    request = {"model": "any", "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}]}
    with responses.stream(input="Hi", **request) as stream:
        output = stream.get_final_response().output
    assert [item.type for item in output] == ["reasoning", "message", "function_call"]
    result = {"type": "function_call_output", "call_id": output[2].call_id, "output": "Sunny"}
    assert responses.create(input=[user("Hi"), *output, result], **request).output_text == ANSWER


def test_anthropic_messages(server):
    request = {
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "thinking": {"type": "enabled", "budget_tokens": 2000},
    }
    first = anthropic_chat(server, True, messages=[user("Hi")], **request)
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use"]
    result = {"type": "tool_result", "tool_use_id": first.content[2].id, "content": "Sunny"}
    messages = [user("Hi"), {"role": "assistant", "content": first.content}, user([result])]
    assert text_of(anthropic_chat(server, False, messages=messages, **request)) == ANSWER
