"""What the model writes, as the official clients get it from a server on its default settings."""

import json

import pytest

from tests.generate.playback import FORMATS, GLM, HERMES, K3, TOOLS, asking, k3_element
from tests.server.official import CLIENTS, Anthropic
from tests.server.process import serving

every_format = pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)
LONG = {"path": "a.txt", "size": 10**30, "content": 'line "one" é\n' * 5}
SHORT = {"path": "b"}


@pytest.fixture(scope="module")
def server():
    with serving("playback", module="tests.server.playback") as server:
        yield server


@pytest.fixture(scope="module", params=CLIENTS)
def client(request, server):
    api, streamed = CLIENTS[request.param]
    return api(server, streamed)


@every_format
def test_calls_arrive_as_and_while_they_are_written(client, form):
    turn = client.ask(asking(form, "So" + form.calls(LONG, SHORT)), TOOLS)
    assert (turn.text, turn.calls) == ("So", [("write", LONG), ("write", SHORT)])
    assert turn.finish_reason == "tool_calls"
    if client.streamed:
        assert len(turn.fragments) > len(LONG["content"])
        whole = json.dumps(LONG, ensure_ascii=False) + json.dumps(SHORT)
        assert "".join(turn.fragments) == whole


@every_format
def test_the_limit_inside_a_second_call_keeps_the_first_and_says_so(client, form):
    written = form.calls(SHORT, LONG)
    limit = len(form.encode(written[: written.rindex("one")]))
    turn = client.ask(asking(form, written), TOOLS, max_tokens=limit)
    assert (turn.calls[0], turn.finish_reason) == (("write", SHORT), "length")
    assert len(turn.calls) == 1 + client.streamed
    assert (turn.text + "".join(turn.fragments)).count("a.txt") == 1


@every_format
def test_without_parallel_calls_the_first_ends_the_turn(client, form):
    written = form.calls(SHORT, LONG)
    limit = len(form.encode(written)) - 20
    turn = client.ask(asking(form, written), TOOLS, single=True, max_tokens=limit)
    assert (turn.text, turn.calls, turn.finish_reason) == ("", [("write", SHORT)], "tool_calls")


@every_format
def test_a_forbidden_call_reaches_no_client(client, form):
    turn = client.ask(asking(form, form.calls(LONG)), TOOLS, forbid=True)
    assert (turn.calls, turn.finish_reason) == ([], "stop")
    assert "a.txt" in turn.text


@pytest.mark.parametrize("arguments", ['{"path": "c.txt", oops}', "[1", '{"a": 1e999,}'])
def test_arguments_that_are_no_object_are_never_replaced(client, arguments):
    call = k3_element('call tool="write"', k3_element('json type="object"', arguments))
    turn = client.ask(asking(K3, k3_element("tools", call)), TOOLS)
    if isinstance(client, Anthropic):
        assert (turn.text, turn.calls, turn.finish_reason) == (f"\nwrite\n{arguments}", [], "stop")
    else:
        assert turn.calls == [("write", arguments)]


def test_a_call_that_breaks_late_is_not_offered_for_use(client):
    written = HERMES.calls(LONG).replace('"}}', '", oops}}')
    turn = client.ask(asking(HERMES, written), TOOLS)
    assert (turn.text, turn.finish_reason) == (written, "stop")
    assert len(turn.calls) == client.streamed


def test_reasoning_is_signed(server):
    for streamed in (False, True):
        turn = Anthropic(server, streamed).ask(asking(GLM, "Hm</think>Yes"), TOOLS, thinks=True)
        assert (turn.reasoning, turn.text) == ("Hm", "Yes")
        assert turn.message.content[0].signature


def test_unclosed_reasoning_is_the_answer(client):
    turn = client.ask(asking(GLM, "Four."), TOOLS, thinks=True)
    assert (turn.text, turn.finish_reason) == ("Four.", "stop")
    assert turn.reasoning == ("Four." if client.streamed else "")
