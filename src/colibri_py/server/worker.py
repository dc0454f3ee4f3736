"""The bounded queue, and the one thread that runs its streams together."""

import asyncio
import threading

from colibri_py.generate.result import Result, Stats
from colibri_py.generate.stream import Stream, Together
from colibri_py.server.errors import ApiError, as_api_error
from colibri_py.server.metrics import Metrics
from colibri_py.server.paths import PathHider
from colibri_py.text import Piece

Event = tuple[int, Piece | Result] | ApiError  # with the index of the stream; an error ends all


class Job:
    """A request's streams, and their events for the event loop: pieces, and then a result.

    The events are buffered, so a client that reads slowly holds up nobody.

    Attributes:
        unfinished: The streams by their index, until their result is posted.
        counted: What the metrics have of each.
        started: How many of the streams have had a place.
    """

    def __init__(self, streams: list[Stream], metrics: Metrics, *, wants_pieces: bool) -> None:
        self.streams = streams
        self.metrics = metrics
        self.wants_pieces = wants_pieces
        self.events: asyncio.Queue[Event] = asyncio.Queue()
        self.unfinished = dict(enumerate(streams))
        self.counted: dict[int, Stats] = {}
        self.started = 0
        self.is_cancelled = False
        self._loop = asyncio.get_running_loop()

    def post(self, event: Event) -> None:
        self._loop.call_soon_threadsafe(self.events.put_nowait, event)

    def abandon(self, reason: ApiError, outcome: str) -> None:
        """Nothing is posted after this, since its event loop may be gone."""
        self.is_cancelled = True
        for stream in self.streams:
            stream.cancel()
        self.metrics.generations.labels(outcome).inc()
        self.post(reason)


class Worker:
    """Runs up to `parallel` streams, in the order of arrival. `max_queue` more jobs may wait."""

    def __init__(self, max_queue: int, paths: PathHider, parallel: int) -> None:
        self._max_queue = max_queue
        self._parallel = parallel
        self._paths = paths
        self._jobs: list[Job] = []
        self._placed: list[tuple[Job, int, Stream]] = []  # each with its index in the job
        self._changed = threading.Condition()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._work, name="colibri-worker", daemon=True)

    def report_to(self, metrics: Metrics) -> None:
        """Have `metrics` show how many of its own jobs run and wait."""

        def count(*, started: bool) -> int:
            with self._changed:
                return sum(j.metrics is metrics and bool(j.started) == started for j in self._jobs)

        metrics.running.set_function(lambda: count(started=True))
        metrics.waiting.set_function(lambda: count(started=False))

    def start(self) -> None:
        self._thread.start()

    def check_room(self) -> None:
        if self._is_stopping:
            raise _shutting_down()
        if len(self._jobs) >= self._parallel + self._max_queue:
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
            if not job.started:
                self._jobs.remove(job)
            job.abandon(reason, "cancelled")

    def stop(self) -> None:
        """Cancel every job, and wait for the model to be free. Stopping twice does no harm."""
        with self._changed:
            self._is_stopping = True
            for job in list(self._jobs):
                self.cancel(job, _shutting_down())
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        together = Together()
        while self._step(together):
            pass

    def _step(self, together: Together) -> bool:
        """False once the worker has stopped."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._is_stopping)
            chosen = self._fill_places()
        failure = None
        try:
            if chosen:
                together.step([stream for _, _, stream in chosen])
        except Exception as error:
            failure = error
        with self._changed:
            for job, index, stream in chosen:
                self._deliver(job, index, stream, failure)
            self._placed = [each for each in chosen if each[1] in each[0].unfinished]
        return bool(chosen)

    def _fill_places(self) -> list[tuple[Job, int, Stream]]:
        """A free place goes to the job with the fewest, so many choices hold up no other client."""
        while len(self._placed) < self._parallel:
            waiting = [job for job in self._jobs if job.started < len(job.streams)]
            if not waiting:
                break
            job = min(waiting, key=lambda job: job.started + len(job.unfinished) - len(job.streams))
            self._placed.append((job, job.started, job.streams[job.started]))
            job.started += 1
        return self._placed

    def _deliver(self, job: Job, index: int, stream: Stream, failure: Exception | None) -> None:
        if job.wants_pieces and not job.is_cancelled:
            for piece in stream.ready_pieces():
                if piece != Piece():
                    job.post((index, piece))
        if stats := stream.stats_so_far:  # The work was done, however the reply ends.
            job.metrics.add_progress(job.counted.get(index), stats)
            job.counted[index] = stats
        if not (stream.is_over or failure):
            return
        del job.unfinished[index]
        if not job.unfinished:  # The place is free before the client hears of it.
            self._jobs.remove(job)
        if job.is_cancelled:
            return
        try:
            if failure:
                raise failure
            result = stream.result
        except Exception as error:
            return job.abandon(as_api_error(error, self._paths), "error")
        job.metrics.generations.labels(result.finish_reason).inc()
        job.post((index, result))


def _shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down")
