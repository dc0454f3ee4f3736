"""Requests that run together."""

import numpy as np
import pytest

import colibri_py
from colibri_py.engine import Engine
from colibri_py.errors import ComputeError, InputError
from colibri_py.generate.stream import Together
from colibri_py.memory.budget import Budget
from colibri_py.memory.footprint import Footprint
from colibri_py.runtime.phase import Phase
from tests.engine.pretend_gpu import PretendGpu
from tests.engine.running import prompt
from tests.engine.test_room import held
from tests.support.backends import each_gpu
from tests.support.building import from_files

EXACT = {"backend": "cpu", "exact": True, "bits": 16, "threads": 1}
SAMPLED = {"temperature": 2, "max_tokens": 6}
both_kinds = pytest.mark.parametrize("family", ["tiny_k3", "tiny_granite"])


@pytest.fixture
def folder(request, family):
    return request.getfixturevalue(family)


@pytest.fixture
def batches(monkeypatch):
    """The phase and the spans' lengths of each pass."""
    seen, run = [], Engine.run

    def recording(engine, batch, progress=None):
        seen.append((batch.phase, [len(span.ids) for span in batch.spans]))
        return run(engine, batch, progress)

    monkeypatch.setattr(Engine, "run", recording)
    return seen


def alone(folder, prompts, settings=EXACT, **options):
    with colibri_py.load(folder, **settings | {"reuse": False}) as model:
        return [model.generate(ids, **options).ids for ids in prompts]


def ids_of(results):
    return [result.ids for result in results]


@both_kinds
@pytest.mark.parametrize("expert_cache", [None, 0.0003])
def test_together_each_gets_its_solo_answer(folder, batches, expert_cache):
    prompts, options = [prompt(n) for n in (5, 130, 1, 40)], SAMPLED | {"seed": 1}
    model = colibri_py.load(folder, expert_cache=expert_cache, **EXACT)
    results = model.generate_many(prompts, **options)
    assert batches[:2] == [(Phase.PREFILL, [1, 5, 40, 130]), (Phase.DECODE, [1] * 4)]
    assert sum(r.stats.disk_bytes for r in results) == model._engine.counters().get("disk_bytes", 0)
    assert ids_of(results) == alone(folder, prompts, **options)


@each_gpu
@both_kinds
def test_a_gpu_gives_the_cpus_answers(folder, gpu):
    prompts, options = [prompt(n) for n in (5, 9, 2)], {"temperature": 0, "max_tokens": 3}
    model = colibri_py.load(folder, **EXACT | {"backend": gpu})
    assert ids_of(model.generate_many(prompts, **options)) == alone(folder, prompts, **options)
    assert model._engine.counters()["kernel_launches"]


@each_gpu
def test_a_gpu_draws_for_every_row(tiny_granite, gpu):
    model = colibri_py.load(tiny_granite, backend=gpu)
    results = model.generate_many([prompt(3)] * 3 + [prompt(4)], temperature=0, max_tokens=3)
    assert results[0].ids == results[1].ids == results[2].ids != results[3].ids
    assert model._engine.counters()["cb_draw_in_blocks"] == 2


@both_kinds
def test_a_seed_repeats_in_fast_arithmetic_whoever_else_is_there(folder):
    fast, options = {"backend": "cpu"}, SAMPLED | {"seed": 1, "logprobs": 0}
    model = colibri_py.load(folder, reuse=False, **fast)
    expected = model.generate(prompt(20), **options).logprobs
    streams = [model.stream(prompt(n), **SAMPLED) for n in range(1, 12)]
    streams.append(model.stream(prompt(20), **options))
    list(model.as_completed(streams))
    assert streams[-1].result.logprobs == expected


def test_a_short_request_ends_inside_a_long_prompt(tiny_granite):
    model, together = colibri_py.load(tiny_granite, backend="cpu"), Together()
    long, short = model.stream(prompt(2000), max_tokens=1), model.stream(prompt(3), max_tokens=2)
    together.step([long])
    while not short.is_over:
        together.step([long, short])
    assert 0 < long._reply.sequence.computed <= 1024


def test_short_prompts_never_starve_a_long_one(tiny_granite, batches):
    model = colibri_py.load(tiny_granite, backend="cpu", chunk=40)
    model.generate_many([prompt(n) for n in (100, 21, 22, 23)], max_tokens=1)
    assert batches[0] == (Phase.PREFILL, [21, 9, 10])


def test_a_streamed_prompt_keeps_its_one_sweep_and_rows_share_their_reads(tiny_granite, batches):
    model = colibri_py.load(tiny_granite, expert_cache=0, reuse=False, **EXACT)
    solo = model.generate(prompt(2), temperature=0, max_tokens=5).stats.disk_bytes
    results = model.generate_many([prompt(2)] * 4, temperature=0, max_tokens=5)
    assert sum(result.stats.disk_bytes for result in results) <= 1.1 * solo
    batches.clear()
    model.generate_many([prompt(700), prompt(3)], max_tokens=1)
    assert batches == [(Phase.PREFILL, [3, 700])]


@both_kinds
@pytest.mark.parametrize("endings", [(3, 4, 5), (0, 0, 0)])
def test_a_common_start_is_computed_once(folder, batches, endings):
    prompts = [prompt(200) + prompt(n) for n in endings]
    results = colibri_py.load(folder, **EXACT).generate_many(prompts, temperature=0, max_tokens=2)
    prefilled = sum(sum(lengths) for phase, lengths in batches if phase is Phase.PREFILL)
    assert prefilled == 200 + sum(endings)
    assert ids_of(results) == alone(folder, prompts, temperature=0, max_tokens=2)


def test_owners_share_nothing(tiny_granite):
    model = colibri_py.load(tiny_granite, **EXACT)
    streams = [model.stream(prompt(200), max_tokens=2, owner=owner) for owner in "ab"]
    assert [each.result.stats.cached_tokens for each in model.as_completed(streams)] == [0, 0]


@pytest.fixture
def tight(monkeypatch):
    """Loads with room for the state of so many tokens, in each of so many sequences."""

    def load(folder, sequences, tokens, **settings):
        needs = Footprint(*from_files(folder), 16, tokens, page_bits=32)
        room = sequences * needs.state.bytes_for(tokens) + needs.scratch_bytes(64) + 200_000
        budget = Budget(needs.trunk_bytes + needs.expert_bytes + room)
        monkeypatch.setattr("colibri_py.engine.loader.plannable_memory", lambda *_: budget)
        return colibri_py.load(folder, ctx=tokens, chunk=64, **EXACT, **settings), budget

    return load


def test_one_that_never_started_holds_up_nobody_once_it_has_left(tiny_granite, tight):
    (model, _), together = tight(tiny_granite, 1, 2000), Together()
    first, large = model.stream(prompt(1000), temperature=0), model.stream(prompt(1990))
    for _ in range(20):
        together.step([first, large])
    assert large.stats_so_far is None and len(model._engine.snapshots)
    small = model.stream(prompt(3), max_tokens=1)
    for _ in range(20):
        together.step([first, small])
    assert small.is_over and not first.is_over


def test_two_callers_who_take_each_others_memory_both_get_on(tiny_granite, tight):
    model, _ = tight(tiny_granite, 1, 512, reuse=False)
    callers = [(Together(), model.stream(prompt(n), max_tokens=1)) for n in (500, 501)]
    for _ in range(12):
        for together, stream in callers:
            together.step([stream])
    assert all(stream.is_over for _, stream in callers)


def test_an_error_late_in_a_prompt_is_found(tiny_k3):
    def fail_late(fraction):
        if fraction > 0.7:
            raise ComputeError("late")

    model, together = colibri_py.load(tiny_k3, chunk=32, **EXACT), Together()
    streams = [
        model.stream(prompt(200), max_tokens=1),
        model.stream(prompt(90), progress=fail_late),
    ]
    for _ in range(20):
        together.step(streams)
    assert streams[0].result.ids and str(streams[1]._reply.error) == "late"


def test_an_error_in_one_replys_token_keeps_its_cause(tiny_k3, batches):
    model = colibri_py.load(tiny_k3, **EXACT)
    bad, good = (model.stream(prompt(n), temperature=0, max_tokens=2) for n in (3, 4))
    bad._reply._parse = lambda *_: 1 / 0
    list(model.as_completed([bad, good]))
    with pytest.raises(ZeroDivisionError):
        _ = bad.result
    assert batches == [(Phase.PREFILL, [3, 4]), (Phase.DECODE, [1])]


@both_kinds
@pytest.mark.parametrize("reuse", [False, True])
def test_when_pages_run_out_requests_wait_and_resume(folder, tight, batches, reuse):
    """Each starts in one page and grows into a second, and fewer than all fit."""
    prompts, options = [prompt(120 + n) for n in range(7)], {"temperature": 0, "max_tokens": 14}
    expected = alone(folder, prompts, **options)
    model, budget = tight(folder, 3, 256, reuse=reuse)
    batches.clear()
    streams, together = [model.stream(ids, **options) for ids in prompts], Together()
    while going := [stream for stream in streams if not stream.is_over]:
        together.step(going)
        assert held(model._engine)[1] <= budget.own
    assert ids_of(stream.result for stream in streams) == expected
    assert 1 < max(len(lengths) for phase, lengths in batches if phase is Phase.DECODE) < 7
    assert model._engine.plan.cache_slots is None


@both_kinds
def test_an_error_or_a_cancel_ends_only_its_own_request(folder):
    def fail(fraction):
        raise ComputeError("mine alone")

    model, options = colibri_py.load(folder, **EXACT), SAMPLED | {"seed": 1}
    streams = [model.stream(prompt(5), **options), model.stream(prompt(6), progress=fail)]
    streams.append(model.stream(prompt(7), progress=lambda _: streams[2].cancel()))
    assert len(list(model.as_completed(streams))) == 3
    assert [streams[0].result.ids] == alone(folder, [prompt(5)], **options)
    with pytest.raises(ComputeError, match="mine alone"):
        _ = streams[1].result
    with pytest.raises(InputError, match="cancelled"):
        _ = streams[2].result


@both_kinds
@pytest.mark.parametrize("runs", [1, 4, 9])
def test_all_go_on_when_the_gpu_fails(folder, monkeypatch, runs):
    gpu, prompts, options = PretendGpu(), [prompt(n) for n in (5, 9)], SAMPLED | {"seed": 1}
    monkeypatch.setattr("colibri_py.engine.selection.gpu_backend", lambda name, exact: gpu)
    model = colibri_py.load(folder, **EXACT | {"backend": "cuda", "chunk": 2})
    gpu.runs_left = runs
    assert ids_of(model.generate_many(prompts, **options)) == alone(folder, prompts, **options)
    assert "on CPU" in model.summary


def test_chats_together_get_their_solo_answers_in_order(tiny_k3):
    model, options = colibri_py.load(tiny_k3, **EXACT), SAMPLED | {"seed": 1}
    chats = [[{"role": "user", "content": text}] for text in ("A longer question", "Hi")]
    together = ids_of(model.chat_many(chats, **options))
    assert together == [model.chat(chat, **options).ids for chat in chats]
    assert together[0] != together[1]


def test_streams_are_taken_only_as_places_fall_free(tiny_granite):
    model, made = colibri_py.load(tiny_granite, **EXACT), []
    streams = (made.append(n) or model.stream(prompt(n), max_tokens=n) for n in range(1, 9))
    next(model.as_completed(streams, parallel=3))
    assert made == [1, 2, 3]
    with pytest.raises(InputError, match="an entry for each request"):
        model.generate_many("one prompt")


@both_kinds
def test_logprobs_are_those_of_the_model_whatever_is_cached(folder):
    model, ids = colibri_py.load(folder, chunk=8, **EXACT), prompt(20)
    model.generate(ids, max_tokens=1)
    options = SAMPLED | {"logprobs": 2, "prompt_logprobs": True, "presence_penalty": 2}
    result, _ = model.generate_many([ids, prompt(3)], **options)
    logits = model.logits(ids + result.ids)[:-1].astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    given = result.prompt_logprobs + result.logprobs
    assert [each.id for each in given] == ids[1:] + result.ids
    for each, row in zip(given, expected, strict=True):
        assert each.logprob == pytest.approx(row[each.id], abs=1e-5)
        assert [rival.id for rival in each.top] == np.argsort(-row)[:2].tolist()


def test_penalties_and_biases_follow_their_definitions(tiny_granite):
    model, ids, bias = colibri_py.load(tiny_granite, **EXACT), prompt(30), {7: 9, 8: -100}
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.7, "frequency_penalty": 0.4}
    result = model.generate(ids, temperature=0, max_tokens=40, logit_bias=bias, **penalties)
    assert len(set(result.ids)) > 3 < result.ids.count(7)
    for count, row in enumerate(model.logits(ids + result.ids)[len(ids) - 1 : -1]):
        for token in {*ids, *result.ids[:count]}:
            row[token] *= 1.3 if row[token] < 0 else 1 / 1.3
        times = np.bincount(result.ids[:count], minlength=row.size)
        row -= 0.7 * (times > 0) + 0.4 * times
        row[list(bias)] += list(bias.values())
        assert row[: model._known_ids].argmax() == result.ids[count]
    with pytest.raises(InputError, match="logit_bias has the id 100000"):
        model.stream(ids, logit_bias={100_000: 1})
