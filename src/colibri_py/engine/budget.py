"""How much memory a model may take."""

from typing import NamedTuple

from colibri_py.runtime.backend import Backend
from colibri_py.runtime.machine import available_memory, default_threads, resident_memory
from colibri_py.settings import Settings

GB = 10**9
_USABLE_SHARE = 0.9  # of free memory: a cache that grows into memory pressure is slower than none
_GPU_SCRATCH = GB  # what a GPU backend takes for itself while it runs a large model
# What no plan sees: loading's temporary arrays, the kernels' working memory and Python's objects.
_WORKING_BYTES = 160_000_000
_THREAD_BYTES = 12_000_000  # a piece of a shard on its way in, and a panel of weights


def process_overhead(settings: Settings) -> int:
    """The bytes of a `ram` budget that are not the model's: taken already, or needed in passing."""
    threads = settings.threads or default_threads()
    return resident_memory() + _WORKING_BYTES + threads * _THREAD_BYTES


class Budget(NamedTuple):
    """The bytes for weights, cache, state and scratch."""

    own: int  # in the memory that the backend computes from
    host: int = 0  # behind a discrete card
    on_gpu: bool = False


def plannable_memory(backend: Backend, settings: Settings) -> Budget:
    """A `ram` or `vram` above this machine's is believed."""
    if not backend.uses_host_memory:
        return card_budget(settings, backend.free_memory())
    room = _host_room(settings, backend.free_memory())
    if backend.name == "cpu":
        return Budget(room)
    return Budget(_less_scratch(min(room, _asked(settings.vram, default=room))), on_gpu=True)


def card_budget(settings: Settings, free_on_card: int) -> Budget:
    card = _asked(settings.vram, default=int(free_on_card * _USABLE_SHARE))
    return Budget(_less_scratch(card), _host_room(settings, available_memory()), on_gpu=True)


def within_free_memory(budget: Budget, backend: Backend) -> Budget:
    """A budget allows memory, but cannot make it free."""
    free = backend.free_memory()
    own = free if backend.name == "cpu" else _less_scratch(free)
    return Budget(min(budget.own, own), min(budget.host, available_memory()), budget.on_gpu)


def least_vram(plannable: int) -> int:
    """The `vram` that leaves this much to plan with."""
    return plannable + min(_GPU_SCRATCH, plannable // 3 + 1)


def _asked(gigabytes: float | None, default: int) -> int:
    return default if gigabytes is None else int(gigabytes * GB)


def _host_room(settings: Settings, free: int) -> int:
    if settings.ram is None:
        return int(free * _USABLE_SHARE)
    return max(0, int(settings.ram * GB) - process_overhead(settings))


def _less_scratch(room: int) -> int:
    """A GPU with little room can hold only a small model, whose scratch is small too."""
    return room - min(_GPU_SCRATCH, room // 4)


def size_text(size: float) -> str:
    return f"{size / GB:,.1f} GB" if size >= GB else f"{size / 1e6:,.1f} MB"
