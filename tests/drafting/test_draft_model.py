"""A second model that drafts."""

import json

import pytest

import colibri_py
from colibri_py.engine import Engine
from colibri_py.errors import ComputeError, DeviceError, InputError
from colibri_py.generate.drafting.chain import Chain
from colibri_py.generate.drafting.draft_model import ModelDrafter
from colibri_py.hub.locate import locate
from colibri_py.memory.budget import Budget
from tests.cli.command import as_json, colibri, succeed
from tests.drafting.models import GREEDY, drafted, only_models_draft, rewrite, tensors_of
from tests.drafting.oracle import outcome
from tests.engine.running import prompt
from tests.support.backends import each_gpu
from tests.support.random_tensors import write_json
from tests.support.tiny_families import ALL_WRITERS, write_llama, write_qwen3

SETTINGS = {"backend": "cpu", "bits": 4, "exact": True, "threads": 1, "ctx": 512}
COST = ModelDrafter.cost
# One that can rewind, a recurrent one, and one with windows
each_kind = pytest.mark.parametrize("family", ["olmoe", "qwen3_5", "gpt_oss"])


@pytest.fixture(autouse=True)
def _free(monkeypatch):
    only_models_draft(monkeypatch)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def rows(monkeypatch):
    """Of each pass of a draft model."""
    lengths, step = [], ModelDrafter._step

    def noting(drafter, engine, phase, span):
        lengths.append(len(span.ids))
        return step(drafter, engine, phase, span)

    monkeypatch.setattr(ModelDrafter, "_step", noting)
    return lengths


def load_pair(folder, draft, **settings):
    settings = SETTINGS | settings
    plain = colibri_py.load(folder, no_draft=True, **settings)
    return plain, colibri_py.load(folder, draft=draft, **settings)


def with_noise(folder, spread):
    tensors = tensors_of(folder)
    tensors["lm_head.weight"] += spread * tensors["lm_head.weight"][::-1]
    return rewrite(folder, tensors)


@each_kind
def test_a_model_accepts_all_of_its_own_drafts_and_goes_on_in_the_next_turn(family, tmp_path, rows):
    folder = ALL_WRITERS[family](tmp_path)
    plain, drafting = load_pair(folder, folder)
    result = drafted(plain, drafting, prompt(300))
    assert result.stats.accepted_tokens == result.stats.drafted_tokens > 12
    assert rows[:2] == [256, 46]  # The model takes a step between the chunks.
    rows.clear()
    turn = [*result.prompt_ids, *result.ids, *prompt(5)]
    stats = drafted(plain, drafting, turn, max_tokens=6).stats
    assert stats.accepted_tokens == stats.drafted_tokens > 0
    assert rows[0] <= 5 + 6
    rows.clear()
    drafting.generate([*turn, *prompt(20)], **GREEDY, owner="another")
    assert rows[0] == 256


@each_kind
def test_a_rejected_guess_leaves_no_trace_in_the_draft_model(family, tmp_path, monkeypatch):
    folder = ALL_WRITERS[family](tmp_path / "model")
    draft = with_noise(ALL_WRITERS[family](tmp_path / "draft"), 0.5)
    guesses, propose = [], Chain.propose

    def noting(drafter, count):
        guesses.append((drafter._ids.copy(), propose(drafter, count)))
        return guesses[-1][1]

    monkeypatch.setattr(Chain, "propose", noting)
    stats = drafted(*load_pair(folder, draft), prompt(115)).stats
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    alone = colibri_py.load(draft, no_draft=True, **SETTINGS)
    for text, tokens in guesses[-4:]:
        assert alone.generate(text, temperature=0, max_tokens=len(tokens)).ids == tokens


def test_another_family_with_a_head_padded_otherwise_drafts_for_a_seed(llama, tmp_path):
    tensors = tensors_of(write_qwen3(tmp_path, vocab_size=320))
    tensors |= {name: each[:320] for name, each in tensors.items() if len(each) == 323}
    plain, drafting = load_pair(llama, rewrite(tmp_path, tensors), exact=False)
    assert drafted(plain, drafting, prompt(9), temperature=1, seed=2).stats.drafted_tokens > 0
    assert drafted(plain, drafting, [322, 5]).stats.drafted_tokens == 0


@each_kind
def test_replies_draft_together(family, tmp_path):
    folder, prompts = ALL_WRITERS[family](tmp_path), [prompt(n) for n in (5, 120, 40)]
    plain, drafting = load_pair(folder, folder)
    results = drafting.generate_many(prompts, **GREEDY)
    assert [*map(outcome, results)] == [*map(outcome, plain.generate_many(prompts, **GREEDY))]
    assert all(each.stats.accepted_tokens > 8 for each in results)


def test_replies_go_on_without_it_where_it_has_no_room(llama, tmp_path, caplog):
    plain, drafting = load_pair(llama, write_llama(tmp_path, max_position_embeddings=128))
    stats = drafted(plain, drafting, prompt(120)).stats
    assert 0 < stats.accepted_tokens <= 8
    prompts, options = [prompt(n) for n in range(5, 17)], GREEDY | {"max_tokens": 6}
    results = drafting.generate_many(prompts, **options)
    assert [*map(outcome, results)] == [*map(outcome, plain.generate_many(prompts, **options))]
    assert {each.stats.accepted_tokens > 0 for each in results} == {True, False}
    assert not caplog.text


@pytest.mark.parametrize("error", [MemoryError(), DeviceError("lost"), KeyboardInterrupt()])
def test_a_reply_outlasts_a_fault_in_it(error, tiny_k3, monkeypatch, caplog):
    plain, drafting = load_pair(tiny_k3, tiny_k3)
    pending, commit, draft = [error], Engine.commit, drafting._engine.draft

    def failing(engine, *arguments):
        if engine is draft and pending and len(stream.ids) > 5:
            raise pending.pop()
        commit(engine, *arguments)

    monkeypatch.setattr(Engine, "commit", failing)
    stream = drafting.stream(prompt(9), **GREEDY)
    if is_interrupt := isinstance(error, KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            stream.run_to_end()
    assert outcome(stream.run_to_end()) == outcome(plain.generate(prompt(9), **GREEDY))
    assert not pending
    assert caplog.text.count("draft model failed") == (not is_interrupt)
    assert stream.result.stats.accepted_tokens == stream.result.stats.drafted_tokens
    assert len(drafting._scheduler.gate._makers[-1]._held) == 1


def test_it_moves_to_the_cpu_and_closes_with_the_model(llama):
    plain, drafting = load_pair(llama, llama)
    first = drafting._engine.draft
    drafting._engine.recover(DeviceError("lost"))
    assert drafted(plain, drafting, prompt(9)).stats.accepted_tokens > 0
    second = drafting._engine.draft
    drafting.close()
    assert first is not second and first._loaded is second._loaded is None


@each_gpu
def test_a_gpu_in_fast_arithmetic_draws_its_guesses(llama, gpu):
    model = colibri_py.load(llama, draft=llama, **SETTINGS | {"backend": gpu, "exact": False})
    stats = model.generate(prompt(5), temperature=0, max_tokens=6).stats
    assert stats.accepted_tokens >= 3
    assert model._engine.counters()["cb_draw_sums"] >= 1 + stats.drafted_tokens


def test_its_cost_has_the_backlog_and_it_does_nothing_unasked(llama, rows, monkeypatch):
    monkeypatch.setattr(ModelDrafter, "cost", COST)
    monkeypatch.setattr("colibri_py.generate.drafting.costs.Costs.pass_s", None)
    model = colibri_py.load(llama, draft=llama, **SETTINGS)

    def cost(length, max_tokens):
        stream = model.stream(prompt(length), **GREEDY | {"max_tokens": max_tokens})
        next(stream), next(stream)
        return stream._reply.drafters[-1].cost(1, None)

    assert 1 < cost(5, 100) < cost(400, 100) < cost(400, 10)
    assert not rows


def test_a_drafter_that_was_given_up_is_tried_again(llama, monkeypatch):
    """Here a draft pays if it is right half of the time, and this one is never right."""
    monkeypatch.setattr(ModelDrafter, "cost", lambda _, count, pass_s: 0.45 * count)
    monkeypatch.setattr(ModelDrafter, "_guess", lambda _, count: [7] * count)
    model = colibri_py.load(llama, draft=llama, **SETTINGS)
    options = GREEDY | {"max_tokens": 400, "logit_bias": {0: -100, 7: -100}}
    stream = model.stream(prompt(5), **options)
    drafts = [stream.stats_so_far.drafted_tokens for _ in stream]
    assert 0 < drafts[100] < drafts[-1] < 16


def test_it_takes_its_memory_from_the_models_budget(llama, monkeypatch):
    def load_within(size):
        monkeypatch.setattr("colibri_py.engine.loader.plannable_memory", lambda *_: Budget(size))
        return colibri_py.load(llama, draft=llama, **SETTINGS)

    model = load_within(10**8)
    plan = model._engine.plan
    assert plan.trunk_bytes + plan.shared_bytes + plan.draft.size == 10**8
    assert "draft model" in model.summary
    assert model.generate(prompt(490), **GREEDY | {"max_tokens": 22}).stats.accepted_tokens > 12
    draft = model._engine.draft._loaded
    taken = draft.room.store.held_bytes + draft.recordings.scratch_bytes
    assert plan.draft.own.trunk_bytes + taken <= plan.draft.size
    with pytest.raises(ComputeError, match=r"the draft model .* needs .* context of 512"):
        load_within(plan.draft.size - 1)
    with pytest.raises(ComputeError, match="and a draft model of"):
        load_within(plan.draft.size + 1000)


def test_another_vocabulary_is_refused_before_any_weights_load(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("colibri_py.api.load_engine", lambda *_, **__: pytest.fail("it loaded"))
    path = write_llama(tmp_path) / "tokenizer.json"
    content = json.loads(path.read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    write_json(path, content)
    with pytest.raises(InputError, match=f"its token {vocabulary['b']} is 'b', and not 'a'"):
        colibri_py.load(llama, draft=tmp_path)
    path.unlink()
    with pytest.raises(InputError, match="has no tokenizer"):
        colibri_py.load(llama, draft=tmp_path)


def test_the_commands_take_it(llama):
    plan = "plan", llama, "--draft", llama, "--total-ram", 8
    assert "draft model" in succeed(*plan, env={"DRAFT": "0"}).stdout
    assert as_json(*plan, "--ctx", 300)["drafters"]["draft"]["context"] == 300
    assert "draft model" in succeed("run", llama, "hi", "--draft", llama, "-n", 3).stderr
    refused = colibri("run", llama, "hi", "--draft", llama, "--no-draft")
    assert refused.returncode == 2 and "no_draft cannot be on" in refused.stderr


@pytest.mark.real_model
def test_smollm_drafts_for_itself_at_fewer_bits():
    smollm = locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    plain, drafting = load_pair(smollm, smollm, bits=16, exact=False, threads=2)
    stats = drafted(plain, drafting, "The three primary colours are").stats
    assert drafting._engine.draft.bits == 8
    assert stats.accepted_tokens > stats.drafted_tokens / 2
