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
from colibri_py.runtime.self_check import self_check


class _Remarked(Protocol):
    remark: str  # why it runs where it does


Started = TypeVar("Started", bound=_Remarked)

_log = logging.getLogger(__name__)


def start_on_best_backend(settings: Settings, start: Callable[[Backend], Started]) -> Started:
    """`start` loads or plans the model, and raises if it does not fit or has unsupported shapes."""
    if settings.backend == "cpu":
        return start(cpu_backend(exact=settings.exact, threads=settings.threads))
    if settings.backend not in ("auto", PREFER_METAL):
        return start(gpu_backend(settings.backend, exact=settings.exact))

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
    started = start(cpu_backend(exact=settings.exact, threads=settings.threads))
    started.remark = remark
    if asked_for_metal or settings.vram is not None:
        # Only now, so that the GPU is not blamed for what the CPU refuses too
        _log.warning("running on the CPU, %s", remark)
    return started


def _start_checked(name: str, exact: bool, start: Callable[[Backend], Started]) -> Started:
    backend = gpu_backend(name, exact=exact)
    check = self_check(backend, exact)
    if not check.passed:
        raise DeviceError(f"it failed its self-check, with an error of {check.worst_error:.1e}")
    started = start(backend)
    started.remark = "self-check passed with the same bits as the CPU"
    if not check.bits_equal:
        started.remark = f"self-check passed within {check.worst_error:.1e}, but not bit for bit"
    return started


def refuse_small_card(plan: Plan, backend: Backend, settings: Settings) -> None:
    """`auto` passes over a card that would read its trunk from disk: the host may hold it all."""
    by_choice = settings.backend != "auto" or settings.vram is not None
    if not by_choice and plan.disk_trunk_bytes and not backend.uses_host_memory:
        trunk = size_text(plan.trunk_bytes)
        raise ComputeError(f"the trunk of {trunk} does not fit on the card and beside it")
