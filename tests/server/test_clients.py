"""The official clients against real models."""

import json

import anthropic
import openai
import pytest

import colibri_py
from tests.cli.command import EXACT
from tests.server.process import CHAT, MESSAGES, ask, serving

GOLDEN_CHATS = ["chat_think", "chat_plain", "chat_tool"]
GREEDY = {"temperature": 0}
CONTEXT = 512


@pytest.fixture(scope="module")
def k3(golden):
    with serving(golden / "kimi-k3-tiny", *EXACT) as server:
        yield server


@pytest.fixture(scope="module")
def chats(golden):
    expected = json.loads((golden / "kimi-k3-tiny" / "expected.json").read_text())
    return {chat["name"]: chat for chat in expected["chats"]}


@pytest.fixture(scope="module")
def generated(tiny_granite):
    with serving(tiny_granite, "--ctx", CONTEXT, "--model-id", "org/tiny") as server:
        yield server


def openai_client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def anthropic_client(server):
    return anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)


def openai_chat(server, streamed, **request):
    completions = openai_client(server).chat.completions
    if not streamed:
        return completions.create(model="any", **GREEDY, **request)
    usage = {"include_usage": True}
    with completions.stream(model="any", stream_options=usage, **GREEDY, **request) as stream:
        return stream.until_done().current_completion_snapshot


def anthropic_chat(server, streamed, **request):
    messages = anthropic_client(server).messages
    request = {"model": "any", "max_tokens": 100, "extra_body": GREEDY, **request}
    if not streamed:
        return messages.create(**request)
    with messages.stream(**request) as stream:
        return stream.get_final_message()


def openai_request(chat):
    request = dict(chat["request"])
    return request if request.pop("thinking", True) else {**request, "reasoning_effort": "none"}


def anthropic_request(chat):
    request = {"messages": chat["request"]["messages"], "tools": []}
    for tool in chat["request"].get("tools", []):
        function = dict(tool["function"])
        request["tools"].append({"input_schema": function.pop("parameters"), **function})
    if chat["request"].get("thinking", True):
        request["thinking"] = {"type": "enabled", "budget_tokens": 32_000}  # the effort is max
    return request


def text_of(message, kind="text"):
    return "".join(getattr(block, kind) for block in message.content if block.type == kind)


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", GOLDEN_CHATS)
def test_openai_gets_the_golden_chats(k3, chats, name, streamed):
    chat, parsed = chats[name], chats[name]["parsed"]
    reply = openai_chat(k3, streamed, **openai_request(chat))
    message = reply.choices[0].message
    functions = [call.function for call in message.tool_calls or []]
    calls = [{"name": f.name, "arguments": json.loads(f.arguments)} for f in functions]

    assert (message.content or "", calls) == (parsed["content"], parsed["tool_calls"])
    assert getattr(message, "reasoning_content", None) == parsed["reasoning_content"]
    assert reply.choices[0].finish_reason == ("tool_calls" if calls else "stop")
    assert reply.usage.prompt_tokens == len(chat["ids"])
    assert reply.usage.completion_tokens == len(chat["greedy_ids"])


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", GOLDEN_CHATS)
def test_anthropic_gets_the_golden_chats(k3, chats, name, streamed):
    chat, parsed = chats[name], chats[name]["parsed"]
    message = anthropic_chat(k3, streamed, **anthropic_request(chat))
    calls = [
        {"name": b.name, "arguments": b.input} for b in message.content if b.type == "tool_use"
    ]

    assert (text_of(message), calls) == (parsed["content"], parsed["tool_calls"])
    assert text_of(message, "thinking") == (parsed["reasoning_content"] or "")
    assert message.stop_reason == ("tool_use" if calls else "end_turn")
    assert prompt_tokens(message) == len(chat["ids"])
    assert message.usage.output_tokens == len(chat["greedy_ids"])


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_call_is_followed_up_from_the_cache(k3, chats, golden, streamed):
    chat, weather = chats["chat_tool"], f"Sunny, {streamed}"
    request = openai_request(chat)
    call = openai_chat(k3, False, **request).choices[0].message
    result = {"role": "tool", "tool_call_id": call.tool_calls[0].id, "content": weather}
    request["messages"] = [*request["messages"], call.model_dump(), result]
    with colibri_py.load(golden / "kimi-k3-tiny", backend="cpu", bits=32, exact=True) as model:
        tools = request["tools"]
        expected = model.chat(request["messages"], tools, think="off", max_tokens=8, **GREEDY)

    reply = openai_chat(k3, streamed, max_completion_tokens=8, **request)
    assert (reply.choices[0].message.content or "") == expected.text
    assert reply.usage.prompt_tokens == len(expected.prompt_ids)
    assert reply.usage.prompt_tokens_details.cached_tokens > len(chat["ids"])

    request = anthropic_request(chat)
    blocks = anthropic_chat(k3, streamed, **request).content
    result = {"type": "tool_result", "tool_use_id": blocks[0].id, "content": weather}
    turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    request["messages"] = [*request["messages"], *turns]
    message = anthropic_chat(k3, streamed, max_tokens=8, **request)
    assert text_of(message) == expected.text
    assert prompt_tokens(message) == len(expected.prompt_ids)
    assert message.usage.input_tokens <= 1  # so both APIs made the same prompt


@pytest.mark.parametrize("streamed", [False, True])
def test_a_generated_model_answers_as_in_python(generated, tiny_granite, streamed):
    question = [{"role": "user", "content": "Hi"}]
    with colibri_py.load(tiny_granite) as model:
        system = {"role": "system", "content": "Be brief."}
        expected = model.chat([system, *question], max_tokens=12, **GREEDY)
        continued = model.generate("The sky", max_tokens=12, seed=3)
    assert expected.text and continued.text

    # This model cannot think.
    parts = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    messages = [{"role": "developer", "content": parts}, *question]
    extras = {"reasoning_effort": "low", "presence_penalty": 0, "n": 1, "user": "me"}
    choice = openai_chat(generated, streamed, messages=messages, max_tokens=12, **extras).choices[0]
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")

    request = {"system": parts, "messages": question, "thinking": {"type": "adaptive"}}
    message = anthropic_chat(generated, streamed, max_tokens=12, metadata={}, **request)
    assert (text_of(message), message.stop_reason) == (expected.text, "max_tokens")
    count = anthropic_client(generated).messages.count_tokens(model="any", **request)
    assert count.input_tokens == len(expected.prompt_ids)

    reply = openai_client(generated).completions.create(
        model="any", prompt=["The sky"], max_tokens=12, seed=3, stream=streamed
    )
    chunks = reply if streamed else [reply]
    assert "".join(chunk.choices[0].text for chunk in chunks) == continued.text


def test_any_name_means_the_loaded_model(generated):
    for client in (openai_client(generated), anthropic_client(generated)):
        assert [model.id for model in client.models.list()] == ["org/tiny"]
        assert client.models.retrieve("other").id == "org/tiny"


def test_max_tokens_is_clamped(generated):
    body = {"prompt": [5] * (CONTEXT - 1), "max_tokens": 10**6}
    assert (
        generated.http.post("/v1/completions", json=body).json()["usage"]["total_tokens"] == CONTEXT
    )


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, ask("Hi", frequency_penalty="high"), "frequency_penalty"),
        (CHAT, ask("Hi", temperature="hot"), "temperature"),
        (CHAT, ask("Hi", temperature=10**400), "digits"),
        (CHAT, ask("Hi", tool_choice={"function": {"name": "f"}}), "not among"),
        (CHAT, ask([{"type": "image_url", "image_url": {"url": "data:,"}}]), "images"),
        (CHAT, ask("\ud800"), "messages"),
        (CHAT, ask("x y" * CONTEXT, stream=True), "context"),
        (CHAT, {}, "messages"),
        (CHAT, [], "object"),
        (CHAT, b"{", "not valid JSON"),
        (CHAT, b"\xff\xff", "not valid JSON"),
        pytest.param(CHAT, b"[" * 100_000, "nested", id="beyond-the-parser"),
        pytest.param(MESSAGES, b'{"a":' * 200 + b"1" + b"}" * 200, "nested", id="deep"),
        (MESSAGES, ask([{"type": "image", "source": {}}]), "images"),
        (MESSAGES, ask("Hi", tools=[{"type": "web_search_20250305"}]), "web_search"),
        (MESSAGES, ask("x y" * CONTEXT), "too long"),
    ],
)
def test_bad_requests_are_refused_in_the_apis_shape(generated, path, body, cause):
    content = body if isinstance(body, bytes) else json.dumps(body)
    response = generated.http.post(path, content=content)
    assert response.status_code == 400
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert cause in response.json()["error"]["message"]
    assert response.json().get("type") == ("error" if path == MESSAGES else None)
