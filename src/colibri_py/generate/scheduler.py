"""From a request to its tokens, behind `Stream`, the commands and the server."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter

from colibri_py.engine import Engine
from colibri_py.errors import ColibriError, DeviceError
from colibri_py.generate.batches import need_of, next_batch
from colibri_py.generate.drafting.gate import Drafts, Gate
from colibri_py.generate.prefixes import Prefixes
from colibri_py.generate.reply import Reply
from colibri_py.runtime.phase import Phase
from colibri_py.state.sequence import Span

_log = logging.getLogger(__name__)


class CancelledError(Exception):
    """Unwinds a pass from between two layers."""


class Meter:
    """Measures work from its making on, and charges it to the replies that it served."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._started = perf_counter()
        self._before = engine.streaming_counters()

    def charge(self, token_indices: dict[Reply, int]) -> None:
        """Each was at that token when the work began. All took the time, and share the reads."""
        seconds, after = perf_counter() - self._started, self._engine.streaming_counters()
        spent = {name: n - self._before.get(name, 0) for name, n in after.items() if n}
        for place, (reply, index) in enumerate(token_indices.items()):
            shares = {name: (n + place) // len(token_indices) for name, n in spent.items()}
            reply.add_cost(index, seconds, shares)


class Scheduler:
    """A reply that others overtake keeps its state while there is room.

    Args:
        prefixes: Where prompts resume from, or None to compute each from its start.
        check_open: Raises once the model is to be closed.
        gate: What gives passes their drafts, if anything.
    """

    def __init__(
        self,
        engine: Engine,
        prefixes: Prefixes | None,
        check_open: Callable[[], None],
        gate: Gate | None = None,
    ) -> None:
        self.engine = engine
        self.prefixes = prefixes
        self.gate = gate
        self._check_open = check_open
        self._latest: Reply | None = None

    def advance(self, reply: Reply) -> None:
        """Work for this reply alone, until it has at least one more token."""
        if reply.is_over:  # while this thread waited
            return
        reply.check_whole()
        index, meter = len(reply.pieces), Meter(self.engine)
        try:
            while len(reply.pieces) == index:
                self.admit(reply)
                if len(reply.pieces) == index:  # A snapshot may have had the logits.
                    self.step([reply], self.engine.chunk)
        finally:
            meter.charge({reply: index})
        if reply.is_over:
            self.retire(reply)

    def step(self, replies: list[Reply], most_rows: int) -> None:
        """One pass, for replies that have the same need."""
        need = need_of(replies[0], self.engine)
        gate = self.gate if need.is_token else None
        drafts = self._drafts(gate, replies) if gate else {}
        if need_of(replies[0], self.engine) is not need:  # The GPU failed under a drafter.
            return
        batch = next_batch(replies, self.engine, most_rows, drafts)
        stop_clock = gate and gate.start_clock(replies, batch)
        owners = {reply.sequence: reply for reply in replies}
        served = [(owners[span.sequence], span) for span in batch.spans]
        logits = self.engine.run(batch, partial(self._report, served))
        if not logits:  # State was lost, or the drafts were refused.
            for reply, draft in drafts.items():
                reply.undrafted_until = len(reply.sequence.ids) + len(draft)
            return
        at_cuts, for_head = [], {}
        for (reply, span), rows in zip(served, logits, strict=True):
            try:
                kept = reply.accept(span, rows)
            except DeviceError as error:  # A draw may have to fetch the logits.
                return self.engine.recover(error)
            except Exception as error:
                if len(served) == 1:
                    raise
                reply.error = error  # The others' rows are good.
                kept = 0 if batch.phase is Phase.VERIFY else len(span.ids)
            self.engine.commit(span, kept)
            if self._wants_head(reply):
                for_head[span.sequence] = kept
            if span.end in reply.cuts and not isinstance(rows, list):
                at_cuts.append((reply, rows[-1:].copy()))
        if stop_clock:
            stop_clock()
        if for_head:
            self.engine.feed_head(batch, for_head)
        if self.prefixes:  # only now, since a snapshot ends the batch
            for reply, last_row in at_cuts:
                self.prefixes.keep(reply, last_row)

    def _drafts(self, gate: Gate, replies: list[Reply]) -> Drafts:
        if any(reply.sequence.computed < reply.undrafted_until for reply in replies):
            return {}
        try:
            return gate.drafts(replies)
        except BaseException as error:
            for reply in replies:  # Ctrl-C may have caught a drafter halfway through a token.
                reply.drafters = []
            if isinstance(error, ColibriError) or not isinstance(error, Exception):
                raise  # It is the model's or the user's, and not a drafter's own.
            _log.warning("drafting failed, so replies go on without it: %r", error)
            self.gate = None
            return {}

    def _wants_head(self, reply: Reply) -> bool:
        if self.engine.head is None or self.gate is None or reply.is_over:
            return False
        return reply.request.sampling.seed is None or self.engine.rounds_drafts_alike

    def admit(self, reply: Reply, running: Sequence[Reply] = ()) -> None:
        """Give the reply the most state that is known of its ids, beside others that go on."""
        sequence, earlier = reply.sequence, self._latest
        if earlier is reply or earlier in running:
            earlier = None
        if sequence.computed == len(sequence.ids):  # It was interrupted before it could draw.
            sequence.drop_state()
        if earlier and (earlier.is_over or not reply.pieces):
            self._set_aside(earlier)
        logits = None
        if not sequence.computed:
            # A recurrent state would be taken over, so those that go on can lend only pages.
            donors = [*filter(None, [earlier]), *(() if self.engine.is_recurrent else running)]
            logits = self.prefixes.resume(reply, donors) if self.prefixes else None
            if not reply.pieces:
                reply.cached_tokens = sequence.computed
        self._make_latest(reply)
        if logits is not None and sequence.computed == len(sequence.ids):
            reply.draw(logits[-1])

    def retire(self, reply: Reply) -> None:
        """For one that is over. Its state lasts until the next reply has had the use of it."""
        reply.drafters = []
        self._set_aside(reply)
        self._make_latest(reply)

    def _make_latest(self, reply: Reply) -> None:
        if self._latest and self._latest is not reply and self._latest.is_over:
            self._latest.sequence.drop_state()
        self._latest = reply

    def _set_aside(self, reply: Reply) -> None:
        """A reply's tokens went in one by one, so a steady prompt could not resume from them."""
        if self.prefixes is None:
            if reply.is_over:
                reply.sequence.drop_state()
        elif reply.pieces and not reply.origin.steady_on:
            self.prefixes.keep(reply, None)

    def _report(self, served: list[tuple[Reply, Span]], fraction: float) -> None:
        """Between the layers of a pass."""
        is_wanted = False
        for reply, span in served:
            request, own = reply.request, fraction
            if not reply.pieces:
                done = span.start + fraction * len(span.ids) - reply.cached_tokens
                own = done / (len(request.prompt_ids) - reply.cached_tokens)
                if request.progress:
                    request.progress(own)
            is_wanted |= not reply.is_cancelled or own >= 1  # A complete pass is worth keeping.
        self._check_open()
        if not is_wanted:
            raise CancelledError
