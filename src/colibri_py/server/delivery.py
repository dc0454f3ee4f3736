"""Sending a reply while it is generated, for as long as its client stays."""

import asyncio
from collections.abc import AsyncIterator

from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from colibri_py.generate.result import Result
from colibri_py.server.errors import ApiError, client_left
from colibri_py.server.metrics import Metrics
from colibri_py.server.reply import Replies
from colibri_py.server.worker import Event, Job, Worker

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Delivery(Response):
    """Queues the reply's job when it is sent, so that no job outlives its connection."""

    def __init__(
        self, reply: Replies, worker: Worker, metrics: Metrics, keep_alive_s: float
    ) -> None:
        super().__init__()
        self._reply = reply
        self._worker = worker
        self._keep_alive_s = keep_alive_s
        self._job = Job(reply.streams, metrics, wants_pieces=reply.streamed)
        self._results: dict[int, Result] = {}
        self._error: ApiError | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._worker.submit(self._job)
        except ApiError as error:
            await error.response(HTTPConnection(scope))(scope, receive, send)
            return
        watcher = asyncio.create_task(self._cancel_when_client_leaves(receive))
        try:
            if self._reply.streamed:
                events = StreamingResponse(
                    self._events(), headers=_STREAM_HEADERS, media_type="text/event-stream"
                )
                await events.stream_response(send)
            else:
                response = await self._whole(HTTPConnection(scope))
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._cancel()
            # For the log of requests.
            stats = [stream.stats_so_far for stream in self._reply.streams]
            scope["state"].update(stats=list(filter(None, stats)), outcome=self._outcome())

    async def _cancel_when_client_leaves(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._cancel()

    def _cancel(self) -> None:
        self._worker.cancel(self._job, client_left())

    async def _whole(self, request: HTTPConnection) -> Response:
        while not self._is_complete:
            self._note(await self._job.events.get())
            if self._error:
                return self._error.response(request)
        results = [self._results[index] for index in sorted(self._results)]
        return JSONResponse(self._reply.body(results))

    async def _events(self) -> AsyncIterator[str]:
        yield "".join(self._reply.opening())
        while not self._is_complete:
            match await self._next_event():
                case None:
                    yield self._reply.keep_alive()
                case index, news:
                    yield "".join(self._reply.events(index, news))
                case ApiError() as error:
                    yield self._reply.failure(error)
                    return

    async def _next_event(self) -> Event | None:
        await asyncio.sleep(0)  # With a backlog nothing else here yields to other connections.
        try:
            async with asyncio.timeout(self._keep_alive_s):
                return self._note(await self._job.events.get())
        except TimeoutError:
            return None

    def _note(self, event: Event) -> Event:
        match event:
            case ApiError():
                self._error = event
            case index, Result() as result:
                self._results[index] = result
        return event

    @property
    def _is_complete(self) -> bool:
        return len(self._results) == len(self._reply.streams)

    def _outcome(self) -> str:
        """Of several streams, the reason of the last to finish."""
        if self._is_complete:
            return list(self._results.values())[-1].finish_reason
        return "error" if self._error and not self._error.is_cancellation else "cancelled"
