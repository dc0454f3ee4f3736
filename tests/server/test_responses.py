"""The Responses API, as the official client and Codex get it from a real server."""

import asyncio
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.generate.playback import FORMATS, GLM, HERMES, PARAMETERS, asking
from tests.server.process import serving, serving_puppet

RESPONSES = "/v1/responses"
WRITE = {"type": "function", "name": "write", "parameters": PARAMETERS}
CUSTOM = {"type": "custom", "name": "write"}
LONG = {"path": "a.txt", "content": 'line "one" é\n' * 3}
SHORT = {"path": "b"}
PATCH = '*** Begin Patch\n+say("é\\n")\n*** End Patch'

every_format = pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)
_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def server():
    with serving("playback", module="tests.server.playback") as server:
        yield server


@pytest.fixture(scope="module")
def responses(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0).responses


@pytest.fixture(params=["whole", "streamed"])
def ask(request, server):
    """Returns the final response, which has passed the official types' checks."""

    def ask(form, written, **fields):
        body = {"input": asking(form, written), "reasoning": {"effort": "none"}, **fields}
        if request.param == "streamed":
            return checked_stream(server, body)[-1].response
        return Response.model_validate(server.http.post(RESPONSES, json=body).json())

    ask.streamed = request.param == "streamed"
    return ask


def events_of(lines):
    for line in lines:
        if line.startswith("data: "):
            yield _EVENT.validate_json(line.removeprefix("data: "))


def checked_stream(server, body):
    """The events, in which each item is added, grows to its final text, and is done."""
    lines = server.http.post(RESPONSES, json=body | {"stream": True}).text.splitlines()
    events = list(events_of(lines))
    assert [line[7:] for line in lines if line.startswith("event: ")] == [e.type for e in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[0].type == "response.created"
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    places = [event.output_index for event in events if hasattr(event, "output_index")]
    assert places == sorted(places)
    assert set(places) == set(range(len(response.output)))
    for index, item in enumerate(response.output):
        added, *inner, done = [e for e in events if getattr(e, "output_index", None) == index]
        assert (added.type, added.item.id) == ("response.output_item.added", item.id)
        assert (done.type, done.item) == ("response.output_item.done", item)
        assert {event.item_id for event in inner} == {item.id}
        assert "".join(getattr(event, "delta", "") for event in inner) == text_of(item)
    return events


def text_of(item):
    if item.type.endswith("_call"):
        return item.arguments if item.type == "function_call" else item.input
    return item.content[0].text


def outline(response):
    return [(item.type, text_of(item)) for item in response.output]


def call(arguments):
    return "function_call", json.dumps(arguments, ensure_ascii=False)


@every_format
def test_text_and_calls_are_items_in_their_order(ask, form):
    response = ask(form, "So" + form.calls(LONG, SHORT), tools=[WRITE])
    assert outline(response) == [("message", "So"), call(LONG), call(SHORT)]
    assert {item.status for item in [response, *response.output]} == {"completed"}
    assert response.output[1].call_id != response.output[2].call_id


@every_format
def test_a_custom_tool_gets_free_text(ask, form):
    response = ask(form, form.calls({"input": PATCH}), tools=[CUSTOM])
    assert outline(response) == [("custom_tool_call", PATCH)]


@every_format
def test_half_of_a_custom_call_is_never_offered_for_use(ask, form):
    written = form.calls({"input": PATCH})
    limit = len(form.encode(written[: written.index("End")]))
    response = ask(form, written, tools=[CUSTOM], max_output_tokens=limit)
    assert [item.type for item in response.output] == ["message"]
    assert "Begin Patch" in response.output_text


@pytest.mark.parametrize("namespace", ["mcp__files", "mcp__files__"])
@pytest.mark.parametrize("tool", [WRITE, CUSTOM], ids=["function", "custom"])
def test_a_call_comes_back_in_its_namespace(ask, namespace, tool):
    group = {"type": "namespace", "name": namespace, "description": "Files.", "tools": [tool]}
    written = HERMES.calls(SHORT).replace("write", "mcp__files__write")
    (item,) = ask(HERMES, written, tools=[WRITE, group]).output
    assert (item.namespace, item.name) == (namespace, "write")
    assert item.type.startswith(tool["type"])


def test_the_limit_makes_a_response_incomplete(ask):
    response = ask(GLM, "One two", max_output_tokens=3)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert (response.output_text, response.incomplete_details.reason) == (
        "One",
        "max_output_tokens",
    )


def test_a_call_that_the_limit_cuts_is_not_completed(ask):
    written = HERMES.calls(SHORT, LONG)
    limit = len(HERMES.encode(written[: written.rindex("one")]))
    response = ask(HERMES, written, tools=[WRITE], max_output_tokens=limit)
    calls = [item.status for item in response.output if item.type == "function_call"]
    assert calls == ["completed"] + ["incomplete"] * ask.streamed


def test_without_parallel_calls_the_first_ends_the_turn(ask):
    response = ask(GLM, GLM.calls(SHORT, LONG), tools=[WRITE], parallel_tool_calls=False)
    assert outline(response) == [call(SHORT)]


def test_reasoning_is_an_item(ask):
    response = ask(GLM, "Hmm</think>Yes", reasoning={"effort": "high", "summary": "auto"})
    assert outline(response) == [("reasoning", "Hmm"), ("message", "Yes")]
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (8, 8, 16)
    assert usage.output_tokens_details.reasoning_tokens == len("Hmm")


def test_the_official_helpers_read_it(responses):
    request = {"model": "any", "tools": [WRITE], "reasoning": {"effort": "low"}}
    request["input"] = asking(GLM, "Hm</think>So" + GLM.calls(LONG))
    with responses.stream(**request) as stream:
        snapshots = [event.snapshot for event in stream if hasattr(event, "snapshot")]
        streamed = stream.get_final_response()
    assert snapshots[:2] == ["S", "So"]
    assert len(snapshots) > len(LONG["content"])
    assert json.loads(snapshots[-1]) == LONG
    expected = [("reasoning", "Hm"), ("message", "So"), call(LONG)]
    assert outline(streamed) == outline(responses.create(**request)) == expected


@pytest.mark.parametrize("streamed", [False, True])
def test_the_agents_sdk_runs_a_tool_to_a_final_answer(server, streamed, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)
    written = []

    @agents.function_tool
    def write(path: str) -> str:
        """Write a file."""
        written.append(path)
        return f"glm:Fine.</think>Wrote {path}"  # which the model plays back

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
            model = agents.OpenAIResponsesModel("any", client)
            agent = agents.Agent(name="Clerk", instructions="Be brief.", model=model, tools=[write])
            question = asking(GLM, "Hm</think>" + GLM.calls(SHORT))
            if not streamed:
                return await agents.Runner.run(agent, question)
            result = agents.Runner.run_streamed(agent, question)
            assert [event async for event in result.stream_events()]
            return result

    result = asyncio.run(run())
    assert (written, result.final_output) == (["b"], "Wrote b")
    kinds = [item.type.removesuffix("_item") for item in result.new_items]
    assert kinds == ["reasoning", "tool_call", "tool_call_output", "reasoning", "message_output"]


def test_a_refusal_has_openais_shape(responses):
    with pytest.raises(openai.BadRequestError, match="previous_response_id") as caught:
        responses.create(model="any", input="Hi", previous_response_id="resp_1")
    assert caught.value.type == "invalid_request_error"


def test_built_in_tools_are_logged_once_and_without_the_clients_text(server, ask):
    tools = [{"type": "web_search", "user_location": {"city": "secret"}}, {"type": "secret"}, WRITE]
    for _ in range(2):
        assert [tool.name for tool in ask(GLM, "Hi", tools=tools).tools] == ["write"]
    assert server.log().count("a built-in tool (web_search) is left out") == 1
    assert "secret" not in server.log()


def test_a_long_prefill_sends_events_and_a_failure_ends_the_stream():
    with serving_puppet("--keep-alive", 0.02) as server:
        with server.http.stream("POST", RESPONSES, json={"input": "hang", "stream": True}) as reply:
            events = events_of(reply.iter_lines())
            kinds = [next(events).type for _ in range(4)]
        assert kinds == ["response.created"] + ["response.in_progress"] * 3

        failed = checked_stream(server, {"input": "fail"})[-1].response
        assert (failed.status, failed.error.code) == ("failed", "server_error")
        assert "the drive broke" in failed.error.message
        assert failed.output[-1].status == "incomplete"
