"""Which backend a model runs on."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol, TypeVar

from colibri_py import _native
from colibri_py.errors import ComputeError, DeviceError, InputError
from colibri_py.memory.budget import size_text
from colibri_py.memory.plan import Plan
from colibri_py.options import AUTOMATIC, PREFER_METAL, PREFERRED, WITHOUT_VULKAN, Settings
from colibri_py.runtime.backend import Backend, cpu_backend, gpu_backend
from colibri_py.runtime.machine import has_nvidia_driver
from colibri_py.runtime.vulkan import real_gpus
from colibri_py.selfcheck.compare import self_check
from colibri_py.weights.cache import cache_folder


class _Remarked(Protocol):
    remark: str  # why it runs where it does


Started = TypeVar("Started", bound=_Remarked)


class _Weights(Protocol):
    @property
    def formats(self) -> frozenset[_native.Format]: ...


Vet = Callable[[_Weights], None]  # raises DeviceError if the backend cannot be trusted with them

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
    preferred = PREFERRED.get(settings.backend)
    if not preferred and settings.backend not in AUTOMATIC:
        return start(open_gpu(settings), trust)

    refusals = []
    for name in [preferred] if preferred else automatic_backends(settings):
        try:
            candidates = _candidates(name, settings)
        except DeviceError as error:
            candidates = {}
            refusals.append(f"not on {name}: {error}")
        for called, candidate in candidates.items():
            try:
                started = _start_checked(open_gpu(candidate), start)
            except (ComputeError, InputError) as error:
                refusals.append(f"not on {called}: {error}")
            else:
                started.remark = "; ".join([started.remark, *refusals])
                return started
    remark = "; ".join(refusals) or "this build has no GPU backend"
    started = start(cpu_backend(exact=settings.exact, threads=settings.threads), trust)
    started.remark = remark
    # Only now, so that the GPU is not blamed for what the CPU refuses too
    if has_nvidia_driver() and (reason := _native.why_no_cuda()):
        _log.warning(_NO_CUDA, reason)
    elif preferred or settings.vram is not None or has_nvidia_driver():
        _log.warning("running on the CPU, %s", remark)
    return started


def automatic_backends(settings: Settings) -> list[str]:
    """Those to try when none is named, the best first."""
    names = _native.built_gpu_backends()
    return [name for name in names if name != "vulkan" or settings.backend != WITHOUT_VULKAN]


def open_gpu(settings: Settings) -> Backend:
    """The one that the settings name. Raises DeviceError saying why it cannot start."""
    if settings.backend != "vulkan":
        return gpu_backend(settings.backend, exact=settings.exact)
    pipelines = cache_folder(settings.cache_dir) / "pipelines"
    return gpu_backend("vulkan", exact=settings.exact, gpu=settings.gpu, pipelines=pipelines)


def trust(weights: _Weights) -> None:
    """The `Vet` for a backend that was named."""


def _candidates(name: str, settings: Settings) -> dict[str, Settings]:
    """Settings that name each GPU of a backend, the best first, by what to call it."""
    if name == "vulkan":
        return {
            f"vulkan {device.index} ({device.name})": replace(settings, gpu=device.index)
            for device in real_gpus()
        }
    if name == "metal" and settings.backend != PREFER_METAL and _native.metal_is_emulated():
        raise DeviceError("it is only emulated in this build")
    return {name: replace(settings, backend=name)}


def _start_checked(backend: Backend, start: Callable[[Backend, Vet], Started]) -> Started:
    remarks = []
    started = start(backend, lambda held: remarks.append(self_check(backend, held.formats)))
    started.remark = remarks[-1]
    return started


def refuse_small_card(plan: Plan, backend: Backend, settings: Settings) -> None:
    """`auto` passes over a card that would read its trunk from disk: the host may hold it all."""
    by_choice = settings.backend not in AUTOMATIC or settings.vram is not None
    if not by_choice and plan.disk_trunk_bytes and not backend.uses_host_memory:
        trunk = size_text(plan.trunk_bytes)
        raise ComputeError(f"the trunk of {trunk} does not fit on the card and beside it")
