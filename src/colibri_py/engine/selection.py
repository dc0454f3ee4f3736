"""Which backend a model runs on."""

import logging
from collections.abc import Callable
from typing import Protocol, TypeVar

from colibri_py import _native
from colibri_py.errors import ComputeError, DeviceError, InputError
from colibri_py.memory.budget import size_text
from colibri_py.memory.plan import Plan
from colibri_py.options import PREFER_METAL, Settings
from colibri_py.runtime.backend import Backend, cpu_backend, gpu_backend
from colibri_py.runtime.machine import has_nvidia_driver
from colibri_py.selfcheck.compare import self_check


class _Remarked(Protocol):
    remark: str  # why it runs where it does


Started = TypeVar("Started", bound=_Remarked)

Vet = Callable[[Plan], None]  # raises DeviceError if the backend cannot be trusted with that plan

_NO_CUDA = (
    "running on the CPU, although this machine has an NVIDIA driver: colibri was built without "
    "CUDA, as %s. Install the CUDA toolkit 12 or later, and in the clone run "
    "`pip install -v . -C cmake.define.COLIBRI_CUDA=ON`. `--backend cpu` silences this"
)

_log = logging.getLogger(__name__)


def start_on_best_backend(settings: Settings, start: Callable[[Backend, Vet], Started]) -> Started:
    """`start` loads or plans the model, and raises if it does not fit or has unsupported shapes."""
    if settings.backend == "cpu":
        return start(cpu_backend(exact=settings.exact, threads=settings.threads), trust)
    if settings.backend not in ("auto", PREFER_METAL):
        return start(gpu_backend(settings.backend, exact=settings.exact), trust)

    asked_for_metal = settings.backend == PREFER_METAL
    refusals = []
    for name in ["metal"] if asked_for_metal else _native.built_gpu_backends():
        try:
            if name == "metal" and not asked_for_metal and _native.metal_is_emulated():
                raise DeviceError("it is only emulated in this build")
            return _start_checked(name, settings.exact, start)
        except (ComputeError, InputError) as error:
            refusals.append(f"not on {name}: {error}")
    remark = "; ".join(refusals) or "this build has no GPU backend"
    started = start(cpu_backend(exact=settings.exact, threads=settings.threads), trust)
    started.remark = remark
    # Only now, so that the GPU is not blamed for what the CPU refuses too
    if has_nvidia_driver() and (reason := _native.why_no_cuda()):
        _log.warning(_NO_CUDA, reason)
    elif asked_for_metal or settings.vram is not None or has_nvidia_driver():
        _log.warning("running on the CPU, %s", remark)
    return started


def trust(plan: Plan) -> None:
    """The `Vet` for a backend that was named."""


def _start_checked(name: str, exact: bool, start: Callable[[Backend, Vet], Started]) -> Started:
    backend, remarks = gpu_backend(name, exact=exact), []
    started = start(backend, lambda plan: remarks.append(self_check(backend, plan.formats)))
    started.remark = remarks[-1]
    return started


def refuse_small_card(plan: Plan, backend: Backend, settings: Settings) -> None:
    """`auto` passes over a card that would read its trunk from disk: the host may hold it all."""
    by_choice = settings.backend != "auto" or settings.vram is not None
    if not by_choice and plan.disk_trunk_bytes and not backend.uses_host_memory:
        trunk = size_text(plan.trunk_bytes)
        raise ComputeError(f"the trunk of {trunk} does not fit on the card and beside it")
