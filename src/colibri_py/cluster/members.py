"""The workers as the trunk sees them: who answers, and who owns what. It all runs on one loop."""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from time import monotonic
from typing import Any

from distributed.core import ConnectionPool

from colibri_py.cluster.assignment import Offer, Pace, assign
from colibri_py.cluster.identity import Identity, difference
from colibri_py.cluster.messages import Holding
from colibri_py.cluster.wire import PATIENCE_S, Listed, workers

LEAST_DEADLINE_S = 60  # for a call to a worker that answers pings
_PING_PERIOD_S = 1
_LOOK_PERIOD_S = 2  # for workers that have joined or come back
_RETURN_S = 10  # for a lost worker, whose thread may still be stuck in the call that lost it

_log = logging.getLogger(__name__)


class LostError(Exception):
    """A worker gave no answer, or one that says why it cannot work."""


@dataclass(eq=False)
class Member:
    """A `Listed` worker that has been admitted."""

    name: str
    address: str
    held: dict[int, frozenset[int]]
    pace: Pace


class Members:
    """The workers of one scheduler.

    Attributes:
        owners: By the number of experts in a layer, and by id. What nobody holds is left out.
        lost: By address, each with what became of it.
    """

    def __init__(
        self,
        pool: ConnectionPool,
        scheduler: str,
        identity: Identity,
        holding: Holding,
        counts: Iterable[int],
    ) -> None:
        self.owners: dict[int, dict[int, Member]] = {count: {} for count in counts}
        self.lost: dict[str, str] = {}
        self.has_scheduler = True  # when it was last asked
        self.present: dict[str, Member] = {}  # by name
        self._pool, self._scheduler, self._holding = pool, scheduler, holding
        self._identity = identity
        self._admitting: dict[str, asyncio.Task[None]] = {}
        self._met: set[str] = set()
        self._failed: set[str] = set()  # They would only fail again, until they are restarted.

    async def ask(self, address: str, handler: str, within_s: float, **arguments: Any) -> Any:
        """A slow worker answers pings while it works, and a stopped one does not."""
        worker = self._pool(address)
        answer = getattr(worker, handler)(holding=self._holding[:], **arguments)
        asked, since = asyncio.ensure_future(answer), monotonic()
        try:
            while not (await asyncio.wait([asked], timeout=_PING_PERIOD_S))[0]:
                async with asyncio.timeout(PATIENCE_S):
                    if await worker.colibri_is_preparing():  # which may take an hour
                        since = monotonic()
                if monotonic() - since > within_s:
                    raise TimeoutError
            return asked.result()
        except TimeoutError:
            raise LostError("does not answer") from None
        except OSError:
            raise LostError("cannot be reached") from None
        finally:
            asked.cancel()

    def check(self, name: str, reply: dict[str, Any]) -> dict[str, Any]:
        if "error" in reply:
            self._failed.add(name)
            raise LostError(f"failed: {reply['error']}")
        return reply

    def lose(self, member: Member, reason: LostError) -> None:
        if self.present.pop(member.name, None):
            self._note_loss(member.address, reason)
            self._assign(keeping=True)

    async def admit_all(self) -> None:
        await asyncio.gather(*map(asyncio.shield, await self._look()))

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_PERIOD_S)
            await self._look()

    async def _look(self) -> list[asyncio.Task[None]]:
        """Start to admit each worker that the scheduler lists."""
        try:
            listed = await workers(self._pool, self._scheduler)
        except OSError:
            self.has_scheduler = False
        else:
            self.has_scheduler = True
            for worker in listed:
                name, address, _ = worker
                if not any(name in each for each in (self.present, self._admitting, self._failed)):
                    for earlier in [one for one in self.present.values() if one.address == address]:
                        self.lose(earlier, LostError("was started again"))
                    self._admitting[name] = asyncio.create_task(self._admit(worker))
        return list(self._admitting.values())

    async def _admit(self, worker: Listed) -> None:
        name, address, _ = worker
        within_s = _RETURN_S if name in self._met else LEAST_DEADLINE_S
        try:
            offer = self.check(name, await self.ask(address, "colibri_open", within_s))
            # The cluster may have been started again, with another model, under a loaded trunk.
            if unlike := difference(self._identity, offer["identity"]):
                self._failed.add(name)
                raise LostError(f"is refused: {unlike}")
        except LostError as reason:
            self._note_loss(address, reason)
        else:
            self.present[name] = Member(*worker, Pace(*offer["pace"]))
            self._met.add(name)
            self.lost.pop(address, None)
            self._assign(keeping=False)
        finally:
            del self._admitting[name]

    def _note_loss(self, address: str, reason: LostError) -> None:
        if address not in self.lost:
            _log.warning("the worker at %s %s", address, reason)
        self.lost[address] = str(reason)

    def _assign(self, *, keeping: bool) -> None:
        # In a fixed order, so that the next command finds each expert in the same cache.
        members = [self.present[name] for name in sorted(self.present)]
        for count, owners in self.owners.items():
            offers = {member: Offer(member.held[count], member.pace) for member in members}
            self.owners[count] = assign(count, offers, owners if keeping else {})
