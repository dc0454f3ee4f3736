"""When one pass makes several pieces, users see what they would have seen one by one."""

import json

import pytest

from benchmarks.schemas import as_format, between, record
from colibri_py.cli.reply import print_ids, speed_line
from colibri_py.engine import Engine
from colibri_py.errors import InputError
from colibri_py.runtime.phase import Phase
from tests.drafting.oracle import Oracle, free_drafts, load_twice, outcome, with_oracle
from tests.server.process import CHAT, ask, serving, wait_until
from tests.text.chats import user
from tests.text.enforcing import tool

SMALL = record(n=between("integer", 0, 99), unit={"enum": ["C", "F"]})
SEEDED = {"temperature": 1.5, "seed": 3, "max_tokens": 24}
LETTERS = SEEDED | {"response_format": {"type": "regex", "pattern": "[a-z]{200}"}}
ENFORCED = {
    "json": {"response_format": as_format(SMALL)},
    "call": {"tools": [tool("f", SMALL)], "tool_choice": "required", "parallel_tool_calls": False},
}


@pytest.fixture(scope="module")
def models(tiny_k3):
    return load_twice(tiny_k3, exact=True, ctx=2048)


@pytest.fixture(autouse=True)
def verified(monkeypatch):
    """The spans of the VERIFY passes. Every draft is as long as the oracle may make it."""
    free_drafts(monkeypatch)
    monkeypatch.setattr(Oracle, "chances", lambda self, most: [1.0] * min(most, self._most))
    spans, run = [], Engine.run

    def noting(engine, batch, progress=None):
        spans.extend(batch.spans if batch.phase is Phase.VERIFY else ())
        return run(engine, batch, progress)

    monkeypatch.setattr(Engine, "run", noting)
    return spans


def test_a_stop_string_inside_an_accepted_draft_ends_the_reply_there(models, verified):
    plain, drafting = models
    whole = plain.generate("Hi", **LETTERS)
    stop = whole.text[3:5]
    expected = plain.generate("Hi", stop=stop, **LETTERS)
    stream = with_oracle(drafting, [whole], "right").stream("Hi", stop=stop, **LETTERS)
    assert "".join(piece.text for piece in stream) == whole.text[:3]
    assert outcome(stream.result) == outcome(expected) and stream.stop_string == stop
    (span,) = verified
    assert span.end > len(expected.prompt_ids + expected.ids)


def test_a_stream_tells_of_no_piece_that_waits_and_a_cancel_leaves_no_result(models, verified):
    plain, drafting = models
    whole = plain.generate("Hi", **LETTERS)
    with_oracle(drafting, [whole], "right")
    stream, finished = (drafting.stream("Hi", stop=whole.text[3:5], **LETTERS) for _ in range(2))
    for count in 1, 2, 3:
        next(stream), next(finished)
        assert (stream.ids, stream.stop_string, stream.is_over) == (whole.ids[:count], None, False)
    assert stream._reply.finish_reason == "stop" and len(verified) == 2
    with pytest.raises(InputError, match="no result yet"):
        _ = stream.result
    assert finished.run_to_end().ids == finished.ids == whole.ids[:5]
    stream.cancel()
    with pytest.raises(InputError, match="cancelled"):
        stream.run_to_end()
    assert (list(stream), stream.ids) == ([], whole.ids[:3])
    turn = [*whole.prompt_ids, *stream.ids, 9]
    assert outcome(drafting.generate(turn, **SEEDED)) == outcome(plain.generate(turn, **SEEDED))


@pytest.mark.parametrize("kind", ENFORCED)
def test_enforced_output_is_unchanged_and_a_forbidden_draft_is_cut_first(
    models, verified, monkeypatch, kind
):
    plain, drafting = models
    options = {"think": "off", "seed": 1, **ENFORCED[kind]}
    expected = plain.stream_chat([user("Hi")], **options)
    pieces, result = list(expected), expected.result
    assert result.finish_reason == ("stop" if kind == "json" else "tool_calls")
    (forbidden,) = plain.generate("~", max_tokens=1).prompt_ids[-1:]
    propose = Oracle.propose
    monkeypatch.setattr(Oracle, "propose", lambda o, n: [*propose(o, 3), *[forbidden] * (n - 3)])

    stream = with_oracle(drafting, [result], "right").stream_chat([user("Hi")], **options)
    assert list(stream) == pieces
    assert stream.result.tool_calls == result.tool_calls
    assert stream.result.stats.accepted_tokens > 3
    assert not any(forbidden in span.ids for span in verified)


def test_run_prints_each_id_once_and_counts_the_drafts(models, capsys):
    plain, drafting = models
    expected = plain.generate("Hi", **LETTERS)
    stream = with_oracle(drafting, [expected], "right", most=3).stream("Hi", **LETTERS)
    next(stream)
    print_ids(stream)
    assert capsys.readouterr().out.split() == list(map(str, expected.ids))
    assert speed_line(stream.result.stats).endswith("(17 of 17 drafted were accepted)")
    assert "draft" not in speed_line(expected.stats)


def test_the_server_streams_every_piece_and_reports_the_drafts(tiny_k3):
    text = "abcde" * 4 + "vwxyz" + "abcde" * 4
    body = ask("Hi", temperature=0, reasoning_effort="none", stop="zabcdeab", stream=True)
    body["response_format"] = {"type": "regex", "pattern": text}
    body["stream_options"] = {"include_usage": True}
    with serving(tiny_k3, "--backend", "cpu", module="tests.drafting.eager") as server:
        *events, _ = server.http.post(CHAT, json=body).text.strip().split("\n\n")
        *chunks, last = (json.loads(event.removeprefix("data: ")) for event in events)
        deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
        assert "".join(delta.get("content", "") for delta in deltas) == text[:24]
        details = last["usage"]["completion_tokens_details"]
        accepted = details["accepted_prediction_tokens"]
        drafted = accepted + details["rejected_prediction_tokens"]
        assert drafted == server.metric("drafted_tokens_total") > accepted
        assert accepted == server.metric("accepted_tokens_total") > 0
        wait_until(lambda: f" drafted={drafted} accepted={accepted} " in server.log())
