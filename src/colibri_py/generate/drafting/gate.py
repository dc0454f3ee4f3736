"""Gives a pass its drafts, where they are worth their cost."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter

from colibri_py.engine import Engine
from colibri_py.generate.drafting.choice import LENGTHS, Offer, choose, length_within
from colibri_py.generate.drafting.copies import Copies
from colibri_py.generate.drafting.costs import Costs
from colibri_py.generate.drafting.drafter import Drafter
from colibri_py.generate.reply import Reply
from colibri_py.memory.plan import FIRST_TOKENS
from colibri_py.state.sequence import Batch

Drafts = dict[Reply, list[int]]
DrafterMaker = Callable[[Reply], Drafter]

# Guesses at a drafted row's cost, in plain passes.
_DENSE_ROW, _RESIDENT_ROW, _STREAMED_ROW = 0.2, 0.4, 0.9
_MOST_ROWS = 128  # drafted ones, in a pass
_RECORDING_USES = 16  # the passes that are expected to share the cost of recording a new shape


def copies(reply: Reply) -> Drafter:
    return Copies(reply.sequence.ids)


class Gate:
    """It reads clocks, so its choices differ from run to run. The tokens do not.

    That holds since a drafted row has the bits that it would have alone. Only a GPU's fast
    arithmetic rounds it otherwise. There a reply with a seed gets no drafts, and a greedy one gets
    those that follow from its tokens and from the guessed costs.
    """

    def __init__(self, engine: Engine, makers: Sequence[DrafterMaker] = (copies,)) -> None:
        self._engine = engine
        self._makers = makers
        self._costs: dict[tuple[int, int], Costs] = {}

    def drafts(self, replies: list[Reply]) -> Drafts:
        """For some of these, which each need one more token. All drafts have one length."""
        engine = self._engine
        if engine.is_hooked:  # A trace or a dump would show rows that are not kept.
            return {}
        offering = [
            (place, drafter, chances)
            for place, reply in enumerate(replies)
            for drafter in self._drafters_of(reply)
            if (chances := drafter.chances(min(LENGTHS[-1], reply.tokens_left - 1)))
        ]
        if not offering:
            return {}
        costs = self._costs_for(replies)
        if not engine.rounds_drafts_alike and len(replies) == 1 and replies[0].is_greedy:
            costs = Costs(self._guess(1))
        elif costs.pass_s is None:
            return {}
        offers = [
            Offer(place, chances, partial(drafter.cost, pass_s=costs.pass_s))
            for place, drafter, chances in offering
        ]
        most_rows = _MOST_ROWS
        while True:
            choice = choose(offers, len(replies), self._pass_cost(costs, replies, most_rows))
            rows = choice.length * len(choice.offers)
            if not rows or engine.has_room_to_verify(len(replies) + rows):
                break
            most_rows = rows // 2
        length = choice.length
        if length and costs.pass_s:
            length = min(length, length_within(costs.most_to_try // len(choice.offers)) or 1)
        proposed = {
            replies[place]: replies[place].possible_start(drafter.propose(length))
            for place, drafter, _ in map(offering.__getitem__, choice.offers)
        }
        length = length_within(max(map(len, proposed.values()), default=0))
        return {reply: ids[:length] for reply, ids in proposed.items() if 0 < length <= len(ids)}

    def start_clock(self, replies: list[Reply], batch: Batch) -> Callable[[], None]:
        """Returns what to call after the pass. One that had to be recorded first is not counted."""
        costs, recordings = self._costs_for(replies), self._engine.recordings_made
        rows, started = sum(len(span.ids) - 1 for span in batch.spans), perf_counter()

        def stop() -> None:
            if self._engine.recordings_made == recordings:
                costs.record(rows, perf_counter() - started)

        return stop

    def _drafters_of(self, reply: Reply) -> list[Drafter]:
        if reply.request.sampling.seed is not None and not self._engine.rounds_drafts_alike:
            return []
        if reply.sequence.computed + 1 < len(reply.sequence.ids):  # It is regaining its state.
            return []
        reply.drafters = reply.drafters or [make(reply) for make in self._makers]
        return reply.drafters

    def _costs_for(self, replies: list[Reply]) -> Costs:
        tokens = sum(len(reply.sequence.ids) for reply in replies) // len(replies)
        kind = len(replies), (tokens // (2 * FIRST_TOKENS)).bit_length()
        if kind not in self._costs:
            self._costs[kind] = Costs(self._guess(len(replies)))
        return self._costs[kind]

    def _guess(self, replies: int) -> float:
        plan = self._engine.plan
        alone = _RESIDENT_ROW if plan.expert_bytes else _DENSE_ROW
        alone = _STREAMED_ROW if plan.streams_experts else alone
        return alone / (1 + alone * (replies - 1))

    def _pass_cost(
        self, costs: Costs, replies: list[Reply], most_rows: int
    ) -> Callable[[int, int], float]:
        engine = self._engine
        recording = engine.recording_s / costs.pass_s / _RECORDING_USES if costs.pass_s else 0
        recorded = engine.verified_lengths()

        def cost(length: int, drafts: int) -> float:
            if length * drafts > most_rows:
                return math.inf
            lengths = (length + 1,) * drafts + (1,) * (len(replies) - drafts)
            return costs.of(length * drafts) + recording * (lengths not in recorded)

        return cost
