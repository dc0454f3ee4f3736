"""Runs a model on the reference and then on each backend under test, never two at once."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import IO

import numpy as np

from colibri_py.engine import Cursor, Engine
from colibri_py.options import Settings
from colibri_py.runtime.backend import Backend
from colibri_py.selfcheck.difference import Check, Difference
from colibri_py.selfcheck.tolerance import Tolerance
from colibri_py.tools.verify.layers import Checker, Recorder
from colibri_py.tools.verify.probe import Array, Probe, Probing
from colibri_py.weights.loading import Progress, progress_within

Loader = Callable[..., Engine]  # `load_engine` with its source filled in


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    decode_steps: int

    def within(self, context: int) -> "Workload":
        steps = min(self.decode_steps, context // 2)
        return Workload(min(self.prompt_tokens, context - steps), steps)


@dataclass(frozen=True)
class FreeRun:
    """The backend on the reference's tokens, with no tensor replaced, so that errors add up.

    Attributes:
        check: That its logits are the reference's. None unless every tensor had equal bits in
            exact arithmetic, since one other rounding can flip a route and change all after it.
    """

    max_abs: float
    mae: float
    same_tokens: int
    check: Check | None


@dataclass(frozen=True)
class ModelResult:
    """What a comparison found.

    Attributes:
        tokens: The reference's greedy tokens.
        same_tokens: How many of them the backend chose too, from the reference's last tensor.
        free_run: None if a tensor diverged.
    """

    summary: str
    workload: Workload
    checks: list[Check]
    flipped_routes: int
    tokens: list[int]
    same_tokens: int
    free_run: FreeRun | None


@dataclass(frozen=True)
class _Script:
    """What the reference was fed and what it gave."""

    workload: Workload
    feeds: list[list[int]]
    logits: Array  # [feeds, vocabulary], after each feed
    bits: int


class RecordedModel:
    """The reference's run, which is made once however many backends are compared with it."""

    def __init__(
        self,
        load: Loader,
        settings: Settings,
        reference: Backend,
        workload: Workload,
        tape: IO[bytes],
        progress: Progress,
    ) -> None:
        # Left to itself, each side would choose a chunk and bits that suit its own memory.
        settings = replace(settings, chunk=settings.chunk or workload.prompt_tokens)
        self._script = _record(load, settings, reference, workload, tape, progress)
        self._settings = replace(settings, bits=self._script.bits)
        self._load = load
        self._tape = tape

    def compare(self, tested: Backend, progress: Progress) -> ModelResult:
        script = self._script
        replaying, running_free = (progress_within(progress, start, 0.5) for start in (0, 0.5))
        self._tape.seek(0)
        checker = Checker(self._tape, Tolerance.of(tested.name, exact=tested.exact))
        with closing(self._load(self._settings, backend=tested)) as engine:
            engine.record_with(Probing(checker))
            logits = _replay(engine, script, checker, replaying)
            checks = checker.checks()
            free_run = None
            if all(check.passed for check in checks):
                promised = tested.exact and all(check.bits_equal for check in checks)
                free_run = _run_free(engine, script, promised, running_free)
            return ModelResult(
                summary=engine.summary,
                workload=script.workload,
                checks=checks,
                flipped_routes=checker.flipped_routes,
                tokens=script.logits.argmax(axis=1).tolist(),
                same_tokens=_same_tokens(logits, script),
                free_run=free_run,
            )


def _record(
    load: Loader,
    settings: Settings,
    reference: Backend,
    workload: Workload,
    tape: IO[bytes],
    progress: Progress,
) -> _Script:
    recorder = Recorder(tape)
    with closing(load(replace(settings, exact=True, cache_bits=None), backend=reference)) as engine:
        engine.record_with(Probing(recorder))
        workload = workload.within(engine.context)
        ids = np.random.default_rng(0).integers(engine.vocab_size, size=workload.prompt_tokens)
        cursor, feeds, rows = Cursor(engine), [ids.tolist()], []
        for step in range(1 + workload.decode_steps):
            progress(step / (1 + workload.decode_steps))
            rows.append(recorder.tensor("logits", _feed(cursor, feeds[-1]))[-1])
            feeds.append([int(rows[-1].argmax())])
        return _Script(workload, feeds[:-1], np.array(rows), engine.bits)


def _feed(cursor: Cursor, ids: list[int], *, all_logits: bool = True) -> Array:
    """The first feed is the prompt, and each later one a token."""
    return (
        cursor.decode(*ids) if cursor.sequence.ids else cursor.prefill(ids, all_logits=all_logits)
    )


def _replay(engine: Engine, script: _Script, probe: Probe, progress: Progress) -> Array:
    cursor, rows = Cursor(engine), []
    for feed in _feeds(script, progress):
        logits = _feed(cursor, feed)
        probe.tensor("logits", logits)
        rows.append(logits[-1])
    return np.array(rows)


def _run_free(engine: Engine, script: _Script, promised: bool, progress: Progress) -> FreeRun:
    """As `run` does it. Without the pauses, a fault in the order of the GPU's work can show."""
    engine.record_with(None)
    cursor = Cursor(engine)
    logits = np.concatenate(
        [_feed(cursor, feed, all_logits=False) for feed in _feeds(script, progress)]
    )
    difference = Difference("free-running logits", tolerance=0.0)
    difference.add(logits, script.logits)
    check = difference.check()
    same_tokens = _same_tokens(logits, script)
    return FreeRun(check.max_abs, check.mae, same_tokens, check if promised else None)


def _feeds(script: _Script, progress: Progress) -> Iterator[list[int]]:
    for step, feed in enumerate(script.feeds):
        progress(step / len(script.feeds))
        yield feed


def _same_tokens(logits: Array, script: _Script) -> int:
    return int(np.count_nonzero(logits.argmax(axis=1) == script.logits.argmax(axis=1)))
