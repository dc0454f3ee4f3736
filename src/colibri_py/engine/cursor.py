"""One sequence whose ids the caller chooses, for those who want logits and not a reply."""

import numpy as np

from colibri_py.engine.engine import Engine
from colibri_py.errors import ContextError
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.tensor import Floats
from colibri_py.state.sequence import Batch, Sequence, check_ids
from colibri_py.weights.loading import Progress, progress_within


class Cursor:
    """Starts empty. Its state is freed with it."""

    def __init__(self, engine: Engine) -> None:
        self.sequence = Sequence()
        self._engine = engine

    def prefill(
        self, ids: list[int], *, all_logits: bool = False, progress: Progress | None = None
    ) -> Floats:
        """Append `ids`, and return the logits after the last one, or after each."""
        return self._append(ids, Phase.PREFILL, len(ids) if all_logits else 1, progress)

    def decode(self, token: int) -> Floats:
        """Append a token as a reply would, and return `[1, vocab]` logits."""
        return self._append([token], Phase.DECODE, 1, None)

    def _append(
        self, ids: list[int], phase: Phase, wanted: int, progress: Progress | None
    ) -> Floats:
        engine, sequence = self._engine, self.sequence
        check_ids(ids, engine.vocab_size)
        first, end = len(sequence.ids), len(sequence.ids) + len(ids)
        if end > engine.context:
            raise ContextError(end, engine.context, reason=engine.context_reason)
        sequence.ids += ids
        rows: list[Floats] = []
        while wanted:
            span = sequence.span(sequence.computed + engine.chunk)
            outputs = max(0, span.end - (end - wanted))
            is_new = span.start >= first  # or else the state was lost, and is being made again
            batch = Batch(phase if is_new else Phase.PREFILL, [span], max(1, outputs))
            before, after = (max(0, at - first) / len(ids) for at in (span.start, span.end))
            report = progress and progress_within(progress, before, after - before)
            for logits in engine.run(batch, report):
                engine.commit(span, len(span.ids))
                rows.append(logits[:outputs])
                wanted -= outputs
        return rows[0] if len(rows) == 1 else np.concatenate(rows)
