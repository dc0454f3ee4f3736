"""Drafts from a smaller model with the same vocabulary."""

import logging
import weakref
from time import perf_counter
from typing import NamedTuple

import numpy as np

from colibri_py.engine import Engine
from colibri_py.engine.room import CrowdedError
from colibri_py.generate.drafting.chain import Chain, Pace
from colibri_py.generate.reply import Reply
from colibri_py.memory.plan import DRAFTING_REPLIES
from colibri_py.runtime.draws import request_for_best
from colibri_py.runtime.phase import Phase
from colibri_py.state.matching import common_length
from colibri_py.state.sequence import Batch, Sequence, Span

_PRIORS = 0.7, 0.75, 0.8, 0.8  # Where it has been right, the text is easy.
_REACH, _REACH_WITHOUT_REWIND = 15, 7
_ROWS_A_STEP = 8  # of a prompt, that are guessed to take the time of one step
_LEAST_TIMED_ROWS = 32
_LIKELY_TOKENS = 128  # A reply is expected to go on for so many, or for as long again.

_log = logging.getLogger(__name__)


class _Held(NamedTuple):
    reply: "weakref.ref[Reply]"
    owner: str
    sequence: Sequence  # the draft model's

    @property
    def is_idle(self) -> bool:
        return (reply := self.reply()) is None or reply.is_over


class DraftModel:
    """Makes each reply's drafter, and keeps their state for later turns if `reuse` allows."""

    def __init__(self, engine: Engine, *, reuse: bool) -> None:
        self.main = engine
        self.steps, self.rows = Pace(), Pace()
        self._reuse = reuse
        self._held: list[_Held] = []
        self._failed: Engine | None = None

    def __call__(self, reply: Reply) -> "ModelDrafter":
        return ModelDrafter(self, reply)

    @property
    def engine(self) -> Engine | None:
        return None if self.main.draft is self._failed else self.main.draft

    def give_up(self, error: Exception) -> None:
        _log.warning("the draft model failed, so replies go on without it: %s", error)
        self._failed = self.main.draft

    def best_start(self, reply: Reply) -> tuple[int, _Held | None]:
        """The most tokens that an ended reply's state would spare this one."""
        best: tuple[int, _Held | None] = 0, None
        can_rewind = self.engine is not None and self.engine.can_rewind
        for held in self._held if self._reuse else ():
            if held.is_idle and held.owner == reply.request.sampling.owner:
                computed = held.sequence.computed
                ids = np.array(held.sequence.ids[:computed], np.int32)
                shared = common_length(ids, reply.request.prompt)
                # One that shares little is another conversation, which may go on.
                if shared >= (computed / 2 if can_rewind else computed) and shared > best[0]:
                    best = shared, held
        return best

    def sequence_for(self, reply: Reply) -> Sequence:
        shared, taken = self.best_start(reply)
        sequence = taken.sequence if taken else Sequence()
        del sequence.ids[shared:]
        sequence.computed = shared
        # After Ctrl-C a reply gets new drafters, and has no more use for its earlier state.
        others = [held for held in self._held if held is not taken and held.reply() is not reply]
        idle = [held for held in others if held.is_idle and self._reuse][-DRAFTING_REPLIES:]
        own = _Held(weakref.ref(reply), reply.request.sampling.owner, sequence)
        self._held = [*idle, *(held for held in others if not held.is_idle), own]
        return sequence

    def running(self) -> list[Sequence]:
        """Those that must not take each other's memory, or each step would start again."""
        return [
            held.sequence
            for held in self._held
            if (reply := held.reply()) and reply.sequence in self.main.running
        ]


class ModelDrafter(Chain):
    """It does nothing until it is asked. It then takes in a chunk of the text at each step."""

    def __init__(self, model: DraftModel, reply: Reply) -> None:
        super().__init__(reply, _PRIORS)
        self._model = model
        self._sequence: Sequence | None = None
        self._spared, _ = model.best_start(reply)
        self._agreed = 0  # The sequence's ids are the reply's so far, and may be guesses after.
        self._is_out = False

    def cost(self, count: int, pass_s: float | None) -> float:
        model, reply, plan = self._model, self._reply, self._model.main.plan.draft
        guess, hope = plan.step_cost if plan else 0, self._hope()
        computed = self._sequence.computed if self._sequence else self._spared
        backlog = max(0, len(self._ids) - 1 - computed)
        catching_up = backlog * model.rows.cost(guess / _ROWS_A_STEP, pass_s, hope)
        likely = min(reply.tokens_left, max(_LIKELY_TOKENS, len(reply.pieces)))
        share = min(1, (1 + count / 2) / likely)  # of those tokens, that this pass will give
        return count * model.steps.cost(guess, pass_s, hope) + share * catching_up

    def _reach(self) -> int:
        engine = self._model.engine
        if engine is None or self._is_out:
            return 0
        reach = _REACH if engine.can_rewind else _REACH_WITHOUT_REWIND
        return min(reach, engine.context - len(self._ids))

    def _guess(self, count: int) -> list[int]:
        model = self._model
        # They share a GPU. Should it fail in work that the model has queued, the model must know.
        model.main.with_state(lambda _: model.main.backend.wait())
        if (engine := model.engine) is None:
            return []
        self._sequence = sequence = self._sequence or self._start()
        engine.running.update(model.running())
        try:
            self._agree(engine, sequence)
            return [] if self._is_out else self._chain(engine, sequence, count)
        except CrowdedError:
            self._is_out = True
            sequence.drop_state()
        except Exception as error:
            model.give_up(error)
        finally:
            engine.running.clear()
        return []

    def _start(self) -> Sequence:
        sequence = self._model.sequence_for(self._reply)
        self._agreed = len(sequence.ids)
        return sequence

    def _agree(self, engine: Engine, sequence: Sequence) -> None:
        """Give the sequence the reply's ids, of which the last is still to be computed."""
        ids, same = self._ids, min(self._agreed, len(self._ids) - 1)
        while same < min(len(sequence.ids), len(ids) - 1) and sequence.ids[same] == ids[same]:
            same += 1
        if sequence.computed > same and engine.can_rewind:
            sequence.computed = same
        elif sequence.computed > same:
            sequence.drop_state()
        sequence.ids[same:] = ids[same:]
        self._agreed = len(ids)
        self._is_out = max(ids[same:]) >= engine.vocab_size  # The model's head has more padding.

    def _chain(self, engine: Engine, sequence: Sequence, count: int) -> list[int]:
        span = sequence.span(sequence.computed + engine.chunk)
        token = self._step(engine, Phase.PREFILL if len(span.ids) > 1 else Phase.DECODE, span)
        if span.end < len(self._ids):
            return []
        guesses: list[int] = []
        while token is not None:
            guesses.append(token)
            if len(guesses) == count:
                break
            if engine.can_rewind:
                sequence.ids.append(token)
                token = self._step(engine, Phase.DECODE, sequence.span(len(sequence.ids)))
            elif engine.has_room_to_verify(len(guesses)):  # which leaves the state as it is
                token = self._step(engine, Phase.VERIFY, Span(sequence, span.end, guesses))
            else:
                break
        return guesses

    def _step(self, engine: Engine, phase: Phase, span: Span) -> int | None:
        """The likeliest token after the span, or None if the engine gave no logits."""
        known = min(self._reply.request.known_ids, engine.vocab_size)
        draws = (request_for_best(known),) * engine.can_draw
        recordings, started = engine.recordings_made, perf_counter()
        for (row,) in engine.run(Batch(phase, [span], draws=draws)):
            engine.commit(span, 0 if phase is Phase.VERIFY else len(span.ids))
            token = row.best if draws else row[:known].argmax()
            seconds = perf_counter() - started
            if engine.recordings_made == recordings and len(span.ids) >= _LEAST_TIMED_ROWS:
                self._model.rows.record(seconds / len(span.ids))
            elif engine.recordings_made == recordings:
                self._model.steps.record(seconds)
            return int(token)
        return None
