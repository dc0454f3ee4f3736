"""Drafters that know the reply, and a gate that takes whatever they offer."""

import math
import random

import colibri_py
from colibri_py.generate.drafting import gate
from colibri_py.generate.drafting.costs import Costs


class Oracle:
    """`errs(count)` says at which of so many drafted tokens it first goes wrong."""

    def __init__(self, ids, truth, rng, errs, most):
        self._ids, self._truth, self._rng, self._errs, self._most = ids, truth, rng, errs, most

    def chances(self, most):
        return [1.0] * min(most, self._rng.randint(0, self._most))

    def cost(self, count, pass_s):
        return 0

    def propose(self, count):
        draft = [*self._truth[len(self._ids) :], *[7] * count][:count]
        right = self._errs(self._rng, count)
        return draft[:right] + [token % 290 + 1 for token in draft[right:]]


ERRS = {
    "right": lambda rng, count: count,
    "wrong": lambda rng, count: 0,
    "right up to a point": lambda rng, count: rng.randint(0, count),
}


def free_drafts(monkeypatch):
    """No clock decides, and every offer pays."""
    monkeypatch.setattr(Costs, "of", lambda self, rows: 1.0)
    monkeypatch.setattr(Costs, "pass_s", 1.0)
    monkeypatch.setattr(Costs, "most_to_try", 1000)
    monkeypatch.setattr(gate, "_RECORDING_USES", math.inf)


def with_oracle(model, results, errs="right up to a point", seed=0, most=7):
    """Has the model draft from these results, which are known by their prompts."""
    truths, rng = {tuple(r.prompt_ids): r.prompt_ids + r.ids for r in results}, random.Random(seed)

    def make(reply):
        truth = truths.get(tuple(reply.request.prompt_ids), [])
        return Oracle(reply.sequence.ids, truth, rng, ERRS[errs], most)

    model._scheduler.gate = gate.Gate(model._engine, [make])
    return model


def load_twice(folder, **settings):
    """One that never drafts, and one that does."""
    settings = {"backend": "cpu", "bits": 4, "threads": 1, "ctx": 512} | settings
    return colibri_py.load(folder, no_draft=True, **settings), colibri_py.load(folder, **settings)


def outcome(result):
    logprobs = [each.logprob for each in result.logprobs]
    return result.ids, result.text, result.finish_reason, logprobs
