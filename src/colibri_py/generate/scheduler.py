"""The one loop from a request to its tokens, behind `Stream`, the commands and the server."""

from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from time import perf_counter

from colibri_py.engine import Engine
from colibri_py.errors import DeviceError
from colibri_py.generate.prefixes import Prefixes
from colibri_py.generate.reply import Reply
from colibri_py.runtime.draws import Drawn
from colibri_py.runtime.phase import Phase
from colibri_py.state.sequence import Batch, Span


class CancelledError(Exception):
    """Unwinds a pass from between two layers."""


class Scheduler:
    """Serves one reply at a time. One that another overtakes keeps its state while there is room.

    Args:
        prefixes: Where prompts resume from, or None to compute each from its start.
        check_open: Raises once the model is to be closed.
    """

    def __init__(
        self, engine: Engine, prefixes: Prefixes | None, check_open: Callable[[], None]
    ) -> None:
        self._engine = engine
        self._prefixes = prefixes
        self._check_open = check_open
        self._latest: Reply | None = None

    def advance(self, reply: Reply) -> None:
        """Work until the reply has one more token."""
        if reply.is_over:  # while this thread waited
            return
        reply.check_whole()
        index, started = len(reply.pieces), perf_counter()
        before = self._engine.streaming_counters()
        try:
            while len(reply.pieces) == index:
                self._admit(reply)
                if len(reply.pieces) == index:  # A snapshot may have had the logits.
                    self.step(reply)
        finally:
            after = self._engine.streaming_counters()
            spent = {name: n - before.get(name, 0) for name, n in after.items() if n}
            reply.add_cost(index, perf_counter() - started, spent)
        if reply.is_over:
            self._set_aside(reply)

    def step(self, reply: Reply) -> None:
        batch = self.next_batch(reply)
        logits = self._engine.run(batch, partial(self._report, reply, batch.spans[0]))
        for span, rows in zip(batch.spans, logits, strict=False):  # none, if the state was lost
            try:
                self._engine.commit(span, reply.accept(span, rows))
            except DeviceError as error:  # A draw may have to fetch the logits.
                return self._engine.recover(error)
            if self._prefixes and span.end in reply.cuts and not isinstance(rows, Drawn):
                self._prefixes.keep(reply, rows)

    def next_batch(self, reply: Reply) -> Batch:
        """Decides, and does no work."""
        sequence, is_seeded = reply.sequence, reply.request.sampling.seed is not None
        start, end = sequence.computed, sequence.computed + self._engine.chunk
        if start < len(reply.request.prompt_ids):
            end = min(end, reply.cuts[bisect_right(reply.cuts, start)])
        elif start + 1 == len(sequence.ids):
            request = reply.draw_request() if self._engine.can_draw else None
            draws = (request,) if request else ()
            return Batch(Phase.DECODE, [sequence.span(end)], repeatable=is_seeded, draws=draws)
        elif self._must_round_as_before(reply):
            return Batch(Phase.DECODE, [sequence.span(start + 1)], repeatable=is_seeded)
        return Batch(Phase.PREFILL, [sequence.span(end)], repeatable=is_seeded)

    def _must_round_as_before(self, reply: Reply) -> bool:
        """One that has lost its state takes its tokens in again: one by one, if it has a seed."""
        return reply.request.sampling.seed is not None and not self._engine.exact

    def _admit(self, reply: Reply) -> None:
        """Give the reply the engine, and the most state that is known of its ids."""
        sequence, earlier = reply.sequence, self._latest
        if sequence.computed == len(sequence.ids):  # It was interrupted before it could draw.
            sequence.drop_state()
        if earlier and earlier is not reply and (earlier.is_over or not reply.pieces):
            self._set_aside(earlier)
        logits = None
        if not sequence.computed:
            logits = self._prefixes.resume(reply, earlier) if self._prefixes else None
            if not reply.pieces:
                reply.cached_tokens = sequence.computed
        if earlier and earlier is not reply and earlier.is_over:
            earlier.sequence.drop_state()
        self._latest = reply
        if logits is not None and sequence.computed == len(sequence.ids):
            reply.draw(logits[-1])

    def _set_aside(self, reply: Reply) -> None:
        """A reply's tokens went in one by one, so a steady prompt could not resume from them."""
        if self._prefixes is None:
            if reply.is_over:
                reply.sequence.drop_state()
        elif reply.pieces and not reply.origin.steady_on:
            self._prefixes.keep(reply, None)

    def _report(self, reply: Reply, span: Span, fraction: float) -> None:
        """Between the layers of a pass."""
        request = reply.request
        if not reply.pieces:
            done = span.start + fraction * len(span.ids) - reply.cached_tokens
            fraction = done / (len(request.prompt_ids) - reply.cached_tokens)
            if request.progress:
                request.progress(fraction)
        self._check_open()
        if reply.is_cancelled and fraction < 1:  # a pass that is complete is worth keeping
            raise CancelledError
