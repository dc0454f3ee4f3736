"""Dask, as a cluster of ours needs it."""

import asyncio
import logging
from typing import Any, NamedTuple

import dask.config
from distributed import Scheduler, Worker
from distributed.core import ConnectionPool
from distributed.security import Security

from colibri_py.cluster.identity import Identity, difference
from colibri_py.errors import InputError

PATIENCE_S = 5  # for a connection, or for the answer to a ping


class Listed(NamedTuple):
    """A worker, as the scheduler knows it."""

    name: str  # new for each process
    address: str
    held: dict[int, frozenset[int]]  # ids, by the number of experts in a layer


def configure() -> None:
    """For a process that is a worker."""
    dask.config.set(
        {
            "distributed.worker.profile.enabled": False,  # it wakes 100 times a second
            "distributed.admin.tick.interval": "1s",  # in place of 50 more
            "distributed.scheduler.http.routes": [],
            "distributed.worker.http.routes": [],
        }
    )
    logging.getLogger("distributed").setLevel(logging.ERROR)


class QuietScheduler(Scheduler):
    def start_http_server(self, *arguments: Any, **options: Any) -> None:
        """Dask's own pages would be open to anyone, without credentials."""


class QuietWorker(Worker):
    start_http_server = QuietScheduler.start_http_server


async def connections(security: Security) -> ConnectionPool:
    arguments = security.get_connection_args("client")
    # To see whether a message deserves another thread takes longer than to pack ours.
    pool: ConnectionPool = await ConnectionPool(
        connection_args=arguments, timeout=PATIENCE_S, allow_offload=False
    )
    return pool


async def require_same(pool: ConnectionPool, address: str, ours: Identity) -> None:
    try:
        theirs = await pool(address).colibri_identity()
    except OSError as error:
        cause = error.__cause__ or error
        if "SSL" in repr(cause):
            raise InputError(f"the cluster at {address} has other credentials") from None
        raise InputError(
            f"no cluster answers at {address}: start one there with `colibri cluster start`, "
            "and give both machines the same credentials"
        ) from None
    if reason := difference(ours, theirs):
        raise InputError(f"the cluster at {address} refuses this model: {reason}")


async def workers(pool: ConnectionPool, scheduler: str) -> list[Listed]:
    """Raises OSError if the scheduler does not answer."""
    async with asyncio.timeout(PATIENCE_S):
        identity = await pool(scheduler).identity(n_workers=-1)
    return [
        Listed(worker["name"], address, {count: frozenset(ids) for count, ids in worker["held"]})
        for address, worker in identity["workers"].items()
    ]
