"""The bounded queue, and the one thread that runs its streams in turn."""

import asyncio
import threading
from collections import deque

from colibri_py.generate.result import Result
from colibri_py.generate.stream import Stream
from colibri_py.server.errors import ApiError, as_api_error
from colibri_py.server.metrics import Metrics
from colibri_py.server.paths import PathHider
from colibri_py.text import Piece

Event = Piece | Result | ApiError


class Job:
    """A stream, and its events for the event loop: pieces, and then a result or an error.

    The events are buffered, so a client that reads slowly holds up nobody.
    """

    def __init__(self, stream: Stream, metrics: Metrics, *, wants_pieces: bool) -> None:
        self.stream = stream
        self.metrics = metrics
        self.wants_pieces = wants_pieces
        self.events: asyncio.Queue[Event] = asyncio.Queue()
        self.is_cancelled = False
        self._loop = asyncio.get_running_loop()

    def post(self, event: Event) -> None:
        self._loop.call_soon_threadsafe(self.events.put_nowait, event)


class Worker:
    """Runs jobs in the order of arrival, with at most `max_queue` behind the one that runs."""

    def __init__(self, max_queue: int, paths: PathHider) -> None:
        self._max_queue = max_queue
        self._paths = paths
        self._jobs: deque[Job] = deque()  # the first has the model
        self._changed = threading.Condition()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._work, name="colibri-worker", daemon=True)

    def report_to(self, metrics: Metrics) -> None:
        """Have `metrics` show how many of its own jobs run and wait."""

        def count(places: slice) -> int:
            with self._changed:
                return sum(job.metrics is metrics for job in list(self._jobs)[places])

        metrics.running.set_function(lambda: count(slice(1)))
        metrics.waiting.set_function(lambda: count(slice(1, None)))

    def start(self) -> None:
        self._thread.start()

    def check_room(self) -> None:
        if self._is_stopping:
            raise _shutting_down()
        if len(self._jobs) > self._max_queue:
            raise ApiError(429, f"the model is busy, and its queue of {self._max_queue} is full")

    def submit(self, job: Job) -> None:
        with self._changed:
            self.check_room()
            self._jobs.append(job)
            self._changed.notify()

    def cancel(self, job: Job, reason: ApiError) -> None:
        """End a job with `reason`, unless it has ended. One that waits frees its place at once."""
        with self._changed:
            if job.is_cancelled or job not in self._jobs:
                return
            job.is_cancelled = True
            job.stream.cancel()
            if job is not self._jobs[0]:
                self._jobs.remove(job)
            job.metrics.generations.labels("cancelled").inc()
            job.post(reason)

    def stop(self) -> None:
        """Cancel every job, and wait for the model to be free. Stopping twice does no harm."""
        with self._changed:
            self._is_stopping = True
            for job in list(self._jobs):
                self.cancel(job, _shutting_down())
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while job := self._next_job():
            ending = self._run(job)
            if stats := job.stream.stats_so_far:  # The work was done, however the reply ended.
                job.metrics.add(stats)
            with self._changed:
                # The place is free before the client hears, so its next request finds room.
                self._jobs.popleft()
                if ending and not job.is_cancelled:
                    outcome = ending.finish_reason if isinstance(ending, Result) else "error"
                    job.metrics.generations.labels(outcome).inc()
                    job.post(ending)

    def _next_job(self) -> Job | None:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._is_stopping)
            return self._jobs[0] if self._jobs else None

    def _run(self, job: Job) -> Result | ApiError | None:
        try:
            for piece in job.stream:
                with self._changed:  # Once a job is cancelled, its event loop may be gone.
                    if job.wants_pieces and not job.is_cancelled and piece != Piece():
                        job.post(piece)
            return None if job.is_cancelled else job.stream.result
        except Exception as error:
            return as_api_error(error, self._paths)


def _shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down")
