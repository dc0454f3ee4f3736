"""The most that drafts can gain: passes whose drafted rows are all kept, beside plain passes."""

from time import perf_counter
from typing import NamedTuple

import numpy as np

from colibri_py.engine import Engine
from colibri_py.errors import InputError
from colibri_py.generate.sampler import Allowed, Sampler
from colibri_py.options import Sampling
from colibri_py.runtime.phase import Phase
from colibri_py.state.sequence import Batch, Sequence


class DraftSpeed(NamedTuple):
    undrafted_tok_s: float
    drafted_tok_s: float
    draft_speedup: float
    drafted_tokens: int
    accepted_tokens: int


def tokens_needed(length: int, tokens: int) -> int:
    """Of the context, for `draft_speed`."""
    rows = length + 1
    return 2 * rows * _timed_passes(length, tokens) + rows + 1


def draft_speed(
    engine: Engine, sequence: Sequence, length: int, tokens: int, random: np.random.Generator
) -> DraftSpeed:
    """Append at least `tokens` random ids in each way. Both run as a greedy reply's passes do.

    The two take turns, since machines drift. The first pass of each may be recorded, and is not
    timed.
    """
    rows, passes = length + 1, _timed_passes(length, tokens)
    if not engine.has_room_to_verify(rows):
        raise InputError(f"there is no memory to check {length} drafted tokens in one pass")
    draw = Sampler(Sampling(temperature=0)).request(0, Allowed(engine.vocab_size))

    def seconds(phase: Phase, count: int) -> float:
        sequence.ids += random.integers(engine.vocab_size, size=count).tolist()
        started, span = perf_counter(), sequence.span(len(sequence.ids))
        draws = (draw,) * count if engine.can_draw else ()
        if not engine.run(Batch(phase, [span], count, draws=draws, counts_logits=True)):
            raise InputError("drafts could not be timed: a pass lacked memory, or failed")
        engine.commit(span, count)
        return perf_counter() - started

    seconds(Phase.VERIFY, rows)
    seconds(Phase.DECODE, 1)
    plain_s = drafted_s = 0.0
    for _ in range(passes):
        drafted_s += seconds(Phase.VERIFY, rows)
        plain_s += sum(seconds(Phase.DECODE, 1) for _ in range(rows))
    made, drafted = passes * rows, passes * length
    return DraftSpeed(made / plain_s, made / drafted_s, plain_s / drafted_s, drafted, drafted)


def _timed_passes(length: int, tokens: int) -> int:
    return -(-tokens // (length + 1))
