"""Runs a prompt and decode steps one operation at a time, and adds up the operations of a kind."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from colibri_py.engine import Engine
from colibri_py.runtime.backend import Backend
from colibri_py.tools.benchmark import Lengths, start_at_depth
from colibri_py.tools.profiling.limits import Limits
from colibri_py.tools.profiling.timing import Timer, Timing

_SEED = 1  # not the benchmark's, whose experts may be in the cache


@dataclass(frozen=True)
class Timings:
    backend: Backend
    prefill: list[Timing]
    decode: list[Timing]  # of all the steps


@dataclass(frozen=True)
class OperationTotal:
    """All calls of one kind in a prompt, or in the mean decode step.

    Attributes:
        bound: Which limit allows the less speed, "memory" or "arithmetic".
        share_of_limit: The time that the limits allow, over the time taken.
    """

    operation: str
    calls: float
    seconds: float
    share_of_time: float
    bytes: float
    multiply_adds: float
    bound: str | None
    share_of_limit: float | None


def time_operations(engine: Engine, lengths: Lengths) -> Timings:
    random = np.random.default_rng(_SEED)
    cursor = start_at_depth(engine, lengths, random)
    ids = random.integers(engine.vocab_size, size=lengths.prompt + lengths.decode).tolist()
    timer = Timer(engine.backend)
    timings = timer.timings
    engine.record_with(timer)
    cursor.prefill(ids[: lengths.prompt])
    in_prefill = len(timings)
    for token in ids[lengths.prompt :]:
        cursor.decode(token)
    engine.record_with(None)
    return Timings(engine.backend, timings[:in_prefill], timings[in_prefill:])


def totals(timings: Sequence[Timing], limits: Limits, steps: int = 1) -> list[OperationTotal]:
    """The slowest kind first."""
    kinds = defaultdict(list)
    for timing in timings:
        kinds[timing.label].append(timing)
    all_seconds = sum(timing.seconds for timing in timings)
    summed = [_total(calls, limits, steps, all_seconds) for calls in kinds.values()]
    return sorted(summed, key=lambda total: -total.seconds)


def _total(calls: list[Timing], limits: Limits, steps: int, all_seconds: float) -> OperationTotal:
    seconds = sum(call.seconds for call in calls)
    works = [call.work for call in calls if call.work]
    moved = sum(work.bytes for work in works)
    multiply_adds = sum(work.multiply_adds for work in works)
    allowed_s, bound = max(
        (moved / limits.bytes_s, "memory"), (multiply_adds / limits.multiply_adds_s, "arithmetic")
    )
    return OperationTotal(
        operation=calls[0].label,
        calls=len(calls) / steps,
        seconds=seconds / steps,
        share_of_time=seconds / all_seconds if all_seconds else 0.0,
        bytes=moved / steps,
        multiply_adds=multiply_adds / steps,
        bound=bound if works else None,
        share_of_limit=allowed_s / seconds if works and seconds else None,
    )
