"""How much memory a model may take."""

import sys
from bisect import bisect_left
from typing import NamedTuple

from colibri_py.memory.asked import Asked
from colibri_py.memory.claims import pending_claims
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.machine import (
    available_memory,
    default_threads,
    resident_memory,
    total_memory,
)

GB = 10**9
_USABLE_SHARE = 0.9  # of free memory: a cache that grows into memory pressure is slower than none
# What no plan sees on a GPU: the ends of slabs, tables and the driver's rounding. It is this much
# and a share of the room, within a quarter of a small room and within the last size.
_GPU_MARGIN = 48_000_000
_GPU_MARGIN_DIVISOR = 64
_MOST_GPU_MARGIN = GB
# What no plan sees: loading's temporary arrays, the kernels' working memory and Python's objects.
_WORKING_BYTES = 160_000_000
_THREAD_BYTES = 12_000_000  # a piece of a shard on its way in, and a panel of weights
# What the default bits reckon with. A Mac's GPU may take about three quarters of its memory.
_NOMINAL_SHARE = 0.7
_NOMINAL_OVERHEAD = 400_000_000
_KEPT_FOR_MACOS = 8 * GB  # Wired memory cannot be swapped, and a Mac freezes without any other.
_LEAST_WIRED_GAIN = GB


def nominal_memory(asked: Asked) -> int:
    """The bytes that the default bits are chosen for. They do not follow what is free just now."""
    room = _in_bytes(asked.ram, default=int(total_memory() * _NOMINAL_SHARE)) - _NOMINAL_OVERHEAD
    return room if asked.vram is None else min(room, _less_margin(int(asked.vram * GB)))


def process_overhead(asked: Asked) -> int:
    """The bytes of a `ram` budget that are not the model's: taken already, or needed in passing."""
    threads = asked.threads or default_threads()
    return resident_memory() + _WORKING_BYTES + threads * _THREAD_BYTES + asked.reserved_bytes


class Budget(NamedTuple):
    """The bytes for weights, cache, state and scratch."""

    own: int  # in the memory that the backend computes from
    host: int = 0  # behind a discrete card
    on_gpu: bool = False
    largest_buffer: int = sys.maxsize  # that the backend can allocate
    drafting: int = 0  # what a draft model has taken of `own` already


def plannable_memory(backend: Backend, asked: Asked) -> Budget:
    """A `ram` or `vram` above this machine's is believed."""
    if not backend.uses_host_memory:
        budget = card_budget(asked, backend.free_memory())
        return budget._replace(largest_buffer=backend.largest_buffer)
    if not backend.is_gpu:
        return Budget(_host_room(asked, _unclaimed(backend.free_memory())))
    room = _unified_room(asked)
    if asked.ram is None or asked.ram * GB <= total_memory():
        room = min(room, _unclaimed(backend.gpu_room()))
    return Budget(_less_margin(room), on_gpu=True, largest_buffer=backend.largest_buffer)


def wired_limit_advice(backend: Backend, asked: Asked) -> tuple[int, int] | None:
    """On a Mac: a higher `iogpu.wired_limit_mb` that is safe, and the bytes that it would add."""
    if backend.name != "metal":
        return None
    safe = min(_unified_room(asked), total_memory() - _KEPT_FOR_MACOS)
    gain = _less_margin(safe) - plannable_memory(backend, asked).own
    return (safe >> 20, gain) if gain >= _LEAST_WIRED_GAIN else None


def _unified_room(asked: Asked) -> int:
    room = _host_room(asked, _unclaimed(available_memory()))
    return min(room, _in_bytes(asked.vram, default=room))


def card_budget(asked: Asked, free_on_card: int) -> Budget:
    card = _in_bytes(asked.vram, default=int(free_on_card * _USABLE_SHARE))
    return Budget(
        _less_margin(card), _host_room(asked, _unclaimed(available_memory())), on_gpu=True
    )


def within_free_memory(budget: Budget, backend: Backend) -> Budget:
    """A budget allows memory, but cannot make it free."""
    host = min(budget.host, _unclaimed(available_memory()))
    return budget._replace(own=min(budget.own, unclaimed_memory(backend)), host=host)


def unclaimed_memory(backend: Backend) -> int:
    """What is free for a backend just now, and promised to no model."""
    free = _unclaimed(backend.free_memory()) if backend.uses_host_memory else backend.free_memory()
    return _less_margin(free) if backend.is_gpu else free


def least_vram(plannable: int) -> int:
    """The `vram` that leaves this much to plan with."""
    return bisect_left(range(2 * plannable + 1), plannable, key=_less_margin)


def _unclaimed(free: int) -> int:
    return max(0, free - sum(pending_claims().values()))


def _in_bytes(gigabytes: float | None, default: int) -> int:
    return default if gigabytes is None else int(gigabytes * GB)


def _host_room(asked: Asked, free: int) -> int:
    if asked.ram is None:
        return max(0, int(free * _USABLE_SHARE) - asked.reserved_bytes)
    return max(0, int(asked.ram * GB) - process_overhead(asked))


def _less_margin(room: int) -> int:
    return room - min(_GPU_MARGIN + room // _GPU_MARGIN_DIVISOR, room // 4, _MOST_GPU_MARGIN)


def size_text(size: float) -> str:
    return f"{size / GB:,.1f} GB" if size >= GB else f"{size / 1e6:,.1f} MB"
