"""Drafts from the model's own prediction head."""

from time import perf_counter

from colibri_py.engine import Engine
from colibri_py.engine.head import LoadedHead
from colibri_py.generate.drafting.chain import Chain, Pace
from colibri_py.generate.reply import Reply

_PRIORS = 0.8, 0.65, 0.6, 0.6  # A head is trained for one step, and chained for more.
_REACH = 7


class HeadDrafter(Chain):
    def __init__(self, engine: Engine, pace: Pace, reply: Reply) -> None:
        super().__init__(reply, _PRIORS)
        self._engine = engine
        self._pace = pace

    def cost(self, count: int, pass_s: float | None) -> float:
        head = self._engine.head
        return count * self._pace.cost(head.plan.step_cost, pass_s, self._hope()) if head else 0

    def _reach(self) -> int:
        head = self._engine.head
        return _REACH if head and head.can_guess(self._reply.sequence) else 0

    def _guess(self, count: int) -> list[int]:
        def timed(head: LoadedHead) -> list[int]:
            recordings, started = head.recordings.made, perf_counter()
            sequence, known = self._reply.sequence, self._reply.request.known_ids
            guesses = head.guess(sequence, count, known, draws=self._engine.can_draw)
            if guesses and head.recordings.made == recordings:
                self._pace.record((perf_counter() - started) / count)
            return guesses

        return self._engine.with_head(timed) or []
