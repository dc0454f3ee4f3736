"""One sequence whose ids the caller chooses, for those who want logits and not a reply."""

import numpy as np

from colibri_py.engine.engine import Engine
from colibri_py.errors import ContextError
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.tensor import ELEMENT_BYTES, Floats
from colibri_py.state.sequence import Batch, Sequence, Span, check_ids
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
        engine, sequence, first = self._engine, self.sequence, len(self.sequence.ids)
        self._extend(ids)
        end, wanted = len(sequence.ids), len(ids) if all_logits else 1
        rows: list[Floats] = []
        while wanted:
            chunk = engine.chunk
            if all_logits:  # Those of a chunk lie in one buffer.
                row_bytes = ELEMENT_BYTES * engine.vocab_size
                chunk = min(chunk, max(1, engine.backend.largest_buffer // row_bytes))
            span = sequence.span(sequence.computed + chunk)
            outputs = max(0, span.end - (end - wanted))
            batch = Batch(Phase.PREFILL, [span], max(1, outputs))
            before, after = (max(0, at - first) / len(ids) for at in (span.start, span.end))
            report = progress and progress_within(progress, before, after - before)
            for logits in engine.run(batch, report):
                engine.commit(span, len(span.ids))
                rows.append(logits[:outputs])
                wanted -= outputs
        return rows[0] if len(rows) == 1 else np.concatenate(rows)

    def decode(self, token: int) -> Floats:
        """Append a token as a reply would, and return `[1, vocab]` logits."""
        span = Span(self.sequence, len(self.sequence.ids), [token])
        self._extend(span.ids)
        for logits in self._engine.run(Batch(Phase.DECODE, [span])):
            self._engine.commit(span, 1)
            row: Floats = logits
            return row
        return self.prefill([self.sequence.ids.pop()])  # The state was lost.

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` ids. No snapshot may share this sequence's pages."""
        assert self._engine.can_rewind
        del self.sequence.ids[length:]
        self.sequence.computed = min(self.sequence.computed, length)

    def _extend(self, ids: list[int]) -> None:
        engine, end = self._engine, len(self.sequence.ids) + len(ids)
        check_ids(ids, engine.vocab_size)
        if end > engine.context:
            raise ContextError(end, engine.context, reason=engine.context_reason)
        self.sequence.ids += ids
