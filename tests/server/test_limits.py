"""Clients that stall, flood or do not read hold up nobody, and take only so much memory."""

import json
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from colibri_py.server.body import parse_body
from colibri_py.server.errors import ApiError
from tests.cli.command import TIMEOUT_S
from tests.server.process import CHAT, MESSAGES, ask, serving, serving_puppet, wait_until
from tests.server.sockets import Clients, all_that_comes, head, is_answered, whole_request

MB = 10**6
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def server():
    with serving_puppet() as server:
        yield server


@pytest.fixture(scope="module")
def impatient():
    with serving_puppet("--parallel", 1, "--client-timeout", 1) as server:
        yield server


def peak_growth(server):
    """A function that tells how far the server's memory has been above what it is now."""
    folder = Path(f"/proc/{server.process.pid}")

    def reading(name):
        return int((folder / "status").read_text().split(f"{name}:")[1].split()[0]) * 1024

    before = reading("VmRSS")
    return lambda: reading("VmHWM") - before


def fresh_status(server, method, path, **options):
    """On a connection of its own."""
    options |= {"timeout": TIMEOUT_S, "trust_env": False}
    return httpx.request(method, server.url + path, **options).status_code


def test_a_client_that_stops_sending_is_dropped(impatient):
    health = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with Clients(impatient) as clients:
        starts = [b"", head(CHAT, 9)[:20], health + health[:20], head(CHAT, 9) + b"{"]
        silent, in_headers, in_second, in_body = map(all_that_comes, [*map(clients.send, starts)])
    assert silent == in_headers == b""
    assert in_second.count(b"HTTP/1.1") == 1
    assert in_body.startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("start", [head(CHAT, MB), b"GET / HTTP/1.1\r\nName: "])
def test_a_trickle_does_not_put_off_the_time_limit(impatient, start):
    with Clients(impatient) as clients:
        client = clients.send(start)
        with suppress(ConnectionError):
            for _ in range(600):
                if is_answered(client):
                    break
                client.send(b"x")
                time.sleep(0.05)
        assert is_answered(client)


def test_a_steady_upload_and_a_long_wait_for_the_model_outlast_the_time_limit(impatient):
    body = json.dumps(ask("Hi")).encode().ljust(200_000)
    with Clients(impatient) as clients:
        running = clients.send(whole_request(CHAT, ask("hang")))
        impatient.wait_for(running=1, waiting=0)
        uploading = clients.send(head(CHAT, len(body)))
        for start in range(0, len(body), 10_000):
            uploading.sendall(body[start : start + 10_000])
            time.sleep(0.1)
        impatient.wait_for(running=1, waiting=1)
        assert not is_answered(running)
        running.close()
        assert uploading.recv(12) == b"HTTP/1.1 200"


@on_linux
def test_half_sent_bodies_are_bounded_and_give_way(server):
    growth = peak_growth(server)
    half = head(CHAT, 15 * MB) + b" " * (8 * MB)
    with Clients(server) as clients, ThreadPoolExecutor(40) as threads:
        stalled = [clients.send(b"") for _ in range(40)]
        for client in stalled:
            threads.submit(client.sendall, half)
        first = wait_until(lambda: next(filter(is_answered, stalled), None))
        assert first.recv(12) == b"HTTP/1.1 429"
        assert fresh_status(server, "GET", "/health") == 200
        for size in (100, 16 * MB):
            body = json.dumps(ask("Hi")).encode().ljust(size)
            assert fresh_status(server, "POST", CHAT, content=body) == 200
        for client in stalled:
            with suppress(OSError):
                client.shutdown(2)
    assert growth() < 120 * MB  # of the 320 that were offered


@on_linux
def test_many_large_bodies_at_once_are_all_answered_in_bounded_memory():
    tiny_values = json.dumps(ask("Hi"))[:-1] + ', "x": [' + "{}," * (5 * MB) + "{}]}"
    text = json.dumps(ask("Hi", x="a, " * (5 * MB)))
    with serving_puppet() as server, ThreadPoolExecutor(8) as threads:
        growth = peak_growth(server)
        bodies = [tiny_values.encode(), text.encode()] * 4
        replies = threads.map(lambda body: server.http.post(CHAT, content=body), bodies)
        assert [reply.status_code for reply in replies] == [413, 200] * 4
        assert growth() < 150 * MB  # Parsed, one body of tiny values takes 400.


@pytest.mark.parametrize("value", ["0", '"\\\\"', '"\\",["'])
def test_the_limit_on_values_counts_no_mark_in_a_string(value):
    def body(values):
        return bytearray(f'{{"x":[{",".join([value] * (values - 2))}]}}'.encode())

    assert len(parse_body(body(250_010), context=10)["x"]) == 250_008
    with pytest.raises(ApiError, match="more than 250010 JSON keys and values"):
        parse_body(body(250_011), context=10)


def test_a_full_queue_is_told_before_the_body_is_sent():
    with serving_puppet("--parallel", 1, "--max-queue", 0) as server, Clients(server) as clients:
        clients.send(whole_request(CHAT, ask("hang")))
        server.wait_for(running=1, waiting=0)
        assert clients.send(head(CHAT, MB)).recv(12) == b"HTTP/1.1 429"


@pytest.mark.parametrize(("path", "field"), [(CHAT, "stop"), (MESSAGES, "stop_sequences")])
def test_the_limit_on_stop_strings(server, path, field):
    for last, status in [(5000, 200), (5001, 400)]:
        body = ask("Hi") | {field: ["x" * 5000, "y" * last]}
        assert server.http.post(path, json=body).status_code == status


def test_an_error_does_not_repeat_a_large_value(server):
    reply = server.http.post(CHAT, json=ask("Hi", reasoning_effort="x" * MB))
    assert reply.status_code == 400 and len(reply.content) < 3000


@pytest.mark.parametrize(("count", "timeout_s"), [(1, 1), (9, 10 * TIMEOUT_S)])
def test_clients_that_never_read_are_limited_in_time_and_in_number(count, timeout_s):
    # Each event repeats the name, so a few fill the kernel's buffers.
    options = "--client-timeout", timeout_s, "--model-id", "m" * 100_000, "--keep-alive", 0.01
    with serving_puppet("--parallel", 1, *options) as server, Clients(server) as clients:
        for _ in range(count):
            clients.send(whole_request(CHAT, ask("hang", stream=True)))
        wait_until(lambda: server.metric("generations_total", outcome="cancelled") == 1)
        wait_until(lambda: server.metric("running") + server.metric("waiting") == count - 1)


def with_descriptors(count):
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))}


def test_idle_connections_leave_descriptors_for_the_model_and_lock_nobody_out(tiny_k3, tmp_path):
    options = "--expert-cache", 0, "--state-dir", tmp_path
    with (
        serving(tiny_k3, *options, **with_descriptors(96)) as server,
        Clients(server) as clients,
    ):
        idle = [clients.send([b"", b"GET /", head(CHAT, 9)][n % 3]) for n in range(150)]
        wait_until(lambda: sum(map(is_answered, idle)) > 150 - 96)
        assert fresh_status(server, "GET", "/health") == 200
        assert psutil.Process(server.process.pid).num_fds() < 96 - 16
        assert fresh_status(server, "POST", CHAT, json=ask("Hi " * 200, max_tokens=4)) == 200
        assert server.metric("expert_misses_total") > 0
        assert not all(map(is_answered, idle))
        server.process.terminate()
        clients.close()
        assert server.process.wait(TIMEOUT_S) == 0
    assert list(tmp_path.rglob("*.colibri-state"))


def test_when_every_connection_is_being_answered_a_new_one_is_refused():
    with (
        serving_puppet("--parallel", 1, "--max-queue", 100, **with_descriptors(48)) as server,
        Clients(server) as clients,
    ):
        starts = []
        while len(starts) < 48 and b"HTTP/1.1 503" not in starts:
            starts.append(clients.send(whole_request(CHAT, ask("hang", stream=True))).recv(12))
        assert starts[-1] == b"HTTP/1.1 503" and set(starts[:-1]) == {b"HTTP/1.1 200"}
        clients.close()
        wait_until(lambda: clients.send(whole_request(CHAT, ask("Hi"))).recv(12).endswith(b"200"))
