"""Takes in a prompt, starting from the most that is known of it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from colibri_py.engine import Engine
from colibri_py.options import Sampling
from colibri_py.runtime.backend import round_up
from colibri_py.runtime.tensor import Floats
from colibri_py.state.file import UnusableError
from colibri_py.state.folder import SnapshotFolder
from colibri_py.state.matching import Ids, Origin, Prompt, common_length
from colibri_py.state.snapshots import MemorySnapshots
from colibri_py.weights.loading import Progress, progress_within

# The fewest tokens between the snapshots of a long prompt. They are taken between chunks, since
# one more cut would read the experts once more.
INTERVAL = 1024


class Prefilled(NamedTuple):
    logits: Floats  # [1, vocab]
    cached_tokens: int


class Prefiller:
    """Computes every prompt from its start."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def prefill(
        self, ids: Sequence[int], preamble: int, sampling: Sampling, progress: Progress
    ) -> Prefilled:
        """The first `preamble` ids are likely to start other prompts too."""
        self._engine.repeatable = self._engine.steady = sampling.seed is not None
        try:
            return self._prefill(ids, preamble, sampling.owner, progress)
        finally:
            self._engine.steady = False  # a reply's steps have one row, whatever came before

    def end_reply(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _prefill(
        self, ids: Sequence[int], preamble: int, owner: str, progress: Progress
    ) -> Prefilled:
        self._engine.reset()
        return Prefilled(self._engine.forward(ids, progress=progress), 0)


class _Live(NamedTuple):
    """What is known of the sequence in the engine."""

    sequence: object
    origin: Origin
    prompt_length: int  # what follows is the reply, which is never steady


class ReusingPrefiller(Prefiller):
    def __init__(self, engine: Engine, folder: SnapshotFolder | None) -> None:
        super().__init__(engine)
        self._memory = MemorySnapshots(engine.snapshot_bytes)
        self._folder = folder
        self._live = _Live(None, Origin(), 0)
        self._reply_is_open = False

    def end_reply(self) -> None:
        engine, live = self._engine, self._live
        was_open, self._reply_is_open = self._reply_is_open, False
        is_whole = engine.intact or engine.can_rewind
        if was_open and is_whole and engine.sequence is live.sequence and not live.origin.steady_on:
            self._keep(live.origin, None)

    def close(self) -> None:
        self._memory.clear()

    def _prefill(
        self, ids: Sequence[int], preamble: int, owner: str, progress: Progress
    ) -> Prefilled:
        engine = self._engine
        self.end_reply()  # of a stream that was left unfinished
        steady = Origin(owner, engine.processor)
        origin = steady if engine.steady and not engine.exact else Origin(owner)
        prompt = Prompt(np.array(ids, np.int32), frozenset({origin, steady}), engine.can_rewind)
        logits = self._resume(prompt)
        self._live = _Live(engine.sequence, origin, len(ids))
        cached, step = engine.position, round_up(INTERVAL, engine.chunk)
        if engine.can_rewind or not cached < preamble < len(ids):
            preamble = cached
        ends = {
            preamble,
            *range(cached, preamble, step),
            *range(preamble, len(ids), step),
            len(ids),
        }
        for end in sorted(ends - {cached}):
            begin, total = engine.position, len(ids) - cached
            report = progress_within(progress, (begin - cached) / total, (end - begin) / total)
            logits = engine.forward(ids[begin:end], progress=report)
            self._keep(origin, logits)
        assert logits is not None
        self._reply_is_open = True
        return Prefilled(logits, cached)

    def _keep(self, origin: Origin, logits: Floats | None) -> None:
        ids = np.array(self._engine.ids, np.int32)
        for add in [self._memory.add, *([self._folder.add] if self._folder else [])]:
            with suppress(MemoryError):  # a snapshot only saves time
                self._engine.inspect(partial(add, origin=origin, ids=ids, logits=logits))

    def _resume(self, prompt: Prompt) -> Floats | None:
        """Leaves the engine at the longest known beginning. If that is all, returns its logits."""
        engine = self._engine
        live = self._usable_ids(prompt)
        in_engine = prompt.spared_by(live, has_logits=False)
        if not engine.can_rewind and not (engine.intact and len(live) == engine.position):
            in_engine = 0
        in_memory, snapshot = self._memory.best(prompt)
        on_disk, path = self._folder.best(prompt) if self._folder else (0, None)

        if self._folder and path and on_disk > max(in_engine, in_memory):
            try:
                return engine.restore(prompt.ids[:on_disk], partial(self._folder.restore, path))
            except UnusableError:
                return self._resume(prompt)
        if snapshot and in_memory > in_engine:
            valid = common_length(live, prompt.ids)  # those rows of the caches are right already
            fill = partial(snapshot.write, begin=valid, end=in_memory)
            engine.restore(prompt.ids[:in_memory], fill)
            return snapshot.logits
        if in_engine:
            engine.restore(prompt.ids[:in_engine], lambda backend, state: None)
        else:
            engine.reset()
        return None

    def _usable_ids(self, prompt: Prompt) -> Ids:
        """As much of the sequence in the engine as the prompt may resume from."""
        live, ids = self._live, np.array(self._engine.ids, np.int32)
        if self._engine.sequence is not live.sequence:
            return ids[:0]
        if Origin(live.origin.owner) in prompt.origins:
            return ids
        return ids[: live.prompt_length if live.origin in prompt.origins else 0]
