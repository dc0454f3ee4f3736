"""Running the server until a signal ends it."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from colibri_py.server.app import create_app
from colibri_py.server.connections import Connections, TrackRequests
from colibri_py.server.options import ServerOptions
from colibri_py.server.paths import PathHider
from colibri_py.server.request_log import LogRequests
from colibri_py.server.served_model import ServedModel
from colibri_py.server.worker import Worker

_GRACE_S = 5  # for clients to take their last event, or to finish sending a body
_HEADER_BYTES = 32 << 10


class _Server(uvicorn.Server):
    def __init__(
        self,
        config: uvicorn.Config,
        listener: socket.socket,
        worker: Worker,
        options: ServerOptions,
    ) -> None:
        super().__init__(config)
        self._listener = listener
        self._worker = worker
        self._connections = Connections(options, self._make_protocol)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        self._accepting = asyncio.create_task(self._connections.accept_from(self._listener))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn would wait for the replies under way, which can take hours.
        await asyncio.to_thread(self._worker.stop)
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        await super().shutdown([self._listener])

    def _make_protocol(self, state: dict[str, Any]) -> asyncio.Protocol:
        return H11Protocol(self.config, self.server_state, state)


def run_server(
    model: ServedModel,
    listener: socket.socket,
    options: ServerOptions,
    paths: PathHider,
    log: Callable[[str], None],
) -> None:
    """Serve until SIGTERM or SIGINT, which is raised again once every request has ended."""
    worker = Worker(options.max_queue, paths, options.parallel)
    config = uvicorn.Config(
        TrackRequests(LogRequests(create_app(model, worker, options, paths), log)),
        loop="asyncio",
        lifespan="off",
        ws="none",
        log_level="warning",
        h11_max_incomplete_event_size=_HEADER_BYTES,
        timeout_graceful_shutdown=_GRACE_S,
    )
    worker.start()
    try:
        _Server(config, listener, worker, options).run([])
    finally:
        worker.stop()
