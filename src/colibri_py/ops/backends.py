"""The backends that operations run on. Each belongs to the process that made it."""

import os
from weakref import WeakSet

from colibri_py.ops.guards import operation
from colibri_py.runtime import backend as runtime
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.forks import never_free

_made: WeakSet[Backend] = WeakSet()
_inherited: set[Backend] = set()


@operation
def cpu_backend(
    *, exact: bool = False, threads: int | None = None, instruction_set: str | None = None
) -> Backend:
    """The CPU, by default on all its cores and with the best of `instruction_sets()`."""
    backend = runtime.cpu_backend(exact=exact, threads=threads, instruction_set=instruction_set)
    _made.add(backend)
    return backend


@operation
def gpu_backend(name: str, *, exact: bool = False) -> Backend:
    """The GPU through "metal" or "cuda". Raises DeviceError saying why it cannot start."""
    backend = runtime.gpu_backend(name, exact=exact)
    _made.add(backend)
    return backend


def is_inherited(backend: Backend) -> bool:
    return backend in _inherited


def _abandon_after_fork() -> None:
    for backend in _made:
        never_free(backend)
        _inherited.add(backend)


os.register_at_fork(after_in_child=_abandon_after_fork)
