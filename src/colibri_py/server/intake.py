"""Taking in requests' bodies: within a time, within a total, and only a few at work at once."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from time import monotonic
from typing import TypeVar

from starlette.requests import Request

from colibri_py.server.connections import connection_of
from colibri_py.server.errors import ApiError, client_left
from colibri_py.server.options import MEGABYTE, ServerOptions

T = TypeVar("T")

_ROOM_IN_BODIES = 2  # of the largest size
_FREE_BYTES = 32_000  # of each body need no room: the limit on connections bounds them
_QUICK_BYTES = 500_000  # Bodies up to this size have a thread that no larger one holds up.
_SLOWEST_BYTES_S = 10_000
# What is asked of a body that holds room for which another waits.
_CONTESTED_SILENCE_S, _CONTESTED_BYTES_S = 2.0, 1_000_000
_CHECK_S = 0.25


class Intake:
    """Parsing and tokenizing take many times a body's size, so two threads do all of it."""

    def __init__(self, options: ServerOptions) -> None:
        self._max_megabytes = options.max_body
        self._max_bytes = options.max_body * MEGABYTE
        self._timeout_s = options.client_timeout
        self._room = _Room(_ROOM_IN_BODIES * self._max_bytes)
        self._for_small = ThreadPoolExecutor(1, "colibri-small-bodies")
        self._for_large = ThreadPoolExecutor(1, "colibri-large-bodies")

    async def take(self, request: Request, prepare: Callable[[bytearray], T]) -> T:
        """What `prepare` makes of the body, in a thread."""
        claim = _Claim(self._most_bytes(request))
        body = bytearray()
        try:
            async with connection_of(request.scope).while_open():
                await self._read(request, body, claim)
                thread = self._for_small if len(body) <= _QUICK_BYTES else self._for_large
                return await asyncio.get_running_loop().run_in_executor(thread, prepare, body)
        finally:
            body.clear()  # An error's traceback would hold it until the next collection.
            self._room.release(claim)

    def _most_bytes(self, request: Request) -> int:
        if "transfer-encoding" in request.headers:  # which overrides any length
            return self._max_bytes
        return self._checked(int(request.headers.get("content-length", 0)))

    def _checked(self, size: int) -> int:
        if size > self._max_bytes:
            raise ApiError(413, f"the body is larger than the limit of {self._max_megabytes} MB")
        return size

    async def _read(self, request: Request, body: bytearray, claim: "_Claim") -> None:
        usual, contested = self._paces()
        has_more = True
        while has_more:
            if usual.is_behind:
                raise ApiError(408, "the body came too slowly: see --client-timeout")
            if claim.is_granted and self._room.is_wanted and contested.is_behind:
                raise _no_room()
            chunk, has_more = await _next_chunk(request)
            self._checked(len(body) + len(chunk))
            body += chunk
            usual.advance(len(chunk))
            contested.advance(len(chunk))
            if len(body) > _FREE_BYTES and not claim.is_granted:
                await self._room.wait_for(claim, self._timeout_s)
                usual, contested = self._paces()

    def _paces(self) -> tuple["_Pace", "_Pace"]:
        usual = _Pace(self._timeout_s, _SLOWEST_BYTES_S)
        return usual, _Pace(_CONTESTED_SILENCE_S, _CONTESTED_BYTES_S)


class _Pace:
    """Bytes buy time, though never more than `silence_s` ahead, so a trickle falls behind too."""

    def __init__(self, silence_s: float, bytes_s: float) -> None:
        self._silence_s = silence_s
        self._bytes_s = bytes_s
        self._due = monotonic() + silence_s

    @property
    def is_behind(self) -> bool:
        return monotonic() > self._due

    def advance(self, size: int) -> None:
        self._due = min(self._due + size / self._bytes_s, monotonic() + self._silence_s)


@dataclass(eq=False)
class _Claim:
    size: int
    granted: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_granted(self) -> bool:
        return self.granted.is_set()


class _Room:
    """Bytes for bodies. Each claims its whole size at once, so those that have room can finish."""

    def __init__(self, size: int) -> None:
        self._free = size
        self._waiting: list[_Claim] = []

    @property
    def is_wanted(self) -> bool:
        return bool(self._waiting)

    async def wait_for(self, claim: _Claim, timeout_s: float) -> None:
        # Small ones first, and otherwise the newest: the others may have stalled long ago.
        self._waiting = sorted([claim, *self._waiting], key=lambda each: each.size > _QUICK_BYTES)
        self._grant()
        try:
            async with asyncio.timeout(timeout_s):
                await claim.granted.wait()
        except TimeoutError:
            raise _no_room() from None

    def release(self, claim: _Claim) -> None:
        if claim.is_granted:
            self._free += claim.size
        elif claim in self._waiting:
            self._waiting.remove(claim)
        self._grant()

    def _grant(self) -> None:
        while self._waiting and self._waiting[0].size <= self._free:
            claim = self._waiting.pop(0)
            self._free -= claim.size
            claim.granted.set()


async def _next_chunk(request: Request) -> tuple[bytes, bool]:
    """What has come of the body within a moment, and whether more is to come."""
    try:
        async with asyncio.timeout(_CHECK_S):
            message = await request.receive()
    except TimeoutError:
        return b"", True
    if message["type"] == "http.disconnect":
        raise client_left()
    return message.get("body", b""), message.get("more_body", False)


def _no_room() -> ApiError:
    return ApiError(429, "too many large bodies are being sent at once")
