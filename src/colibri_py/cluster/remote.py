"""The trunk's end of a cluster: where a pass hands a layer's experts over, and takes them back."""

import asyncio
import os
import threading
import weakref
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import uvloop
from distributed.security import Security

from colibri_py.cluster import wire
from colibri_py.cluster.credentials import security_from
from colibri_py.cluster.dispatch import Dispatcher, Job, lacking
from colibri_py.cluster.identity import Identity, identity_of
from colibri_py.cluster.members import Members
from colibri_py.cluster.messages import Holding
from colibri_py.errors import CheckpointError, ComputeError
from colibri_py.memory.plan import FIRST_TOKENS, Plan
from colibri_py.memory.planner import ASSURED_CONTEXT
from colibri_py.models.families import Architecture
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.moe_block import Elsewhere, SentBlock
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.tensor import Floats, Tensor
from colibri_py.weights.manifest import ExpertsEntry
from colibri_py.weights.share import holds_trunk
from colibri_py.weights.source import FileSource


class RemoteExperts:
    """The engine's `Cluster`, and then the `Owners` of all its layers."""

    shares_with_cpu = True

    _identity: Identity
    _layers: Sequence[ExpertsEntry]
    _source: FileSource
    _dispatcher: Dispatcher

    def __init__(self, address: str, credentials: Path) -> None:
        self._address, self._security = address, security_from(credentials)
        self._biases: dict[int, Floats] = {}  # by layer
        self._sent: tuple[Future[None], Floats] | None = None
        started: Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = Future()
        thread = threading.Thread(target=lambda: uvloop.run(_idle(started)), daemon=True)
        thread.start()
        self._loop, ending = started.result()
        self._finalizer = weakref.finalize(self, _end, self._loop, ending, thread, os.getpid())

    def take_experts(self, model: Architecture, source: FileSource) -> Architecture:
        if not holds_trunk(source.path):
            raise CheckpointError(f"{source.path} lacks share 1, which has the trunk")
        self._identity = identity_of(model, source)
        self._layers, self._source = model.manifest.experts, source
        self._start(self._require_every_share()).result()
        elsewhere = {
            entry: Elsewhere(self, layer, entry.parts(0).down.rows)
            for layer, entry in enumerate(self._layers)
        }
        return model._replace(manifest=replace(model.manifest, experts=[], elsewhere=elsewhere))

    def connect(self, plan: Plan, *, exact: bool) -> None:
        state = min(plan.state_bytes, plan.first_state_bytes * ASSURED_CONTEXT // FIRST_TOKENS)
        holding = Holding(plan.bits, exact, plan.scratch_bytes + state)
        place = self._address, self._security
        connecting = _connect(*place, self._identity, holding, self._layers, self._source)
        self._dispatcher = self._start(connecting).result()

    def send(self, backend: Backend, block: SentBlock) -> None:
        self.abandon()
        layer, kind = block.experts.layer, block.activation
        guesses = []
        if block.early_router:
            block.early_router.run()
            guesses = block.early_router.guesses(backend)
        if block.biases and layer not in self._biases:
            self._biases[layer] = backend.read(block.biases)
        ids = backend.read(block.routing.ids, np.int32).ravel().tolist()
        job = Job(
            layer,
            block.phase is Phase.PREFILL,
            block.steady,
            (kind.kind.value, kind.gate_cap, kind.up_cap),
            backend.read(block.x),
            ids,
            self._biases.get(layer),
            guesses,
            self.shares_with_cpu,
            np.empty((len(ids), block.experts.width), np.float32),
        )
        self._sent = self._start(self._dispatcher.compute(job)), job.outputs

    def receive(self, backend: Backend, outputs: Tensor) -> None:
        assert self._sent
        self._sent[0].result()
        backend.write(outputs, self._sent[1])
        self._sent = None

    def abandon(self) -> None:
        if self._sent:
            self._sent[0].cancel()
        self._sent = None

    def counters(self) -> dict[str, int]:
        return dict(self._dispatcher.counters)

    def close(self) -> None:
        self._finalizer()

    async def _require_every_share(self) -> None:
        """Before the trunk loads, which may take minutes."""
        async with await wire.connections(self._security) as pool:
            await wire.require_same(pool, self._address, self._identity)
            try:
                workers = await wire.workers(pool, self._address)
            except OSError:
                raise ComputeError(f"the cluster at {self._address} does not answer") from None
        for count in {entry.count for entry in self._layers}:
            if missing := sorted(set(range(count)).difference(*(w.held[count] for w in workers))):
                raise lacking(missing, _shards_of(self._layers, self._source, missing))

    def _start(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)


_watchers: set[asyncio.Task[None]] = set()  # A loop holds its tasks only weakly.


async def _connect(
    address: str,
    security: Security,
    identity: Identity,
    holding: Holding,
    layers: Sequence[ExpertsEntry],
    source: FileSource,
) -> Dispatcher:
    pool = await wire.connections(security)
    counts = [entry.count for entry in layers]
    members = Members(pool, address, identity, holding, counts)

    async def watch() -> None:
        async with pool:
            await members.watch()

    watcher = asyncio.create_task(watch())
    _watchers.add(watcher)
    watcher.add_done_callback(_watchers.discard)
    dispatcher = Dispatcher(members, counts, partial(_shards_of, layers, source))
    await dispatcher.require_all()
    return dispatcher


def _shards_of(layers: Sequence[ExpertsEntry], source: FileSource, experts: list[int]) -> list[str]:
    gates = ((each.parts(n).gate, each) for each in layers for n in experts if n < each.count)
    return sorted({source.find(*gate).codes.path.name for gate in gates})


async def _idle(started: Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]]) -> None:
    ending = asyncio.Event()
    started.set_result((asyncio.get_running_loop(), ending))
    await ending.wait()


def _end(
    loop: asyncio.AbstractEventLoop, ending: asyncio.Event, thread: threading.Thread, process: int
) -> None:
    if process == os.getpid():  # A forked child lacks the thread.
        loop.call_soon_threadsafe(ending.set)
        if thread is not threading.current_thread():
            thread.join(wire.PATIENCE_S)
