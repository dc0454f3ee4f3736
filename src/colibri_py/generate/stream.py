"""A reply as its caller sees it."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from colibri_py.errors import InputError
from colibri_py.generate.crowd import Crowd
from colibri_py.generate.lock import ModelLock
from colibri_py.generate.reply import Reply, Request
from colibri_py.generate.result import Result, Stats
from colibri_py.generate.scheduler import CancelledError, Scheduler
from colibri_py.text import Piece
from colibri_py.text.replies.pieces import Logprob


class Stream(Iterator[Piece]):
    """A reply as it is generated: one `Piece` for each token, computed when it is asked for.

    A pass that accepts drafted tokens makes several pieces. A caller who iterates still sees one
    token at a time: `ids`, `result` and the like tell of no piece that is waiting to be taken.

    A piece is empty if its token adds nothing yet, being markup, part of a character or perhaps
    the start of a stop string. To cancel, stop iterating, or call `cancel`. A stream that other
    requests have overtaken, or whose computing an error has interrupted, goes on where it was.
    """

    def __init__(self, lock: ModelLock, scheduler: Scheduler, request: Request) -> None:
        self._lock = lock
        self._scheduler = scheduler
        self._reply = Reply(request)
        self._taken = 0  # pieces
        self._is_iterated = False  # The latest pieces were made by `__next__`.
        self._taking = threading.Lock()
        self._result: Result | None = None

    @property
    def prompt_ids(self) -> list[int]:
        """The prompt as the model sees it."""
        return self._reply.request.prompt_ids.copy()

    @property
    def ids(self) -> list[int]:
        """The ids generated so far."""
        return self._reply.ids[: self._taken if self._is_iterated else None]

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the reply, if one did."""
        return None if self._is_ahead else self._reply.stop_strings.matched

    @property
    def result(self) -> Result:
        """The whole reply, once the last piece has been taken."""
        if self._reply.finish_reason is None or self._is_ahead:
            if self._reply.error:
                raise self._reply.error
            if self._reply.is_cancelled:
                raise InputError("this stream was cancelled, so it has no result")
            raise InputError("this stream has no result yet: iterate to its end first")
        self._result = self._result or self._reply.result()
        return self._result

    @property
    def stats_so_far(self) -> Stats | None:
        """What the request has cost, though it be cancelled or failed. None before its first step.

        One that was cancelled inside its prompt counts no tokens, and has had no first token.
        """
        return self._reply.stats()

    @property
    def is_over(self) -> bool:
        """Whether it has ended, failed or been cancelled. A `Together` may leave pieces."""
        return self._reply.is_cancelled or (self._reply.is_over and not self._is_ahead)

    @property
    def prompt_logprobs(self) -> list[Logprob]:
        """As in `Result`, once there is a first piece."""
        return self._reply.prompt_logprobs

    def ready_pieces(self) -> list[Piece]:
        """Take those that are there already. This computes nothing."""
        with self._taking:
            pieces = self._reply.pieces[self._taken :]
            self._taken += len(pieces)
        return pieces

    def end_at_first_call(self) -> None:
        """Have the first complete tool call end the turn, for a caller who takes one at a time."""
        self._reply.ends_at_first_call = True

    def cancel(self) -> None:
        """End the iteration, from any thread. A step that is under way stops within a layer."""
        self._reply.is_cancelled = True

    def run_to_end(self) -> Result:
        """Other threads wait until the whole reply is there."""
        self._stop_iterating()
        with suppress(CancelledError):
            self._lock.alone(self._advance_to_end)
        return self.result

    def __next__(self) -> Piece:
        reply = self._reply
        if reply.is_cancelled:
            raise StopIteration
        if self._taken == len(reply.pieces) and not reply.is_over:
            self._is_iterated = True
            with suppress(CancelledError):
                self._lock.alone(self._scheduler.advance, reply)
        with self._taking:  # Several threads may share a stream.
            if self._taken == len(reply.pieces):
                raise reply.error or StopIteration
            self._taken += 1
            return reply.pieces[self._taken - 1]

    @property
    def _is_ahead(self) -> bool:
        return self._is_iterated and self._taken < len(self._reply.pieces)

    def _stop_iterating(self) -> None:
        """Waiting pieces count from now on, unless a cancel came before them."""
        self._is_iterated &= self._reply.is_cancelled

    def _advance_to_end(self) -> None:
        while not self._reply.is_over:
            self._scheduler.advance(self._reply)


class Together:
    """Runs streams of one model side by side, so that they share each pass over the weights."""

    def __init__(self) -> None:
        self._crowd: Crowd | None = None

    def step(self, streams: Sequence[Stream]) -> None:
        """Do a little work for these, which are in the order of their arrival."""
        first = streams[0]
        if any(stream._lock is not first._lock for stream in streams):
            raise InputError("streams that run together must be of one model")
        for stream in streams:
            stream._stop_iterating()
        self._crowd = self._crowd or Crowd(first._scheduler)
        first._lock.alone(self._crowd.step, [stream._reply for stream in streams])


def as_completed(streams: Iterable[Stream], parallel: int) -> Iterator[Stream]:
    waiting, together = iter(streams), Together()
    taken = list(islice(waiting, parallel))
    while taken:
        together.step(taken)
        over = [stream for stream in taken if stream.is_over]
        yield from over
        taken = [stream for stream in taken if stream not in over] + [*islice(waiting, len(over))]
