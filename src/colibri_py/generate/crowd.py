"""Replies that run together: who gets memory, and whose turn it is."""

from collections.abc import Callable, Container
from functools import partial
from time import perf_counter

from colibri_py.engine.room import CrowdedError, Room
from colibri_py.generate.batches import Need, need_of
from colibri_py.generate.reply import Reply
from colibri_py.generate.scheduler import CancelledError, Meter, Scheduler

# Of a pass over prompts with all weights in memory: enough to keep the arithmetic busy, and few
# enough that others soon have a turn.
_CPU_ROWS, _GPU_ROWS = 512, 2048
_DECODE_SHARE = 0.25  # of the time of such a pass, which decoding gets before the next one


class Crowd:
    """An error ends only the reply that causes it, and is left in its `error`."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._engine = scheduler.engine
        self._running: list[Reply] = []  # the oldest first
        self._computed: dict[Reply, int] = {}  # how far those had come, after the last step
        self._turned_away: Reply | None = None  # for want of memory; no reply has left since
        self._suspects: dict[Reply, int] = {}  # They run alone until they pass this many tokens.
        self._owed_s = 0.0  # to decoding

    def step(self, replies: list[Reply]) -> None:
        """Admit those that can start, and take in a part of the prompts or give each a token.

        The replies are in the order of their arrival.
        """
        meter, indices = Meter(self._engine), {reply: len(reply.pieces) for reply in replies}
        try:
            self._set_running(self._running)
            self._retire(indices)
            # Were each step to lose what the one before it did, these would never get a token.
            robbed = [r for r in self._running if r.sequence.computed < self._computed.get(r, 0)]
            while True:
                self._admit_all(replies)
                served = {reply: indices[reply] for reply in self._running}
                self._take_turn()
                robbed = [r for r in robbed if r in self._running and not r.is_over]
                if all(len(reply.pieces) > indices[reply] for reply in robbed):
                    break
            meter.charge(served)
            self._retire(indices)
            self._computed = {reply: reply.sequence.computed for reply in self._running}
        finally:  # Until the next step, a request from elsewhere may take their memory.
            self._engine.running.clear()

    def _admit_all(self, replies: list[Reply]) -> None:
        if self._turned_away and (self._turned_away.is_over or self._turned_away not in replies):
            self._turned_away = None
        for reply in replies:
            if not reply.is_over and (reply not in self._running or _has_lost_state(reply)):
                self._guarded([reply], partial(self._admit, reply))

    def _admit(self, reply: Reply) -> None:
        others = [each for each in self._running if each is not reply]
        if reply in self._running:
            return self._scheduler.admit(reply, others)
        prefixes = self._scheduler.prefixes
        if others and self._turned_away:
            return
        if prefixes and any(prefixes.is_worth_waiting(reply, leader) for leader in others):
            return
        reply.check_whole()
        self._set_running([*others, reply])
        self._scheduler.admit(reply, others)
        if others and not reply.is_over:
            self._engine.with_state(Room.reserve)

    def _take_turn(self) -> None:
        needs: dict[Need, list[Reply]] = {need: [] for need in Need}
        for reply in self._running:
            if not reply.is_over:
                needs[need_of(reply, self._engine)].append(reply)
        prompts = self._passes(needs[Need.PROMPT], needs[Need.SCORES])
        tokens = self._passes(needs[Need.TOKEN], needs[Need.OWN_TOKEN])
        decodes, started = bool(tokens) and (self._owed_s > 0 or not prompts), perf_counter()
        for replies in tokens if decodes else prompts:
            if all(reply in self._running for reply in replies):  # if memory has not run out
                self._guarded(replies, partial(self._pass, replies))
        seconds = perf_counter() - started
        self._owed_s = self._owed_s - seconds if decodes else _DECODE_SHARE * seconds

    def _passes(self, sharing: list[Reply], apart: list[Reply]) -> list[list[Reply]]:
        shared = [reply for reply in sharing if len(reply.pieces) > self._suspects.get(reply, -1)]
        alone = [[reply] for reply in sharing + apart if reply not in shared]
        return [shared, *alone] if shared else alone

    def _pass(self, replies: list[Reply]) -> None:
        engine, rows = self._engine, self._engine.chunk
        # Streamed weights are read again for each pass, so a prompt then keeps its long chunks.
        if not engine.plan.streams_experts and not engine.plan.streamed_layers:
            rows = min(rows, _GPU_ROWS if engine.backend.is_gpu else _CPU_ROWS)
        self._scheduler.step(replies, rows)

    def _guarded(self, replies: list[Reply], work: Callable[[], None]) -> None:
        try:
            work()
        except CancelledError:
            pass
        except CrowdedError:
            *staying, self._turned_away = self._running
            self._turned_away.sequence.drop_state()
            self._set_running(staying)
        except Exception as error:
            if len(replies) == 1:
                replies[0].error = error
            else:
                self._suspects |= {reply: len(reply.pieces) for reply in replies}

    def _retire(self, wanted: Container[Reply]) -> None:
        for reply in [each for each in self._running if each.is_over or each not in wanted]:
            if reply.is_over:
                self._guarded([reply], partial(self._scheduler.retire, reply))
            self._set_running([each for each in self._running if each is not reply])
            self._suspects.pop(reply, None)
            self._turned_away = None

    def _set_running(self, replies: list[Reply]) -> None:
        self._running = replies
        self._engine.running.clear()
        self._engine.running.update(reply.sequence for reply in replies)


def _has_lost_state(reply: Reply) -> bool:
    """Or was interrupted before it could draw."""
    sequence = reply.sequence
    is_empty = not (sequence.computed or sequence.pages or sequence.slot)
    return is_empty or sequence.computed == len(sequence.ids)
