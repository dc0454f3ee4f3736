"""Choosing a draft's length by its cost, on a clock that the test sets."""

import random

import pytest

import colibri_py
from colibri_py.engine import Engine
from colibri_py.generate.drafting.choice import LENGTHS, Offer, choose, length_within
from colibri_py.generate.drafting.costs import Costs
from tests.drafting.oracle import free_drafts, load_twice, outcome, with_oracle
from tests.engine.running import prompt


def offer(chance, reply=0, token_cost=0.0):
    return Offer(reply, [chance] * LENGTHS[-1], lambda count: token_cost * count)


def linear(row_cost):
    return lambda length, drafts: 1 + row_cost * length * drafts


def test_the_length_grows_with_the_chance_and_shrinks_with_the_cost():
    by_chance = [choose([offer(p)], 1, linear(0.3)).length for p in (0.3, 0.6, 0.9, 0.99)]
    assert by_chance == [0, 1, 5, 23]
    by_cost = [choose([offer(0.9)], 1, linear(cost)).length for cost in (0.01, 0.3, 0.9)]
    assert by_cost == [23, 5, 0]


def test_a_drafters_own_time_counts():
    assert choose(
        [offer(0.7, token_cost=0.1), offer(0.8, token_cost=0.6)], 1, linear(0.1)
    ).offers == [0]
    assert choose([offer(0.7, token_cost=0.7)], 1, linear(0.1)).length == 0


def test_in_a_crowd_only_those_draft_who_gain():
    offers = [offer(0.2, 0), offer(0.95, 1), offer(0.95, 2)]
    assert choose(offers, 3, linear(0.1)).offers == [1, 2]


def speedup(true_cost, chance_at, passes=2000):
    """Of the gate over plain passes, where times are noisy. Also the lengths that it chose."""
    rng, costs, tokens, seconds, lengths = random.Random(0), Costs(0.4), 0, 0, []
    for step in range(passes):
        chance = chance_at(step)
        length = choose([offer(chance)], 1, lambda n, _: costs.of(n)).length if costs.pass_s else 0
        length = min(length, length_within(costs.most_to_try))
        tokens += 1 + next((i for i in range(length) if rng.random() > chance), length)
        took = true_cost(step, length) * rng.uniform(0.8, 1.2)
        costs.record(length, took)
        seconds += took
        lengths.append(length)
    return tokens / seconds, lengths


@pytest.mark.parametrize("row_cost", [0.02, 0.3, 0.6, 1.0, 2.0])
@pytest.mark.parametrize("chance", [0.3, 0.6, 0.9, 0.98])
def test_it_learns_the_cost_and_comes_near_the_best_length(row_cost, chance):
    best = max((1 - chance ** (n + 1)) / (1 - chance) / (1 + row_cost * n) for n in (0, *LENGTHS))
    reached, _ = speedup(lambda step, n: 1 + row_cost * n, lambda step: chance)
    assert reached > max(0.98, 0.85 * best)


def test_it_tries_again_after_choosing_zero():
    _, lengths = speedup(lambda step, n: 1 + (1.1 if step < 500 else 0.05) * n, lambda step: 0.9)
    assert lengths[100:500].count(0) > 390
    assert min(lengths[-100:]) >= 7


def test_by_default_a_reply_that_repeats_itself_is_drafted(tiny_granite, monkeypatch):
    """Only the clock is replaced: a pass takes a second, and a tenth more for each drafted row."""
    now, run = [0.0], Engine.run

    def timed(engine, batch, progress=None):
        now[0] += 0.9 + 0.1 * len(batch.spans[0].ids)
        return run(engine, batch, progress)

    monkeypatch.setattr(Engine, "run", timed)
    monkeypatch.setattr("colibri_py.generate.drafting.gate.perf_counter", lambda: now[0])
    options = {"logit_bias": {5: 100}, "max_tokens": 100, "logprobs": 0, "seed": 1}
    with colibri_py.load(tiny_granite) as model:
        drafted = model.generate(prompt(9), **options)
    with colibri_py.load(tiny_granite, no_draft=True) as model:
        plain = model.generate(prompt(9), **options)
    assert outcome(drafted) == outcome(plain)
    assert drafted.stats.drafted_tokens == drafted.stats.accepted_tokens > 80
    assert plain.stats.drafted_tokens == 0


def test_passes_of_several_lengths_stay_recorded(tiny_k3, monkeypatch):
    free_drafts(monkeypatch)
    plain, drafting = load_twice(tiny_k3, exact=True)
    options = {"max_tokens": 400, "seed": 1, "logit_bias": dict.fromkeys(plain._stop_ids, -100)}
    expected = plain.generate(prompt(9), **options)
    with_oracle(drafting, [expected], most=23).generate(prompt(9), **options)
    assert len(drafting._engine.verified_lengths()) > 5
    assert drafting._engine.recordings_made < 20
