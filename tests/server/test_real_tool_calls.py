"""The real Granite uses a tool, at its default bits."""

import pytest

from tests.server.official import CLIENTS
from tests.server.process import serving

pytestmark = pytest.mark.real_model

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Get the weather in a city."}
TOOLS = [{"type": "function", "function": FUNCTION | {"parameters": PARAMETERS}}]
QUESTION = [{"role": "user", "content": "What is the weather in Lima?"}]
SHORT_AND_GREEDY = {"max_tokens": 60, "temperature": 0}


@pytest.fixture(scope="module")
def server(granite):
    with serving(granite, module="tests.support.fixed_day") as server:
        yield server


@pytest.fixture(params=CLIENTS)
def client(request, server):
    api, streamed = CLIENTS[request.param]
    return api(server, streamed)


def test_a_call_and_its_follow_up(client):
    call = client.ask(QUESTION, TOOLS, **SHORT_AND_GREEDY)
    assert (call.text, call.calls) == ("", [("get_weather", {"city": "Lima"})])
    assert call.finish_reason == "tool_calls"

    history = QUESTION + client.follow_up(call, "Sunny, 23 degrees")
    answer = client.ask(history, TOOLS, **SHORT_AND_GREEDY)
    assert "23" in answer.text
    assert (answer.calls, answer.finish_reason) == ([], "stop")

    history += [{"role": "assistant", "content": answer.text}]
    history += [{"role": "user", "content": "And in Oslo?"}]
    again = client.ask(history, TOOLS, **SHORT_AND_GREEDY)
    assert (again.text, again.calls) == ("", [("get_weather", {"city": "Oslo"})])


def test_a_forbidden_call_gives_way_to_an_answer(client):
    turn = client.ask(QUESTION, TOOLS, forbid=True, **SHORT_AND_GREEDY)
    assert turn.calls == []
    assert "Lima" in turn.text and "tool_call" not in turn.text
