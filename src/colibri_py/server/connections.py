"""Accepting connections, and dropping those that only take up room.

uvicorn accepts until no descriptor is left, and waits for a request's headers for ever. So the
connections are accepted here, and each is handed to uvicorn's protocol through a `Connection`.
"""

import asyncio
import json
import resource
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any, cast

import psutil
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from colibri_py.server.errors import ApiError, client_left
from colibri_py.server.options import ServerOptions

# Makes the protocol of one connection, whose requests get this as their scope's "state".
ProtocolFactory = Callable[[dict[str, Any]], asyncio.Protocol]

_MOST_CONNECTIONS = 256  # beside those that run and those in the queue
_MOST_BLOCKED = 8  # each holds a reply that its client does not read
_RESERVED_DESCRIPTORS = 32  # for the model's files and the state's
_BACKLOG = 2048
_READ_BYTES = 16 << 10  # asyncio's own 256 KiB would wait in every connection that is held back
_RETRY_S = 0.1


class Connections:
    """When there is no room for a new connection, the one that has been silent longest goes."""

    def __init__(self, options: ServerOptions, make_protocol: ProtocolFactory) -> None:
        self.timeout_s = options.client_timeout
        self.make_protocol = make_protocol
        self.read_buffer = memoryview(bytearray(_READ_BYTES))
        self.open: set[Connection] = set()
        self.blocked: dict[Connection, asyncio.TimerHandle] = {}  # the longest blocked first
        self._most = _MOST_CONNECTIONS + options.parallel + options.max_queue

    async def accept_from(self, listener: socket.socket) -> None:
        """Runs until it is cancelled."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError:  # the client gave up, or the whole machine is out of descriptors
                await asyncio.sleep(_RETRY_S)
                continue
            if len(self.open) < self._limit() or self._drop_idlest():
                with suppress(OSError):
                    await loop.connect_accepted_socket(lambda: Connection(self), client)
            else:
                _turn_away(client)
            await asyncio.sleep(0)  # A dropped connection closes, and a flood starves nobody.

    def _limit(self) -> int:
        allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if allowed == resource.RLIM_INFINITY:
            return self._most
        try:
            room = allowed - int(psutil.Process().num_fds()) + len(self.open)
        except OSError:  # Counting takes a descriptor too.
            return 0
        return min(self._most, room - min(_RESERVED_DESCRIPTORS, room // 2))

    def _drop_idlest(self) -> bool:
        idle = [each for each in self.open if not each.is_being_answered or each in self.blocked]
        if idle:
            min(idle, key=lambda connection: connection.heard_at).drop()
        return bool(idle)


class Connection(asyncio.BufferedProtocol):
    """Passes everything on, and limits the wait for headers and for a client to read."""

    def __init__(self, connections: Connections) -> None:
        self.heard_at = monotonic()
        self._connections = connections
        self._http = connections.make_protocol({"connection": self})
        self._requests: dict[object, bool] = {}  # those under way: whether each has come whole
        self._timer: asyncio.TimerHandle | None = None
        self._wait: asyncio.Timeout | None = None

    @property
    def is_being_answered(self) -> bool:
        return any(self._requests.values())

    def drop(self) -> None:
        self._transport.abort()
        self._forget()

    @asynccontextmanager
    async def while_open(self) -> AsyncIterator[None]:
        """End a wait when its client leaves, so that no more can wait than there are clients."""
        try:
            async with asyncio.timeout(None if self in self._connections.open else 0) as self._wait:
                yield
        except TimeoutError:
            raise client_left() from None
        finally:
            self._wait = None

    async def serve(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        request = object()

        async def note_and_receive() -> Message:
            message = await receive()
            if request in self._requests:  # A task that watches for the client to leave ends later.
                self._requests[request] = not message.get("more_body", False)
            return message

        self._requests[request] = False
        self._restart_timer()
        try:
            await app(scope, note_and_receive, send)
        finally:
            del self._requests[request]
            self.heard_at = monotonic()
            self._restart_timer()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connections.open.add(self)
        self._restart_timer()
        self._http.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        if self._wait and not self._wait.expired():
            self._wait.reschedule(0)
        self._http.connection_lost(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._connections.read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.heard_at = monotonic()
        self._http.data_received(bytes(self._connections.read_buffer[:nbytes]))

    def pause_writing(self) -> None:
        blocked = self._connections.blocked
        blocked[self] = self._drop_later()
        if len(blocked) > _MOST_BLOCKED:
            next(iter(blocked)).drop()
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._unblock()
        self._http.resume_writing()

    def _restart_timer(self) -> None:
        """It runs between requests. The reader of a body keeps a time limit of its own."""
        if self._timer:
            self._timer.cancel()
        is_waiting = self in self._connections.open and not self._requests
        self._timer = self._drop_later() if is_waiting else None

    def _drop_later(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self._connections.timeout_s, self.drop)

    def _unblock(self) -> None:
        if timer := self._connections.blocked.pop(self, None):
            timer.cancel()

    def _forget(self) -> None:
        self._connections.open.discard(self)
        self._unblock()
        self._restart_timer()


class TrackRequests:
    """ASGI middleware, which tells each connection of its requests."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await connection_of(scope).serve(self._app, scope, receive, send)


def connection_of(scope: Scope) -> Connection:
    return cast(Connection, scope["state"]["connection"])


def _turn_away(client: socket.socket) -> None:
    """The request is not parsed, so the error has the fields of both APIs."""
    error = ApiError(503, "the server has too many connections")
    body = json.dumps(error.for_anthropic() | error.for_openai())
    head = [
        "HTTP/1.1 503 Service Unavailable",
        "Connection: close",
        "Retry-After: 1",
        "Content-Type: application/json",
        f"Content-Length: {len(body)}",
    ]
    with client, suppress(OSError):
        client.send("\r\n".join([*head, "", body]).encode())
        client.recv(_READ_BYTES)  # Closing on unread bytes resets, which can discard the answer.
