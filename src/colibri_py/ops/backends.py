"""The backends that operations run on. Each belongs to the process that made it."""

from colibri_py.ops.guards import operation
from colibri_py.runtime import backend as runtime
from colibri_py.runtime.backend import Backend


@operation
def cpu_backend(
    *, exact: bool = False, threads: int | None = None, instruction_set: str | None = None
) -> Backend:
    """The CPU, by default on all its cores and with the best of `instruction_sets()`."""
    return runtime.cpu_backend(exact=exact, threads=threads, instruction_set=instruction_set)


@operation
def gpu_backend(name: str, *, exact: bool = False) -> Backend:
    """The GPU through "metal" or "cuda". Raises DeviceError saying why it cannot start."""
    return runtime.gpu_backend(name, exact=exact)
