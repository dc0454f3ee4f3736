"""The Python API on whole models."""

import json
import subprocess
import sys

import numpy as np
import pytest

import colibri_py
from colibri_py.text import load_tokenizer

EXACT = {"bits": 32, "exact": True, "backend": "cpu", "threads": 1}
HELLO = [{"role": "user", "content": "Hello!"}]


@pytest.fixture(scope="module", params=["tiny_k3", "tiny_granite"])
def model(request):
    with colibri_py.load(request.getfixturevalue(request.param), **EXACT) as model:
        yield model


def test_greedy_generation_follows_the_logits(model):
    result = model.generate("The sky", max_tokens=8, temperature=0)
    ids = result.prompt_ids + result.ids
    logits = model.logits(ids)
    assert (logits.shape, logits.dtype) == ((len(ids), model.vocab_size), np.float32)
    spelled = load_tokenizer(model.folder).vocab_size  # rows beyond it are padding
    assert logits[len(result.prompt_ids) - 1 : -1, :spelled].argmax(axis=1).tolist() == result.ids
    assert model.generate(result.prompt_ids, max_tokens=8, temperature=0).text == result.text


def test_logits_start_afresh_and_belong_to_the_caller(model):
    first = model.logits([1, 2, 3])
    kept = first.copy()
    model.logits([4, 5, 6])
    np.testing.assert_array_equal(first, kept)
    np.testing.assert_array_equal(model.logits([1, 2, 3]), kept)


def test_streamed_pieces_join_to_the_unstreamed_reply(model):
    whole = model.chat(HELLO, max_tokens=12, seed=3)
    stream = model.stream_chat(HELLO, max_tokens=12, seed=3)
    pieces = list(stream)
    assert stream.result.ids == whole.ids
    assert "".join(piece.text for piece in pieces) == whole.text
    assert "".join(piece.reasoning for piece in pieces) == whole.reasoning


def test_seeds_give_different_replies(model):
    first, second = (model.generate([1], max_tokens=8, temperature=9, seed=s) for s in (1, 2))
    assert first.ids != second.ids


def test_a_stop_string_cuts_plain_text(model):
    options = {"max_tokens": 24, "temperature": 5, "seed": 0}
    text = model.generate("The sky", **options).text
    stop = text[len(text) // 2 :][:2]
    cut = model.generate("The sky", stop=stop, **options)
    assert (cut.text, cut.finish_reason) == (text[: text.index(stop)], "stop")


def test_loading_reports_its_progress(tiny_k3):
    fractions = []
    colibri_py.load(tiny_k3, backend="cpu", progress=fractions.append).close()
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1


@pytest.mark.parametrize("name", ["chat_think", "chat_plain", "chat_tool"])
def test_golden_chats(golden, name):
    folder = golden / "kimi-k3-tiny"
    chats = json.loads((folder / "expected.json").read_text())["chats"]
    chat = next(chat for chat in chats if chat["name"] == name)
    request, parsed = chat["request"], chat["parsed"]
    think = "max" if request.get("thinking", True) else "off"

    with colibri_py.load(folder, **EXACT) as model:
        result = model.chat(request["messages"], request.get("tools"), think=think, temperature=0)

    calls = [{"name": c.name, "arguments": json.loads(c.arguments)} for c in result.tool_calls]
    assert (result.prompt_ids, result.ids) == (chat["ids"], chat["greedy_ids"])
    assert result.reasoning == (parsed["reasoning_content"] or "")
    assert (result.text, calls) == (parsed["content"], parsed["tool_calls"])
    assert result.finish_reason == ("tool_calls" if calls else "stop")


def test_every_public_name_is_reachable_from_a_bare_import():
    program = "import colibri_py; [getattr(colibri_py, n) for n in ['ops', *colibri_py.__all__]]"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
    assert not hasattr(colibri_py, "misspelt")
