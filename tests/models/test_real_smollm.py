"""The trained SmolLM2, against transformers and through the server."""

import pytest

import colibri_py
from colibri_py.hub.locate import locate
from tests.engine.running import assert_close, greedy, load
from tests.models.test_real_granite import QUESTION, TOKENS, run_transformers
from tests.server.process import CHAT, ask, serving

pytestmark = pytest.mark.real_model


@pytest.fixture(scope="module")
def smollm():
    return locate("HuggingFaceTB/SmolLM2-135M-Instruct")


def test_exact_gives_the_prompt_tokens_and_logits_of_transformers(smollm):
    ids, expected_tokens, expected_logits = run_transformers(smollm)
    with colibri_py.load(smollm) as model:
        assert model.stream_chat([{"role": "user", "content": QUESTION}]).prompt_ids == ids
    tokens, logits = greedy(load(smollm, threads=2), ids, TOKENS)
    assert tokens == expected_tokens
    assert_close(logits, expected_logits)


def test_it_chats_through_the_server(smollm):
    with serving(smollm) as server:
        body = ask("What is the capital of France?", temperature=0, max_tokens=100)
        (choice,) = server.http.post(CHAT, json=body).json()["choices"]
    assert "Paris" in choice["message"]["content"]
    assert choice["finish_reason"] == "stop"
