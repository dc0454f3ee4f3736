"""The line that each request leaves, and the defaults that `serve` takes."""

import re
from dataclasses import replace

import pytest

from colibri_py import Stats
from colibri_py.server.request_log import describe_work
from tests.server.process import CHAT, ask, serving, wait_until
from tests.server.talker import THOUGHT


@pytest.fixture(scope="module")
def server():
    defaults = "--max-tokens", 40, "--think", "low", "--temp", 1000, "--top-p", 1
    with serving("talker", *defaults, module="tests.server.talker") as server:
        yield server


def lines_of(server, act):
    """What is logged for `act`, without the times of day and the durations."""
    mark = "DELETE /health 405"

    def log_to_mark():
        marks = server.log().count(mark)
        server.wait_for(running=0, waiting=0)
        server.http.delete("/health")
        wait_until(lambda: server.log().count(mark) > marks)
        return server.log().splitlines()

    start = len(log_to_mark())
    act()
    found = (re.fullmatch(r"[\d-]+ [\d:]+ (.*?) [\d.]+s(.*)", it) for it in log_to_mark()[start:-1])
    return [line[1] + line[2] for line in found if line]


def test_a_request_overrides_the_defaults(server):
    def reply(**fields):
        return server.http.post(CHAT, json=ask("Hi" * 20, **fields)).json()

    by_default = reply(temperature=0)
    assert by_default["usage"]["completion_tokens"] == 40
    assert by_default["choices"][0]["message"]["content"].startswith("think low|Hi")
    own = reply(temperature=0, max_tokens=99, reasoning_effort="high")
    assert own["choices"][0]["message"]["content"] == "think high|" + "Hi" * 20
    assert reply(seed=1)["choices"][0]["message"].get("reasoning_content") != THOUGHT


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("text", "outcome"), [("Hi", "stop"), ("go on", "length")])
def test_a_reply_logs_its_work(server, text, outcome, stream):
    body = ask(text, temperature=0, stream=stream)
    (line,) = lines_of(server, lambda: server.http.post(CHAT, json=body))
    prompt = len(f"think low|{text}")
    generated = 40 if outcome == "length" else len(THOUGHT) + prompt + 2
    counts = f"prompt={prompt} cached=0 generated={generated}"
    times = r"first_token=[\d.]+s tok/s=[\d.]+"
    assert re.fullmatch(f"POST {CHAT} 200 {counts} {times} outcome={outcome}", line)


def test_a_stream_that_fails_or_is_left_says_so(server):
    server.http.post(CHAT, json=ask("fail", temperature=0, stream=True))
    wait_until(lambda: re.search(r" 200 .* generated=\d+ .* outcome=error\n", server.log()))
    endless = ask("go on", temperature=0, stream=True, max_tokens=-1)
    with server.http.stream("POST", CHAT, json=endless) as response:
        assert any("reasoning_content" in line for line in response.iter_lines())
    wait_until(lambda: re.search(r" 200 .* generated=\d+ .* outcome=cancelled\n", server.log()))


def test_nothing_that_a_client_wrote_is_logged(server):
    def act():
        server.http.get("/v1/models/SECRET?key=SECRET")
        server.http.get("/SECRET")
        server.http.request("SECRET", CHAT)
        server.http.post(CHAT, json=ask("SECRET", model="SECRET", temperature="SECRET"))
        server.http.get("/health")
        server.http.get("/health", headers={"origin": "https://SECRET.test"})

    assert lines_of(server, act) == [
        "GET /v1/models/{name} 200",
        "GET (other) 404",
        f"(other) {CHAT} 405",
        f"POST {CHAT} 400",
        "GET /health 403",
    ]
    assert "SECRET" not in server.log()


def test_several_replies_make_one_line():
    def stats(prompt, cached, generated, ttft_s, decode_s):
        return Stats(prompt, generated, ttft_s, decode_s, 0, None, 0, 0, 0, cached)

    replies = [stats(10, 0, 5, 2, 1), stats(10, 8, 9, 3, 3), stats(0, 0, 0, 0.1, 0)]
    line = "prompt=20 cached=8 generated=14 first_token=2.00s tok/s=3.00"
    assert " ".join(describe_work(replies)) == line
    drafting = [replace(each, drafted_tokens=4, accepted_tokens=3) for each in replies[:2]]
    assert describe_work(drafting)[2:5] == ["generated=14", "drafted=8", "accepted=6"]
