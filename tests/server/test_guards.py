"""Who is served, and where."""

import json
import signal
import sys

import pytest
from click.testing import CliRunner

from colibri_py import InputError
from colibri_py.cli import main
from colibri_py.server import listening
from tests.server.process import CHAT, MESSAGES, ask, serving_puppet

KEY = {"x-api-key": "secret"}


@pytest.fixture(scope="module")
def server():
    with serving_puppet("--api-key", "secret", "--allowed-host", "Box.test", "--max-body", 1) as it:
        yield it


@pytest.fixture
def invoke(monkeypatch):
    """Runs the command as far as binding, which it never does."""

    def refuse(host, port):
        raise InputError("would bind")

    monkeypatch.setattr(listening, "bind", refuse)
    monkeypatch.setattr(signal, "signal", lambda *args: None)
    return lambda *options: CliRunner().invoke(main, ["serve", "model", *options]).output


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (KEY, 200),
        ({"authorization": "Bearer secret", "x-api-key": "other"}, 200),
        ({}, 401),
        ({"authorization": "Bearer secre"}, 401),
        ({"x-api-key": b"s\xe9cret"}, 401),
        ({**KEY, "host": "localhost:1"}, 200),
        ({**KEY, "host": "[::1]:1"}, 200),
        ({**KEY, "host": "box.test"}, 200),
        ({**KEY, "host": "localhost.other.test"}, 403),
        ({**KEY, "host": "["}, 403),
    ],
)
def test_keys_and_host_headers(server, headers, status):
    assert server.http.post(MESSAGES, json=ask("Hi"), headers=headers).status_code == status
    assert server.http.get("/metrics", headers=headers).status_code == status


def test_health_needs_no_key(server):
    assert server.http.get("/health").json() == {"status": "ok"}
    assert server.http.head("/").status_code == 200


def test_without_a_key_other_origins_are_refused():
    with serving_puppet() as server:
        for origin, status in [
            (server.url, 200),
            ("http://localhost:3000", 403),
            ("http://127.0.0.1:3000", 403),
            ("https://other.test", 403),
        ]:
            response = server.http.post(CHAT, json=ask("Hi"), headers={"origin": origin})
            assert response.status_code == status


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("size", "status"), [(10**6, 200), (10**6 + 1, 413)])
def test_the_body_limit(server, chunked, size, status):
    body = json.dumps(ask("Hi")).encode().ljust(size)
    content = iter([body[:1000], body[1000:]]) if chunked else body
    assert server.http.post(CHAT, content=content, headers=KEY).status_code == status


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "would bind"),
        (["--host", "0.0.0.0"], "--allow-no-key"),
        (["--host", ""], "--allow-no-key"),
        (["--host", "0.0.0.0", "--api-key", ""], "not empty"),
        (["--host", "0.0.0.0", "--api-key", "secret"], "would bind"),
        (["--host", "0.0.0.0", "--allow-no-key"], "would bind"),
    ],
)
def test_other_addresses_need_a_key_or_the_opt_out(invoke, options, message):
    assert message in invoke(*options)


def test_a_missing_extra_is_named(invoke, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "serve extra" in invoke()


def test_a_port_in_use_is_named(server):
    port = server.http.base_url.port
    with pytest.raises(InputError, match=f"port {port}"):
        listening.bind("127.0.0.1", port)
