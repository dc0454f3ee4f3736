"""The backends that operations run on. Each belongs to the process that made it."""

from colibri_py.errors import InputError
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
def gpu_backend(name: str, *, exact: bool = False, gpu: int | str | None = None) -> Backend:
    """The GPU through "metal", "cuda" or "vulkan". Raises DeviceError saying why it cannot start.

    `gpu` picks one of Vulkan's devices, by its number or by part of its name.
    """
    if gpu is not None and name != "vulkan":
        raise InputError(f"[gpu_backend] need the vulkan backend to pick a gpu, got {name!r}")
    return runtime.gpu_backend(name, exact=exact, gpu=gpu)
