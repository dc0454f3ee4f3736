"""What a browser is told: which origins may call, and what the page may load."""

import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from colibri_py import InputError
from colibri_py.server.guards import Guards
from colibri_py.server.options import ServerOptions
from tests.server.process import CHAT, ask, serving_puppet

APP, EXTENSION = "https://app.test", "chrome-extension://abc"
ALLOWED = "access-control-allow-origin"


@pytest.fixture(scope="module")
def server():
    origins = "--allow-origin", "https://App.test:443/", "--allow-origin", EXTENSION
    with serving_puppet("--api-key", "secret", *origins) as server:
        yield server


def preflight(server, origin):
    headers = {
        "origin": origin,
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization,x-api-key,x-stainless-os",
    }
    return server.http.options(CHAT, headers=headers)


@pytest.mark.parametrize("origin", [APP, EXTENSION])
def test_a_preflight_needs_no_key(server, origin):
    response = preflight(server, origin)
    assert (response.status_code, response.headers[ALLOWED]) == (200, origin)
    allowed = response.headers["access-control-allow-headers"]
    assert allowed == "authorization,x-api-key,x-stainless-os"


@pytest.mark.parametrize("origin", ["http://app.test", f"{APP}:8", "http://localhost:3000", "null"])
def test_other_origins_get_no_leave(server, origin):
    response = preflight(server, origin)
    assert response.is_client_error and ALLOWED not in response.headers
    headers = {"origin": origin, "x-api-key": "secret"}
    assert ALLOWED not in server.http.get("/v1/models", headers=headers).headers


@pytest.mark.parametrize(
    ("body", "key", "status"),
    [
        (ask("Hi", stream=True), "secret", 200),
        ({}, "secret", 400),
        (ask("Hi"), "wrong", 401),
        (ask("fail"), "secret", 500),
    ],
)
def test_an_allowed_origin_can_read_errors_too(server, body, key, status):
    response = server.http.post(CHAT, json=body, headers={"origin": APP, "x-api-key": key})
    assert (response.status_code, response.headers[ALLOWED]) == (status, APP)


@pytest.mark.parametrize(
    ("allowed", "origin", "status"),
    [
        ([APP], APP, 200),
        ([APP], f"{APP}.other.test", 403),
        ([APP], "null", 403),
        (["*"], APP, 200),
        ([], "http://192.0.2.1:8000", 200),
        ([], "http://192.0.2.1:9000", 403),
    ],
)
def test_without_a_key_the_page_and_the_allowed_origins_pass(allowed, origin, status):
    options = ServerOptions(host="0.0.0.0", allow_no_key=True, allowed_origins=allowed)
    client = TestClient(Guards(Response(), options))  # which opens no socket
    headers = {"host": "192.0.2.1:8000", "origin": origin}
    assert client.post(CHAT, headers=headers).status_code == status


@pytest.mark.parametrize("origin", ["", "localhost:3000", "null", f"{APP}/chat", "https://*.test"])
def test_what_is_no_origin_is_refused(origin):
    with pytest.raises(InputError, match="a scheme and a host"):
        ServerOptions(allowed_origins=[origin])


def test_the_page_needs_no_key_and_opens_nothing_else(server):
    page = server.http.get("/ui/", follow_redirects=True)
    assert page.status_code == 200 and page.headers["content-type"].startswith("text/html")
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    for path in "/ui/none.js", "/ui/..%2Fpage.py", "/ui/..%2Fmetrics":
        assert server.http.get(path).status_code == 404
