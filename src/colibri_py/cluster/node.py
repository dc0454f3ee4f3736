"""The process on each machine: a worker of Dask's with a few calls of ours, and on the first also
the scheduler, which keeps the list of workers."""

import asyncio
import gc
import ipaddress
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple
from uuid import uuid4

from distributed.comm.addressing import unparse_host_port
from distributed.comm.core import Comm
from distributed.protocol.serialize import to_serialize

from colibri_py.cluster import wire
from colibri_py.cluster.credentials import security_from
from colibri_py.cluster.identity import held_by_count, identity_of
from colibri_py.cluster.messages import Call, Holding
from colibri_py.cluster.notice import announcing
from colibri_py.cluster.owner import Owner, open_owner
from colibri_py.errors import CheckpointError, ColibriError, ComputeError, InputError
from colibri_py.memory.budget import size_text
from colibri_py.models.families import build, family_of
from colibri_py.options import Settings
from colibri_py.weights.compared import CopyComparison
from colibri_py.weights.config import Config
from colibri_py.weights.share import holds_trunk
from colibri_py.weights.sources.opening import open_source

Reply = dict[str, Any]

_SILENT_PREPARING_S = 600  # A GPU's first start and a large cache report no progress.


class Place(NamedTuple):
    """Where a worker listens. Port 0 is any that is free."""

    host: str
    port: int


class Node:
    """`note` gets lines for whoever watches the machine."""

    def __init__(
        self, model: Path, settings: Settings, credentials: Path, note: Callable[[str], None]
    ) -> None:
        self._credentials, self._security = credentials, security_from(credentials)
        self._settings, self._note = settings, note
        family_of(Config.read(model))
        self._model, self._source = model, open_source(model, settings.shard_folders)
        architecture = build(self._source)
        self._layers = architecture.manifest.experts
        if not self._layers:
            raise InputError(f"{self._source.name} has no experts, which are what a cluster shares")
        folders = [self._source.path, *settings.shard_folders]
        CopyComparison(self._source.files, folders, settings.cache_dir).run(lambda fraction: None)
        # Read once, since a later `pull` may add experts in files other than those opened here.
        self._held = held_by_count(self._layers, self._source)
        self._identity = identity_of(architecture, self._source)
        self._name = uuid4().hex
        self._is_first = False
        self._is_ending = False
        self._prepares_until = 0.0  # when it will count as stuck
        self._opened: tuple[Holding, Owner, Reply] | None = None
        self._thread = ThreadPoolExecutor(1)  # The loop must stay free to answer pings.
        wire.configure()

    async def start(self, port: int, place: Place) -> None:
        """Begin a cluster, whose scheduler has this port, and work for it until it ends."""
        if not holds_trunk(self._model):
            raise CheckpointError(f"{self._model} lacks share 1, which the first machine needs")
        self._is_first, host = True, _own_address(place.host)
        scheduler = wire.QuietScheduler(
            host=host, port=port, protocol="tls", security=self._security, dashboard=False
        )
        scheduler.handlers["colibri_identity"] = lambda: self._identity
        async with AsyncExitStack() as stack:
            await _listen(stack, scheduler, Place(host, port))
            worker = await _listen(stack, self._worker(scheduler.address, place), place)
            cache_dir = self._settings.cache_dir
            with announcing(self._model, cache_dir, scheduler.address, self._credentials):
                self._note(f"the cluster is at {unparse_host_port(host, scheduler.port)}")
                await self._work(worker)

    async def join(self, first: Place, place: Place) -> None:
        there, here = _resolved(first.host), _own_address(place.host)
        if ipaddress.ip_address(here).is_loopback != ipaddress.ip_address(there).is_loopback:
            raise InputError(
                f"the cluster at {first.host} could not reach {place.host}: "
                "give --host this machine's address on the cluster's network"
            )
        address = f"tls://{unparse_host_port(there, first.port)}"
        async with await wire.connections(self._security) as pool:
            await wire.require_same(pool, address, self._identity)
        async with AsyncExitStack() as stack:
            worker = await _listen(stack, self._worker(address, place), place)
            self._note(f"joined the cluster as {worker.address}")
            await self._work(worker)
        raise ComputeError(f"the cluster at {address} has ended, or has lost sight of this machine")

    async def _work(self, worker: Any) -> None:
        try:
            await worker.finished()
        finally:
            self._is_ending = True

    def _on_progress(self, fraction: float) -> None:
        """The process waits for its thread, which may have an hour's quantizing ahead."""
        if self._is_ending:
            raise ComputeError("the worker was ended while it prepared its experts")
        self._prepares_until = monotonic() + _SILENT_PREPARING_S
        if fraction == 0:
            self._note("preparing this machine's experts, which is needed only once")

    def _worker(self, scheduler: str, place: Place) -> wire.QuietWorker:
        held = [[count, list(ids)] for count, ids in self._held.items()]
        worker = wire.QuietWorker(
            scheduler,
            host=_own_address(place.host),
            port=place.port,
            protocol="tls",
            security=self._security,
            name=self._name,
            nthreads=1,
            memory_limit=0,  # or Dask would pause a worker whose cache has filled
            startup_information={"held": lambda _: held},  # which the scheduler lists
        )
        worker.handlers |= {
            "colibri_open": self._open,
            "colibri_compute": self._compute,
            "colibri_is_preparing": self._is_preparing,
        }
        return worker

    async def _open(self, holding: Sequence[Any]) -> Reply:
        return await self._in_turn(lambda: self._holding_as(Holding(*holding))[1])

    async def _compute(
        self, comm: Comm, holding: Sequence[Any], name: str, call: Sequence[Any]
    ) -> Reply:
        comm.allow_offload = False  # as in `wire.connections`
        if name != self._name:  # An earlier process had this port, and maybe other weights.
            return {"error": "it was started again"}

        def work() -> Reply:
            owner, _ = self._holding_as(Holding(*holding))
            outputs = owner.compute(Call(*call)).data.cast("B")
            return {"outputs": to_serialize(outputs), "counts": owner.new_counts()}

        return await self._in_turn(work)

    def _is_preparing(self) -> bool:
        return monotonic() < self._prepares_until

    async def _in_turn(self, work: Callable[[], Reply]) -> Reply:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._attempt, work)

    def _attempt(self, work: Callable[[], Reply]) -> Reply:
        try:
            return work()
        except MemoryError:
            reason = "out of memory"
        except (ColibriError, OSError) as error:
            reason = str(error)
        except Exception as error:  # Whatever it was, another machine may do better.
            reason = repr(error)
        finally:
            self._prepares_until = 0
        self._opened = None
        self._note(f"error: {reason}")
        return {"error": reason}

    def _holding_as(self, holding: Holding) -> tuple[Owner, Reply]:
        """The cache stays warm from one command to the next, unless they want other bits."""
        opened = self._opened
        if opened is None or opened[0][:2] != holding[:2]:
            self._prepares_until = monotonic() + _SILENT_PREPARING_S
            opened = self._opened = None  # so that two caches are never held at once
            gc.collect()  # An error's traceback may still hold the last one.
            owner = open_owner(
                self._layers,
                [self._held[entry.count] for entry in self._layers],
                self._source,
                self._settings,
                holding,
                beside_trunk=self._is_first,
                progress=self._on_progress,
            )
            offer = {"pace": list(owner.measure()), "identity": self._identity}
            opened = self._opened = holding, owner, offer
            self._note(
                f"serving experts on {owner.backend.description}, "
                f"through a cache of {size_text(owner.cache_bytes)}"
            )
        return opened[1:]


async def _listen(stack: AsyncExitStack, server: Any, place: Place) -> Any:
    try:
        return await stack.enter_async_context(server)
    except RuntimeError as error:  # Dask wraps whatever went wrong
        cause = error.__cause__ or error
        raise InputError(f"cannot listen on {unparse_host_port(*place)}: {cause}") from None


def _resolved(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError):
        raise InputError(f"{host!r} is not a known name or an IPv4 address") from None


def _own_address(host: str) -> str:
    address = _resolved(host)
    if ipaddress.ip_address(address).is_unspecified:
        raise InputError(f"the others must be able to call --host, so it cannot be {host!r}")
    return address
