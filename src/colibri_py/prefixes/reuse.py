"""Takes in a prompt, starting from the most that is known of it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from colibri_py.checkpoint.loading import Progress, progress_within
from colibri_py.decoding import Decoding
from colibri_py.engine import Engine
from colibri_py.engine.forward import Floats
from colibri_py.prefixes.file import UnusableError
from colibri_py.prefixes.folder import SnapshotFolder
from colibri_py.prefixes.matching import Prompt, common_length
from colibri_py.prefixes.memory import MemorySnapshots
from colibri_py.runtime.backend import round_up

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
        self, ids: Sequence[int], preamble: int, decoding: Decoding, progress: Progress
    ) -> Prefilled:
        """The first `preamble` ids are likely to start other prompts too."""
        self._engine.reset()
        return Prefilled(self._engine.forward(ids, progress=progress), 0)

    def end_reply(self) -> None:
        pass

    def close(self) -> None:
        pass


class ReusingPrefiller(Prefiller):
    def __init__(self, engine: Engine, folder: SnapshotFolder | None) -> None:
        super().__init__(engine)
        self._memory = MemorySnapshots(engine.snapshot_bytes)
        self._folder = folder
        self._reply_is_open = False

    def prefill(
        self, ids: Sequence[int], preamble: int, decoding: Decoding, progress: Progress
    ) -> Prefilled:
        engine = self._engine
        self.end_reply()  # of a stream that was left unfinished
        logits = self._resume(Prompt(np.array(ids, np.int32), engine.can_rewind))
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
            # The file of the reply's end holds this one too, if the model can rewind.
            self._keep(logits, on_disk=end < len(ids) or not engine.can_rewind)
        assert logits is not None
        self._reply_is_open = True
        return Prefilled(logits, cached)

    def end_reply(self) -> None:
        was_open, self._reply_is_open = self._reply_is_open, False
        if was_open and self._engine.position and (self._engine.intact or self._engine.can_rewind):
            self._keep(None, on_disk=True)

    def close(self) -> None:
        self._memory.clear()

    def _keep(self, logits: Floats | None, *, on_disk: bool) -> None:
        ids = np.array(self._engine.ids, np.int32)
        with suppress(MemoryError):  # a snapshot only saves time
            self._engine.inspect(partial(self._memory.add, ids=ids, logits=logits))
        if self._folder and on_disk:
            with suppress(MemoryError):
                self._engine.inspect(partial(self._folder.add, ids=ids, logits=logits))

    def _resume(self, prompt: Prompt) -> Floats | None:
        """Leaves the engine at the longest known beginning. If that is all, returns its logits."""
        engine = self._engine
        live = np.array(engine.ids, np.int32)
        in_engine = prompt.spared_by(live, has_logits=False)
        if not engine.intact and not engine.can_rewind:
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
