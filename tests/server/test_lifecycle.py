"""Queueing, leaving, failing and stopping, on an engine that hangs or fails when told to."""

import json
import os
from itertools import islice

import httpx
import pytest

from tests.cli.command import TIMEOUT_S
from tests.server.process import CHAT, MESSAGES, ask, serving_puppet, wait_until

both_apis = pytest.mark.parametrize("path", [CHAT, MESSAGES])


@pytest.fixture(scope="module")
def server():
    with serving_puppet("--parallel", 1, "--max-queue", 1, "--keep-alive", 0.02) as server:
        yield server


def streaming(server, path, prompt, **fields):
    return server.http.stream("POST", path, json=ask(prompt, stream=True, **fields))


def events(response):
    for line in response.iter_lines():
        if line.startswith("data: {"):
            yield json.loads(line.removeprefix("data: "))


@both_apis
def test_a_long_prefill_is_kept_alive_and_ends_when_its_client_leaves(server, path):
    with streaming(server, path, "hang") as response:
        _, *beats = islice(events(response), 4)
    assert len(beats) == 3
    for beat in beats:
        assert beat == {"type": "ping"} if path == MESSAGES else beat["choices"][0]["delta"] == {}
    server.wait_for(running=0, waiting=0)


def test_leaving_ends_an_unstreamed_request_too(server):
    before = server.metric("generations_total", outcome="cancelled")
    with pytest.raises(httpx.ReadTimeout):
        server.http.post(CHAT, json=ask("hang"), timeout=0.5)
    wait_until(lambda: server.metric("generations_total", outcome="cancelled") == before + 1)
    server.wait_for(running=0, waiting=0)


@both_apis
def test_a_full_queue_gives_429_until_someone_leaves(server, path):
    with streaming(server, path, "hang") as running:
        with streaming(server, path, "hang"):
            refused = server.http.post(path, json=ask("Hi", stream=True))
        assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error")
        server.wait_for(running=1, waiting=0)
        with streaming(server, path, "Hi") as waiting:
            running.close()
            assert waiting.read().endswith((b"[DONE]\n\n", b'"message_stop"}\n\n'))


@both_apis
def test_a_failure_is_reported_and_survived(server, path):
    with streaming(server, path, "fail") as response:
        *_, last = events(response)
    assert (response.status_code, last["error"]["message"]) == (200, "the drive broke")
    whole = server.http.post(path, json=ask("fail"))
    assert (whole.status_code, whole.json()) == (500, last)
    assert server.http.post(path, json=ask("Hi")).status_code == 200


def test_stop_strings(server):
    choice = server.http.post(CHAT, json=ask("Hi", stop=" t")).json()["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("one", "stop")
    message = server.http.post(MESSAGES, json=ask("Hi", stop_sequences=["x", " t"])).json()
    assert message["content"][-1]["text"] == "one"
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", " t")


@pytest.mark.parametrize(("single", "calls"), [(False, 2), (True, 1)])
def test_each_call_is_apart_and_one_may_be_the_limit(server, single, calls):
    choice = {"type": "auto", "disable_parallel_tool_use": single}
    with streaming(server, MESSAGES, "call", tool_choice=choice) as response:
        blocks = [e["content_block"]["type"] for e in events(response) if "content_block" in e]
    assert blocks == ["thinking", "text", *["tool_use"] * calls]
    with streaming(server, CHAT, "call", parallel_tool_calls=not single) as response:
        deltas = [event["choices"][0]["delta"] for event in events(response)]
    parts = [delta["tool_calls"][0] for delta in deltas if "tool_calls" in delta]
    assert [part["index"] for part in parts if "id" in part] == [*range(calls)]


def test_metrics_count_what_was_served(server):
    def counts():
        tokens = [server.metric(f"{kind}_tokens_total") for kind in ("prompt", "generated")]
        return [*tokens, server.metric("responses_total", status="404")]

    before = counts()
    server.http.post(CHAT, json=ask("Hi", max_tokens=5))
    assert server.http.get("/nowhere").json()["error"]["type"] == "not_found_error"
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [2, 5, 1]


def test_sigterm_tells_the_clients_and_exits_cleanly():
    with (
        serving_puppet(env=os.environ) as server,  # a fork would skip the interpreter's exit
        streaming(server, CHAT, "hang") as running,
        streaming(server, MESSAGES, "Hi") as waiting,
    ):
        server.process.terminate()
        for response in (running, waiting):
            assert "shutting down" in list(events(response))[-1]["error"]["message"]
        assert server.process.wait(TIMEOUT_S) == 0
