"""Running the server until a signal ends it."""

import asyncio
import socket

import uvicorn

from colibri_py.server.app import create_app
from colibri_py.server.metrics import Metrics
from colibri_py.server.options import ServerOptions
from colibri_py.server.served_model import ServedModel
from colibri_py.server.worker import Worker

_GRACE_S = 5  # for clients to take their last event, or to finish sending a body


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, worker: Worker) -> None:
        super().__init__(config)
        self._worker = worker

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn would wait for the replies under way, which can take hours.
        await asyncio.to_thread(self._worker.stop)
        await super().shutdown(sockets)


def run_server(model: ServedModel, listener: socket.socket, options: ServerOptions) -> None:
    """Serve until SIGTERM or SIGINT, which is raised again once every request has ended."""
    metrics = Metrics()
    worker = Worker(options.max_queue, metrics)
    config = uvicorn.Config(
        create_app(model, worker, metrics, options),
        lifespan="off",
        ws="none",
        log_level="warning",
        timeout_graceful_shutdown=_GRACE_S,
    )
    worker.start()
    try:
        _Server(config, worker).run([listener])
    finally:
        worker.stop()
