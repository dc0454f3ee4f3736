"""Sampling fields, choices and logprobs, as the official clients get them from a real model."""

import json
import math

import numpy as np
import pytest

import colibri_py
from colibri_py.server.openai.logprobs import Columns, chat_logprobs
from tests.cli.command import EXACT
from tests.server.process import CHAT, MESSAGES, ask, serving
from tests.server.test_clients import anthropic_chat, anthropic_client, openai_client, text_of

COMPLETIONS = "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
both_ways = pytest.mark.parametrize("streamed", [False, True])


@pytest.fixture(scope="module")
def server(tiny_granite):
    with serving(tiny_granite, *EXACT, "--ctx", 2048) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return openai_client(server)


@pytest.fixture(scope="module")
def model(tiny_granite):
    with colibri_py.load(tiny_granite, backend="cpu", bits=32, exact=True) as model:
        yield model


def chat(client, streamed=False, **request):
    request = {"model": "any", "messages": HI, "max_tokens": 6, **request}
    if not streamed:
        return client.chat.completions.create(**request)
    usage = {"include_usage": True}
    with client.chat.completions.stream(stream_options=usage, **request) as stream:
        return stream.until_done().current_completion_snapshot


def complete(client, streamed=False, **request):
    """The choices, each with its text and its columns of logprobs, and the usage."""
    if streamed:
        request |= {"stream": True, "stream_options": {"include_usage": True}}
    reply = client.completions.create(model="any", temperature=0, **request)
    chunks, choices = list(reply) if streamed else [reply], {}
    for part in (part for chunk in chunks for part in chunk.choices):
        choice = choices.setdefault(part.index, {"text": ""})
        choice["text"] += part.text
        choice["finish_reason"] = part.finish_reason
        for name, column in part.logprobs or ():
            choice[name] = choice.get(name, []) + column
    return [choices[index] for index in range(len(choices))], chunks[-1].usage


def log_softmax(model, ids):
    logits = model.logits(ids).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


@both_ways
def test_choices_differ_repeat_and_count_the_prompt_once(client, streamed):
    request = {"seed": 5, "temperature": 2}
    reply, alone = chat(client, streamed, n=3, **request), chat(client, **request)
    texts = [choice.message.content for choice in reply.choices]
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert len(set(texts)) == 3
    assert texts[0] == alone.choices[0].message.content
    assert texts == [choice.message.content for choice in chat(client, n=3, **request).choices]
    assert reply.usage.prompt_tokens == alone.usage.prompt_tokens
    assert reply.usage.completion_tokens == 3 * 6


@both_ways
def test_each_prompt_gets_its_choices_in_a_row(client, model, streamed):
    prompts = ["The sky", "One, two"]
    expected = [model.generate(prompt, max_tokens=5, temperature=0) for prompt in prompts]
    choices, usage = complete(client, streamed, prompt=prompts, n=2, max_tokens=5, echo=True)
    texts = [prompt + result.text for prompt, result in zip(prompts, expected, strict=True)]
    assert [choice["text"] for choice in choices] == [texts[0], texts[0], texts[1], texts[1]]
    assert usage.prompt_tokens == sum(len(result.prompt_ids) for result in expected)


@pytest.mark.parametrize(
    ("field", "option"),
    [
        ("presence_penalty", "presence_penalty"),
        ("frequency_penalty", "frequency_penalty"),
        ("repetition_penalty", "repetition_penalty"),
        ("repeat_penalty", "repetition_penalty"),
    ],
)
def test_penalties_reach_the_model(client, model, field, option):
    greedy = {"max_tokens": 40, "temperature": 0}
    expected = model.chat(HI, **greedy, **{option: 2}).text
    assert expected != model.chat(HI, **greedy).text
    assert chat(client, extra_body={field: 2}, **greedy).choices[0].message.content == expected


def test_a_bias_forces_a_token_and_leaves_its_logprob(client, model):
    (token,) = model.stream("a").prompt_ids[-1:]
    choice = chat(client, logit_bias={str(token): 100}, logprobs=True).choices[0]
    assert choice.message.content == "a" * 6
    expected = log_softmax(model, model.stream_chat(HI).prompt_ids)[-1, token]
    assert choice.logprobs.content[0].logprob == pytest.approx(expected, abs=1e-4)


@both_ways
def test_a_chats_logprobs_are_the_models(client, model, streamed):
    result = model.chat(HI, max_tokens=6, seed=1)
    rows = log_softmax(model, result.prompt_ids + result.ids[:-1])[-6:]
    entries = chat(client, streamed, seed=1, logprobs=True, top_logprobs=3).choices[0].logprobs
    for entry, row, token in zip(entries.content, rows, result.ids, strict=True):
        assert entry.logprob == pytest.approx(row[token], abs=1e-4)
        top = [each.logprob for each in entry.top_logprobs]
        assert top == pytest.approx(np.sort(row)[:-4:-1], abs=1e-4)
    spelled = b"".join(bytes(entry.bytes) for entry in entries.content)
    assert spelled.decode(errors="replace") == result.text


@both_ways
@pytest.mark.parametrize("new_tokens", [0, 1])
def test_echo_scores_prompts_as_the_evaluation_harness_asks(client, model, streamed, new_tokens):
    start = model.generate("The sky", max_tokens=3, temperature=0)
    prompts = [start.prompt_ids + start.ids, model.stream("One, two").prompt_ids]
    request = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": new_tokens}
    choices, usage = complete(client, streamed, **request)
    assert usage.completion_tokens == 2 * new_tokens
    for choice, ids in zip(choices, prompts, strict=True):
        rows = log_softmax(model, ids)
        scored = ids[1:] + model.generate(ids, max_tokens=1, temperature=0).ids[:new_tokens]
        first, *logprobs = choice["token_logprobs"]
        assert (first, choice["top_logprobs"][0], choice["finish_reason"]) == (None, None, "length")
        assert logprobs == pytest.approx([rows[i, t] for i, t in enumerate(scored)], abs=1e-4)
        best = [max(top.values()) for top in choice["top_logprobs"][1:]]
        is_greedy = [rows[i].argmax() == token for i, token in enumerate(scored)]
        assert list(np.equal(logprobs, best)) == is_greedy
    assert choices[1]["text"].startswith("One, two")


@both_ways
def test_a_completions_tokens_say_where_they_begin(client, streamed):
    request = {"prompt": "a", "logprobs": 0, "max_tokens": 8}
    (choice,), _ = complete(client, streamed, extra_body={"guided_regex": "[a-z ]{200}"}, **request)
    tokens = choice["tokens"]
    assert (len(tokens), "".join(tokens)) == (8, choice["text"])
    assert choice["text_offset"] == [len("".join(tokens[:count])) for count in range(8)]
    assert [list(top) for top in choice["top_logprobs"]] == [[token] for token in tokens]


def test_impossible_tokens_and_parts_of_characters_are_valid_json():
    halves = [colibri_py.Logprob(1, "\ufffd", (b,), -math.inf) for b in "é".encode()]
    columns = Columns(0).of([b"a", *halves, b"b"])
    assert columns["tokens"] == ["a", "bytes:\\xc3", "bytes:\\xa9", "b"]
    assert columns["text_offset"] == [0, 1, 1, 2]
    assert json.dumps([columns, chat_logprobs(halves)], allow_nan=False).count("-9999") == 6


@both_ways
def test_a_final_assistant_message_is_continued(server, client, model, streamed):
    messages = [*HI, {"role": "assistant", "content": "Well,"}]
    ids = model.stream_chat(HI).prompt_ids + model.stream("Well,").prompt_ids
    expected = model.generate(ids, max_tokens=6, temperature=0).text
    continuing = {"continue_final_message": True, "add_generation_prompt": False}
    reply = chat(client, streamed, messages=messages, temperature=0, extra_body=continuing)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (expected, len(ids))
    assert text_of(anthropic_chat(server, streamed, messages=messages, max_tokens=6)) == expected


SCHEMA = {
    "type": "object",
    "properties": {"a": {"const": 1}},
    "required": ["a"],
    "additionalProperties": False,
}
ANSWER = '{"a":1}'
REGEX, GBNF = r'\{"a":1\}', r'root ::= "{\"a\":1}"'


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"json_schema": SCHEMA, "grammar": ""},
        {"grammar": GBNF, "response_format": {"type": "text"}},
        {"guided_json": json.dumps(SCHEMA)},
        {"guided_choice": [ANSWER]},
        {"guided_grammar": GBNF},
        {"structured_outputs": {"json": SCHEMA, "regex": None}},
        {"structured_outputs": {"regex": REGEX}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_every_spelling_of_a_format_is_enforced(client, fields):
    choice = chat(client, max_tokens=200, temperature=0, extra_body=fields).choices[0]
    assert (json.loads(choice.message.content), choice.finish_reason) == ({"a": 1}, "stop")
    (choice,), _ = complete(client, prompt="a", max_tokens=200, extra_body=fields)
    assert json.loads(choice["text"]) == {"a": 1}


@both_ways
def test_anthropics_format_is_enforced(server, streamed):
    output = {"format": {"type": "json_schema", "schema": SCHEMA}}
    message = anthropic_chat(server, streamed, messages=HI, output_config=output)
    assert json.loads(text_of(message)) == {"a": 1}


@both_ways
def test_a_named_strict_tool_is_called(server, client, streamed):
    function = {"name": "f", "parameters": SCHEMA, "strict": True}
    request = {
        "tools": [{"type": "function", "function": function}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "parallel_tool_calls": False,
    }
    reply = chat(client, streamed, max_tokens=400, temperature=0, **request)
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("f", {"a": 1})

    tools = [{"name": "f", "input_schema": SCHEMA, "strict": True}]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    request = {"messages": HI, "tools": tools, "tool_choice": choice, "max_tokens": 400}
    (block,) = anthropic_chat(server, streamed, **request).content
    assert (block.name, block.input) == ("f", {"a": 1})


def test_a_tools_examples_are_in_the_prompt(server):
    def count(**fields):
        tools = [{"name": "f", "input_schema": SCHEMA, **fields}]
        messages = anthropic_client(server).messages
        return messages.count_tokens(model="any", messages=HI, tools=tools).input_tokens

    assert count(input_examples=[{"a": 1}]) == count(description='Example: {"a": 1}') > count()


def body_for(path, fields):
    return {"max_tokens": 1, **({"prompt": "a"} if path == COMPLETIONS else ask("Hi")), **fields}


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, MESSAGES])
def test_what_the_server_lacks_is_refused_by_name_unless_neutral(server, path):
    values = {
        "mirostat": (0, 2),
        "typical_p": (1.0, 0.9),
        "dry_multiplier": (0.0, 0.8),
        "xtc_probability": (0, 0.5),
        "min_tokens": (0, 5),
        "ignore_eos": (False, True),
        "stop_token_ids": ([], [7]),
        "prompt_logprobs": (None, 0),
    }
    neutral = {name: value for name, (value, _) in values.items()}
    neutral |= {"mirostat_tau": 5, "repeat_last_n": 64, "logit_bias": []}
    assert server.http.post(path, json=body_for(path, neutral)).status_code == 200
    for name, (_, value) in values.items():
        response = server.http.post(path, json=body_for(path, {name: value}))
        assert response.status_code == 400
        assert response.json()["error"]["message"].startswith(f"{name} is not supported")


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"n": 0}, "n must be an integer from 1 to 128"),
        (CHAT, {"n": 2, "seed": "x"}, "seed must be"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs must be"),
        (CHAT, {"logit_bias": {"cat": 1}}, "must be token ids"),
        (CHAT, {"logit_bias": {"99999999": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"1": "x"}}, "logit_bias"),
        (CHAT, {"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        (CHAT, {"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "differ"),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
        (CHAT, {"grammar": GBNF, "guided_regex": "a"}, "grammar and guided_regex"),
        (CHAT, {"guided_choice": ["a", 1]}, "guided_choice[1]"),
        (CHAT, {"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        (CHAT, {"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, {"prompt": ["a", 1]}, "prompt must be"),
        (COMPLETIONS, {"prompt": ["a", "b"], "n": 65}, "at most 128"),
        (COMPLETIONS, {"prompt": [5] * 2000, "n": 7, "echo": True, "logprobs": 20}, "lower n"),
        (MESSAGES, {"n": 2}, "n is not"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact"}]}}, "edits[0]"),
    ],
)
def test_bad_fields_are_named(server, path, fields, cause):
    response = server.http.post(path, json=body_for(path, fields))
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


ONE_VALUE = {"const": {"answer": 42}}


def test_a_schema_is_enforced(server):
    def post(path, **fields):
        return server.http.post(path, json={"max_tokens": 200, **fields}).json()

    for kind in "json_schema", "json_object":
        wanted = {"type": kind, "json_schema": {"name": "it", "schema": ONE_VALUE}}
        (choice,) = post(CHAT, messages=HI, response_format=wanted)["choices"]
        wanted = {"format": {"type": kind, "schema": ONE_VALUE}}
        (message,) = post("/v1/responses", input=HI, text=wanted)["output"]
        (block,) = post(MESSAGES, messages=HI, output_config=wanted)["content"]
        for text in choice["message"]["content"], message["content"][0]["text"], block["text"]:
            assert json.loads(text) == ONE_VALUE["const"]


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        (CHAT, "stop_sequences", ["a"]),
        (CHAT, "max_output_tokens", 2),
        (CHAT, "text", {"format": {"type": "json_object"}}),
        (CHAT, "output_config", {"format": {"type": "json_schema", "schema": ONE_VALUE}}),
        (CHAT, "format", "json"),
        (MESSAGES, "stop", ["a"]),
    ],
)
def test_a_field_of_another_api_is_refused_by_name(server, path, name, value):
    response = server.http.post(path, json={"messages": HI, "max_tokens": 1, name: value})
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(name)


def test_a_null_limit_takes_the_servers(tiny_granite):
    with serving(tiny_granite, *EXACT, "-n", 3) as server:
        body = {"messages": HI, "max_tokens": None, "regex": "[ab]{300}"}
        assert server.http.post(CHAT, json=body).json()["usage"]["completion_tokens"] == 3
