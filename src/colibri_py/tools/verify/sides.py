"""Which backends are tested, and against which."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from colibri_py import _native
from colibri_py.engine.selection import automatic_backends, open_gpu
from colibri_py.errors import DeviceError
from colibri_py.options import AUTOMATIC, PREFERRED, Settings
from colibri_py.runtime import vulkan
from colibri_py.runtime.backend import Backend, cpu_backend

_LABELS = {"cpu": "CPU", "metal": "Metal", "cuda": "CUDA", "vulkan": "Vulkan"}


@dataclass(frozen=True)
class Side:
    """A backend under test. It is made anew each time, so that nothing of one run stays.

    Attributes:
        settings: They name the backend, and for Vulkan the device's number.
    """

    settings: Settings

    @property
    def name(self) -> str:
        return self.settings.backend

    @property
    def label(self) -> str:
        number = "" if self.settings.gpu is None else f" {self.settings.gpu}"
        return _LABELS[self.name] + number

    def start(self, *, exact: bool) -> Backend:
        if self.name == "cpu":
            return cpu_backend(exact=exact, threads=self.settings.threads)
        return open_gpu(replace(self.settings, exact=exact))


@dataclass(frozen=True)
class Sides:
    """All that one run compares.

    Attributes:
        note: Which GPUs were looked for and left out, and why.
    """

    tested: list[Side]
    note: str | None = None

    def reference(self) -> Backend:
        """All instruction sets have the same exact bits, so GPUs alone are held to the quickest."""
        instruction_set = "portable" if any(side.name == "cpu" for side in self.tested) else None
        threads = self.tested[0].settings.threads
        return cpu_backend(exact=True, threads=threads, instruction_set=instruction_set)


def choose_sides(settings: Settings, *, everything: bool = False) -> Sides:
    """There is no self-check, as a GPU that fails it is the one to look into.

    Args:
        everything: Also the CPU's best kernels, software Vulkan devices and emulated Metal.
    """
    common = Settings(threads=settings.threads, cache_dir=settings.cache_dir)

    def side(name: str, gpu: int | None = None) -> Side:
        return Side(replace(common, backend=name, gpu=gpu))

    if not everything and settings.backend not in AUTOMATIC:
        name = PREFERRED.get(settings.backend, settings.backend)
        return Sides([side(name, gpu) for gpu in _named_devices(name, settings.gpu)])
    tested, reasons = [side("cpu")] * everything, list[str]()
    for name in automatic_backends(common if everything else settings):
        for gpu in _present_devices(name, reasons, everything=everything):
            try:
                side(name, gpu).start(exact=True)
            except DeviceError as error:
                if name == "metal":  # every Mac has a GPU, so this is the finding
                    raise
                reasons.append(str(error))
            else:
                tested.append(side(name, gpu))
    if tested:
        return Sides(tested, f"left out: {'; '.join(reasons)}" if reasons else None)
    reason = "; ".join(reasons) or "this build has no GPU backend"
    note = f"no GPU to verify ({reason}): comparing the CPU's best kernels with its portable ones"
    return Sides([side("cpu")], note)


def _named_devices(name: str, gpu: int | str | None) -> list[int | None]:
    if name != "vulkan":
        return [None]
    best = vulkan.find_device(gpu)
    if gpu is not None or vulkan.is_software(best):
        return [best.index]
    return [device.index for device in vulkan.usable_devices() if not vulkan.is_software(device)]


def _present_devices(name: str, reasons: list[str], *, everything: bool) -> Iterator[int | None]:
    """Adds to `reasons` what it leaves out."""
    if name == "metal" and _native.metal_is_emulated() and not everything:
        reasons.append("Metal is emulated in this build, and needs --backend metal or --all")
    elif name != "vulkan":
        yield None
    else:
        try:
            devices = _native.vulkan_devices()
        except DeviceError as error:
            reasons.append(str(error))
            return
        if not devices:
            reasons.append("Vulkan finds no GPU")
        for device in devices:
            if device.unfit:
                reasons.append(vulkan.refusal(device))
            elif vulkan.is_software(device) and not everything:
                reasons.append(f"Vulkan's {device.name} is software, and needs --all")
            else:
                yield device.index
