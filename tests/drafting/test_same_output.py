"""Whatever is drafted, a reply has the tokens and leaves the state of an undrafted one."""

import pytest

from colibri_py.engine import Engine
from colibri_py.errors import DeviceError
from colibri_py.generate.reply import Reply
from colibri_py.models.families import FAMILIES
from colibri_py.runtime.backend import cpu_backend
from colibri_py.runtime.phase import Phase
from tests.drafting.oracle import ERRS, free_drafts, load_twice, outcome, with_oracle
from tests.engine.running import prompt
from tests.support.backends import each_gpu, each_instruction_set
from tests.support.tiny_families import ALL_WRITERS

SEEDED = {"temperature": 1.5, "seed": 3, "logprobs": 0, "max_tokens": 24}
both_kinds = pytest.mark.parametrize("family", ["tiny_k3", "tiny_granite"])


@pytest.fixture(autouse=True)
def _free(monkeypatch):
    free_drafts(monkeypatch)


@pytest.fixture
def folder(request, family):
    return request.getfixturevalue(family)


def next_turn(model, result):
    """The logprobs after a reply, from the state that it left."""
    turn = model.generate(
        [*result.prompt_ids, *result.ids, 9], max_tokens=2, temperature=0, logprobs=0
    )
    return turn.stats.cached_tokens, outcome(turn)


def check_drafted(plain, drafting, ids, errs="right up to a point", salt=0, **options):
    expected = plain.generate(ids, **options)
    result = with_oracle(drafting, [expected], errs, salt).generate(ids, **options)
    assert outcome(result) == outcome(expected)
    drafted, accepted = result.stats.drafted_tokens, result.stats.accepted_tokens
    assert drafted > 0 == expected.stats.drafted_tokens
    assert (accepted == 0) == (errs == "wrong")
    return expected, result


@pytest.mark.parametrize("exact", [True, False], ids=["exact", "fast"])
@pytest.mark.parametrize("name", [name for name in FAMILIES if not name.endswith("_text")])
def test_every_family_keeps_its_tokens_and_its_state(name, exact, tmp_path):
    plain, drafting = load_twice(ALL_WRITERS[name](tmp_path), exact=exact)
    for seed, errs in enumerate(ERRS):  # The replies cross into a second page.
        options = SEEDED | {"logit_bias": dict.fromkeys(plain._stop_ids, -100)}
        options |= {} if exact else {"seed": None, "temperature": 0}
        expected, result = check_drafted(plain, drafting, prompt(115 + seed), errs, seed, **options)
        cached, turn = next_turn(drafting, result)
        assert (cached, turn) == next_turn(plain, expected)
        assert cached == len(result.prompt_ids) + len(result.ids) - 1


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4"])
def test_windows_let_go_of_pages_among_long_drafts(name, tmp_path):
    plain, drafting = load_twice(ALL_WRITERS[name](tmp_path), chunk=8)
    options = SEEDED | {"max_tokens": 120, "logit_bias": dict.fromkeys(plain._stop_ids, -100)}
    expected = plain.generate(prompt(120), **options)
    result = with_oracle(drafting, [expected], most=63).generate(prompt(120), **options)
    assert outcome(result) == outcome(expected)
    assert 0 < result.stats.accepted_tokens < result.stats.drafted_tokens
    (window,) = drafting._engine.windows
    assert (window, 0) not in drafting._scheduler._latest.sequence.pages
    assert next_turn(drafting, result) == next_turn(plain, expected)


@each_instruction_set
@pytest.mark.parametrize("bits", [4, 8, 16])
def test_a_seed_has_the_undrafted_bits_in_a_cpus_fast_arithmetic(
    tiny_k3, bits, instruction_set, monkeypatch
):
    monkeypatch.setattr(
        "colibri_py.engine.selection.cpu_backend",
        lambda **settings: cpu_backend(instruction_set=instruction_set, **settings),
    )
    plain, drafting = load_twice(tiny_k3, bits=bits, threads=2)
    options = SEEDED | {"max_tokens": 70}
    expected = plain.generate(prompt(5), **options)
    result = with_oracle(drafting, [expected], "right", most=31).generate(prompt(5), **options)
    assert outcome(result) == outcome(expected)
    assert result.stats.accepted_tokens > 31


@both_kinds
@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.4, "presence_penalty": 0.5, "frequency_penalty": 0.5},
        {"top_k": 5, "min_p": 0.1, "logprobs": 3},
        {"prompt_logprobs": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_processors_see_only_kept_tokens(folder, options):
    check_drafted(*load_twice(folder, exact=True), prompt(9), **SEEDED | options)


@both_kinds
def test_streamed_experts(folder):
    plain, drafting = load_twice(folder, exact=True, expert_cache=0.0001)
    _, result = check_drafted(plain, drafting, prompt(9), **SEEDED)
    assert result.stats.expert_misses > 0


@both_kinds
def test_a_draft_ends_at_the_limit_of_tokens_and_of_the_context(folder):
    plain, drafting = load_twice(folder, exact=True, ctx=30)
    _, result = check_drafted(plain, drafting, prompt(9), "right", **SEEDED | {"max_tokens": 21})
    assert (len(result.ids), result.finish_reason) == (21, "length")


@both_kinds
def test_replies_share_a_pass_whether_they_draft_or_not(folder, monkeypatch):
    plain, drafting = load_twice(folder, exact=True)
    prompts = [prompt(n) for n in (5, 120, 1, 40)]
    expected = [plain.generate(ids, **SEEDED) for ids in prompts]
    verified, run = [], Engine.run

    def noting(engine, batch, progress=None):
        if batch.phase is Phase.VERIFY:
            verified.append([len(span.ids) for span in batch.spans])
        return run(engine, batch, progress)

    monkeypatch.setattr(Engine, "run", noting)
    results = with_oracle(drafting, expected).generate_many(prompts, **SEEDED)
    assert list(map(outcome, results)) == list(map(outcome, expected))
    assert any(len(spans) > 2 and spans[1] > 1 and spans[-1] == 1 for spans in verified)


@both_kinds
@pytest.mark.parametrize("place", ["draw", "commit"])
def test_a_stream_goes_on_after_ctrl_c_among_accepted_drafts(folder, place, monkeypatch):
    plain, drafting = load_twice(folder, exact=True)
    expected = plain.generate(prompt(9), **SEEDED)
    stream = with_oracle(drafting, [expected], "right").stream(prompt(9), **SEEDED)
    owner = Reply if place == "draw" else Engine
    original, pending = getattr(owner, place), [KeyboardInterrupt()]

    def interrupted(*arguments):
        sequence = stream._reply.sequence
        if pending and stream.ids and len(sequence.ids) > sequence.computed + 2:
            raise pending.pop()
        return original(*arguments)

    monkeypatch.setattr(owner, place, interrupted)
    with pytest.raises(KeyboardInterrupt):
        stream.run_to_end()
    assert outcome(stream.run_to_end()) == outcome(expected)


@each_gpu
@both_kinds
def test_a_gpu_in_exact_arithmetic_has_the_cpus_undrafted_tokens(folder, gpu):
    plain, _ = load_twice(folder, exact=True)
    _, drafting = load_twice(folder, exact=True, backend=gpu)
    check_drafted(plain, drafting, prompt(5), **SEEDED | {"max_tokens": 10})
    assert drafting._engine.counters()["gpu_operations"] > 0


@each_gpu
def test_a_gpu_in_fast_arithmetic_repeats(tiny_granite, gpu):
    """It draws every row's token itself. A seed gets no drafts there."""
    plain, drafting = load_twice(tiny_granite, backend=gpu, reuse=False)
    greedy = {"temperature": 0, "max_tokens": 10}
    expected = plain.generate(prompt(5), **greedy)
    draws = drafting._engine.counters().get("cb_draw_sums", 0)
    first, second = (
        with_oracle(drafting, [expected], "right").generate(prompt(5), **greedy) for _ in range(2)
    )
    assert first.ids == second.ids == expected.ids
    assert first.stats.accepted_tokens == second.stats.accepted_tokens > 0
    passes = len(first.ids) - 1 - first.stats.accepted_tokens
    assert drafting._engine.counters()["cb_draw_sums"] - draws == 2 * passes
    assert drafting.generate(prompt(5), seed=1, max_tokens=6).stats.drafted_tokens == 0


def test_a_gpu_that_fails_in_a_draft_leaves_the_reply_whole(tiny_k3, monkeypatch):
    plain, drafting = load_twice(tiny_k3, exact=True)
    pending = [DeviceError("lost")]

    def failing(*arguments):
        raise pending.pop()

    with monkeypatch.context() as patch:
        patch.setattr("colibri_py.runtime.forward.ForwardPass.advance", failing)
        patch.setattr(Engine, "_move_to_cpu", lambda self: patch.undo() or self._move_to_cpu())
        check_drafted(plain, drafting, prompt(9), "right", **SEEDED)
    assert not pending
