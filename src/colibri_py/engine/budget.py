"""How much memory a model may take."""

from colibri_py.runtime.backend import Backend
from colibri_py.runtime.machine import default_threads, resident_memory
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


def plannable_memory(backend: Backend, settings: Settings) -> int:
    """The bytes for weights, cache, state and scratch. A `ram` above this machine's is believed."""
    if settings.ram is None or not backend.uses_host_memory:
        room = int(backend.free_memory() * _USABLE_SHARE)
    else:
        room = max(0, int(settings.ram * GB) - process_overhead(settings))
    # A GPU with little room can hold only a small model, whose scratch is small too.
    return room if backend.name == "cpu" else room - min(_GPU_SCRATCH, room // 4)


def size_text(size: float) -> str:
    return f"{size / GB:,.1f} GB" if size >= GB else f"{size / 1e6:,.1f} MB"
