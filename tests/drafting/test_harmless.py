"""Whatever goes wrong with a draft, the reply is the undrafted one, and nothing else suffers."""

import pytest

from colibri_py.engine import Engine
from colibri_py.engine.recordings import Recordings
from colibri_py.errors import ComputeError, DeviceError
from colibri_py.generate.drafting.runs import Runs
from colibri_py.memory.budget import Budget
from colibri_py.runtime.phase import Phase
from tests.drafting.models import rewrite, tensors_of
from tests.drafting.oracle import Oracle, free_drafts, load_twice, outcome, with_oracle
from tests.engine.running import prompt
from tests.support.tiny_families import write_llama

POISON = 265  # in no prompt of its test
OPTIONS = {"temperature": 1.5, "seed": 3, "logprobs": 0, "max_tokens": 24}
OPTIONS |= {"logit_bias": {0: -100, POISON: -100}}


@pytest.fixture(autouse=True)
def passes(monkeypatch):
    """Each batch, and whether it gave logits. Every draft has 7 tokens, if so many are left."""
    free_drafts(monkeypatch)
    monkeypatch.setattr(Oracle, "chances", lambda self, most: [1.0] * min(most, 7))
    noted, run = [], Engine.run

    def noting(engine, batch, progress=None):
        logits = run(engine, batch, progress)
        noted.append((batch, bool(logits)))
        return logits

    monkeypatch.setattr(Engine, "run", noting)
    return noted


def refused(passes):
    return [batch for batch, has_logits in passes if batch.phase is Phase.VERIFY and not has_logits]


def drafted_rightly(plain, drafting, ids, options=OPTIONS):
    expected = plain.generate(ids, **options)
    result = with_oracle(drafting, [expected], "right").generate(ids, **options)
    assert outcome(result) == outcome(expected)
    return result


def once(monkeypatch, owner, name, fault):
    """The next call of that method is `fault`'s."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *each: setattr(owner, name, original) or fault(*each))


@pytest.mark.parametrize("weight", [1e6, 3e38], ids=["beyond a half", "beyond a float"])
def test_a_rejected_row_may_overflow(weight, tmp_path, passes, monkeypatch, caplog):
    """One token alone has a first number in its embedding, which makes its values huge."""
    tensors = tensors_of(write_llama(tmp_path))
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][POISON, 0] = 100
    tensors["model.layers.0.self_attn.v_proj.weight"][:, 0] = weight
    plain, drafting = load_twice(rewrite(tmp_path, tensors), bits=32)
    once(monkeypatch, Oracle, "propose", lambda _, count: [POISON] * count)
    assert drafted_rightly(plain, drafting, prompt(9)).stats.accepted_tokens > 0
    assert len(refused(passes)) == 1
    assert not caplog.text


def test_resident_experts_stay_when_a_draft_needs_a_new_page(tiny_granite, passes, monkeypatch):
    settings = {"exact": True, "ctx": 1152, "chunk": 64, "reuse": False}
    plain, _ = load_twice(tiny_granite, **settings)
    plan, page = plain._engine.plan, plain._engine._loaded.room.store.layout.page_bytes
    spare = max(page, 8 * plan.verified_row_bytes) + page // 2  # for either, but not for both
    budget = Budget(plan.held_bytes + plan.first_bytes + spare)
    monkeypatch.setattr("colibri_py.engine.loader.plannable_memory", lambda *_: budget)
    _, drafting = load_twice(tiny_granite, **settings)
    assert drafted_rightly(plain, drafting, prompt(1010)).stats.accepted_tokens > 0
    assert drafting._engine.plan.cache_slots is None
    assert refused(passes)[0].spans[0].end > 1024


def test_a_crowd_goes_on_if_a_drafts_memory_cannot_be_allocated(tiny_granite, passes, monkeypatch):
    plain, drafting = load_twice(tiny_granite, exact=True)
    prompts, record = [prompt(5), prompt(6)], Recordings._record
    expected = plain.generate_many(prompts, **OPTIONS)

    def failing(recordings, network, shape, room):
        if shape.phase is Phase.VERIFY:
            raise ComputeError("out of memory")
        return record(recordings, network, shape, room)

    monkeypatch.setattr(Recordings, "_record", failing)
    results = with_oracle(drafting, expected, "right").generate_many(prompts, **OPTIONS)
    assert [*map(outcome, results)] == [*map(outcome, expected)]
    assert [len(batch.spans) for batch in refused(passes)] == [2, 2, 2]


def test_replies_go_on_without_a_drafter_that_raises(tiny_granite, monkeypatch, caplog):
    monkeypatch.setattr(Oracle, "propose", lambda _, count: 1 / 0)
    drafted_rightly(*load_twice(tiny_granite), prompt(9))
    assert caplog.text.count("drafting failed") == 1


def test_ctrl_c_leaves_no_drafter_half_updated(tiny_granite, monkeypatch, caplog):
    def interrupted(runs):
        runs._tables.pop()  # as in the middle of indexing
        raise KeyboardInterrupt

    plain, drafting = load_twice(tiny_granite)
    options = OPTIONS | {"logit_bias": {5: 100}}
    stream = drafting.stream(prompt(9), **options)
    once(monkeypatch, Runs, "add", interrupted)
    with pytest.raises(KeyboardInterrupt):
        stream.run_to_end()
    assert outcome(stream.run_to_end()) == outcome(plain.generate(prompt(9), **options))
    assert stream.result.stats.accepted_tokens > 0
    assert not caplog.text


def test_a_reply_resumes_from_a_snapshot_if_the_gpu_fails_under_a_drafter(
    tiny_granite, tmp_path, passes, monkeypatch
):
    plain, _ = load_twice(tiny_granite, exact=True)
    _, drafting = load_twice(tiny_granite, exact=True, state_dir=tmp_path)
    once(monkeypatch, Oracle, "propose", lambda *_: drafting._engine.recover(DeviceError()) or [])
    drafted_rightly(plain, drafting, prompt(200))
    assert sum(batch.spans[0].start == 0 for batch, _ in passes) == 2  # once for each model
