"""A client can find out how large the context is, and recognises that it is full."""

from pathlib import Path

import anthropic
import openai
import pytest

from colibri_py.errors import ContextError
from colibri_py.server.errors import as_api_error
from colibri_py.server.paths import PathHider
from tests.server.process import CHAT, MESSAGES, ask, serving

CONTEXT = 320
COMPLETIONS = "/v1/completions"


@pytest.fixture(scope="module")
def server(tiny_k3):
    with serving(tiny_k3, "--ctx", CONTEXT) as server:
        yield server


def openai_message(response):
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert f"maximum context length is {CONTEXT} tokens" in error["message"]
    return error["message"]


def anthropic_message(response):
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    return error["message"]


def text_of(server, tokens):
    """A message that makes a prompt of this length in Anthropic's API: each mark is one token."""
    counted = server.http.post(f"{MESSAGES}/count_tokens", json=ask("\x01")).json()
    return "\x01" * (1 + tokens - counted["input_tokens"])


@pytest.mark.parametrize("stream", [False, True])
def test_the_official_clients_get_each_apis_own_error(server, stream):
    request = ask(text_of(server, 508), max_tokens=1, stream=stream)
    with pytest.raises(openai.BadRequestError) as refusal:
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="no").chat.completions.create(**request)
    assert refusal.value.code == "context_length_exceeded"
    openai_message(refusal.value.response)
    with pytest.raises(anthropic.BadRequestError) as refusal:
        anthropic.Anthropic(base_url=server.url, api_key="no").messages.create(**request)
    message = anthropic_message(refusal.value.response)
    assert message.startswith("prompt is too long: 508 tokens > 320 maximum")


def test_a_prompt_that_just_fills_the_context_is_too_long(server):
    fits, fills = (ask(text_of(server, tokens)) for tokens in (CONTEXT - 1, CONTEXT))
    assert server.http.post(MESSAGES, json=fits).status_code == 200
    message = anthropic_message(server.http.post(MESSAGES, json=fills))
    assert message == "prompt is too long: 320 tokens > 319 maximum"


@pytest.mark.parametrize("tokens", [CONTEXT, CONTEXT + 1, 1_000_000])
def test_token_ids_are_counted(server, tokens):
    response = server.http.post(COMPLETIONS, json={"prompt": [1] * tokens})
    assert f"resulted in {tokens} tokens" in openai_message(response)


def test_a_history_too_long_to_parse_is_a_full_context_too(server):
    body = {"messages": [{"role": "user", "content": "Hi"}] * 100_000}
    assert "at least 100000 tokens" in openai_message(server.http.post(CHAT, json=body))
    message = anthropic_message(server.http.post(MESSAGES, json=body))
    assert message.startswith("prompt is too long: 100000 tokens > 320 maximum")


def test_the_reason_for_a_context_is_kept():
    error = ContextError(9, 8, reason="/models/glm has no indexer")
    told = as_api_error(error, PathHider(Path("/models/glm"), []))
    for shape in told.for_openai(), told.for_anthropic():
        assert "(the model has no indexer)" in shape["error"]["message"]


def test_the_list_of_models_gives_the_context(server):
    (listed,) = server.http.get("/v1/models").json()["data"]
    for model in listed, server.http.get("/v1/models/any/name").json():
        sizes = [model[name] for name in ("context_length", "max_model_len", "max_input_tokens")]
        assert sizes == [CONTEXT] * 3
