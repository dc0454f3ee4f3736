"""The generation loop, on a scripted engine."""

from dataclasses import astuple

import numpy as np
import pytest

from colibri_py import ComputeError, InputError
from colibri_py.options import RAW_MAX_TOKENS
from tests.generate.scripted import (
    CALL,
    CHAT_STOP,
    END_OF_THOUGHT,
    ENGINE_STOP,
    TOKENIZER_STOP,
    TOOL_CALL,
    VOCAB_SIZE,
    AsciiParser,
    ScriptedEngine,
    chat_model,
    ids_model,
    script,
)

HELLO = [{"role": "user", "content": "hello"}]


def chat(*parts, **options):
    return chat_model(ScriptedEngine(script(*parts))).chat(HELLO, **options)


@pytest.mark.parametrize("stop_id", [ENGINE_STOP, TOKENIZER_STOP, CHAT_STOP])
def test_any_stop_id_ends_the_reply_and_is_in_its_ids_only(stop_id):
    result = chat("hm", END_OF_THOUGHT, "hi", stop_id, "more")
    assert (result.reasoning, result.text, result.finish_reason) == ("hm", "hi", "stop")
    assert result.ids == script("hm", END_OF_THOUGHT, "hi", stop_id)
    assert result.prompt_ids == script("hello")


def test_a_stop_id_at_the_limit_is_a_stop():
    assert chat("a", CHAT_STOP, max_tokens=2).finish_reason == "stop"


def test_each_token_but_the_last_is_fed_back():
    engine = ScriptedEngine([7, 8, 9, 10])
    result = ids_model(engine).generate(np.array([1, 2]), max_tokens=3)
    assert (result.ids, result.text, result.finish_reason) == ([7, 8, 9], "", "length")
    assert engine.calls == [[1, 2], [7], [8]]


def test_by_default_a_chat_may_fill_the_context_and_plain_text_may_not():
    engine = ScriptedEngine(script("a" * 300), context=200)
    assert len(chat_model(engine).chat(HELLO).ids) == 200 - len("hello")
    assert len(ids_model(engine).generate([1]).ids) == RAW_MAX_TOKENS


def test_max_tokens_is_clamped_to_the_context():
    result = ids_model(ScriptedEngine([5] * 20, context=10)).generate([1, 2, 3], max_tokens=99)
    assert (len(result.ids), result.finish_reason) == (7, "length")


def test_a_tool_call_gives_its_finish_reason():
    result = chat(END_OF_THOUGHT, CALL, CHAT_STOP)
    assert (result.tool_calls, result.finish_reason) == ([TOOL_CALL], "tool_calls")


def test_a_stop_string_cuts_the_answer_but_not_the_reasoning():
    result = chat("END?", END_OF_THOUGHT, "an EN and END of it", stop=["never", "END"])
    assert (result.reasoning, result.text, result.finish_reason) == ("END?", "an EN and ", "stop")
    assert result.ids == script("END?", END_OF_THOUGHT, "an EN and END")


@pytest.mark.parametrize(
    ("stop", "text", "reason"), [("b~c", "ab~", "length"), ("b~", "a", "stop")]
)
def test_text_held_back_is_settled_at_the_end(stop, text, reason):
    result = chat(END_OF_THOUGHT, "ab~c", max_tokens=4, stop=stop)
    assert (result.text, result.finish_reason) == (text, reason)


def test_a_stream_computes_one_token_for_each_piece():
    engine = ScriptedEngine(script("a", END_OF_THOUGHT, "b", CHAT_STOP))
    fractions = []
    stream = chat_model(engine).stream_chat(HELLO, progress=fractions.append)
    assert engine.calls == []
    assert next(stream).reasoning == "a"
    assert (len(engine.calls), stream.ids) == (1, script("a"))
    with pytest.raises(InputError, match="no result yet"):
        _ = stream.result
    assert [piece.text for piece in stream] == ["", "b", ""]
    assert (stream.result.text, fractions) == ("b", [1.0])


def test_stats_cover_one_request(monkeypatch):
    model = ids_model(ScriptedEngine([5] * 9))
    assert model.generate([1], max_tokens=1).stats.decode_tok_s is None
    # Steps of 2, 0.25 and 0.25 seconds, and a slow reader in between.
    clock = iter([0, 2, 10, 10.25, 20, 20.25])
    monkeypatch.setattr("colibri_py.generate.scheduler.perf_counter", clock.__next__)
    stats = model.generate([1] * 6, max_tokens=3).stats
    assert astuple(stats) == (6, 3, 2, 0.5, 3, 4, 24, 3, 3000, 0, 0, 0)


def test_an_unfinished_request_tells_its_own_cost():
    model = ids_model(ScriptedEngine([5, 6, ComputeError("not finite")]))
    stream = model.stream([1] * 4)
    assert stream.stats_so_far is None
    with pytest.raises(ComputeError):
        list(stream)
    model.generate([1], max_tokens=1)
    stats = stream.stats_so_far
    assert (stats.prompt_tokens, stats.generated_tokens, stats.disk_bytes) == (4, 2, 3000)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ([VOCAB_SIZE], {}, f"{VOCAB_SIZE} is out of range"),
        ([-1], {}, "-1 is out of range"),
        ([1.5], {}, "must be integers"),
        (b"ab", {}, "sequence of token ids"),
        (None, {}, "sequence of token ids"),
        ([1] * 11, {}, "11 tokens, more than the context of 10"),
        ([1] * 10, {}, "fills the context"),
        ("text", {}, "text prompt needs a tokenizer"),
        ([1], {"stop": "x"}, "stop string needs a tokenizer"),
        ([1], {"top_p": 2}, "top_p"),
    ],
)
def test_a_bad_request_is_refused_at_once_and_disturbs_no_stream(prompt, options, message):
    model = ids_model(ScriptedEngine([5, 6], context=10))
    running = model.stream([1], max_tokens=2)
    next(running)
    with pytest.raises(InputError, match=message):
        model.stream(prompt, **options)
    next(running)
    assert running.result.ids == [5, 6]


@pytest.mark.parametrize("request_name", ["generate", "logits"])
def test_an_overtaken_stream_goes_on_from_its_own_state(request_name):
    engine = ScriptedEngine([5, 6, ENGINE_STOP])
    model = ids_model(engine)
    unfinished = model.stream([1])
    next(unfinished)
    getattr(model, request_name)([2])
    engine.batches.clear()
    assert len(list(unfinished)) == 2
    assert (unfinished.result.ids, engine.calls) == ([5, 6, ENGINE_STOP], [[5], [6]])


@pytest.mark.parametrize("error", [ComputeError("not finite"), KeyboardInterrupt()])
def test_a_stream_goes_on_after_a_batch_that_failed(error):
    model = ids_model(ScriptedEngine([5, error, 6, ENGINE_STOP]))
    stream = model.stream([1])
    with pytest.raises(type(error)):
        list(stream)
    assert model.generate([1], max_tokens=1).ids == [5]
    assert stream.run_to_end().ids == [5, 6, ENGINE_STOP]


def test_the_phase_is_stated_and_not_guessed_from_the_rows():
    engine = ScriptedEngine([5, 6])
    engine.chunk = 2
    ids_model(engine).generate([1, 2, 3], max_tokens=2)
    assert [batch.phase.name for batch in engine.batches] == ["PREFILL", "PREFILL", "DECODE"]
    assert engine.calls == [[1, 2], [3], [5]]


@pytest.mark.parametrize(
    ("seed", "calls"), [(None, [[1, 2], [5, 6, 7]]), (0, [[1, 2], [5], [6], [7]])]
)
def test_a_reply_that_lost_its_state_takes_its_tokens_in_again(seed, calls):
    engine = ScriptedEngine([5, 6, 7, 8])
    stream = ids_model(engine).stream([1, 2], seed=seed, max_tokens=4)
    for _ in range(3):
        next(stream)
    engine.batches.pop().spans[0].sequence.drop_state()
    engine.batches.clear()
    assert (stream.run_to_end().ids, engine.calls) == ([5, 6, 7, 8], calls)


def test_a_stream_that_was_interrupted_inside_its_parser_says_so(monkeypatch):
    stream = chat_model(ScriptedEngine(script("abc"))).stream_chat(HELLO)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(AsciiParser, "push", lambda parser, token: 1 / 0)
        next(stream)
    with pytest.raises(InputError, match="middle of a token"):
        next(stream)


def test_a_closed_model_says_so():
    engine = ScriptedEngine([5, 6])
    with ids_model(engine) as model:
        stream = model.stream([1])
    for use in (lambda: next(stream), lambda: model.stream([1]), lambda: model.logits([1])):
        with pytest.raises(InputError, match="closed"):
            use()
    model.close()
    assert engine.times_closed == 1
