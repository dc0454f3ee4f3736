"""What the user says of a machine, and what is assumed where they say nothing."""

from dataclasses import dataclass, replace
from typing import Literal

from colibri_py.errors import InputError
from colibri_py.options import Settings
from colibri_py.runtime.backend import Backend

Kind = Literal["cpu", "card", "mac", "integrated"]

# In GB/s: a desktop with two channels of DDR5, a common card on 16 lanes of PCIe 4, an NVMe drive
ASSUMED_SPEEDS = {"ram": 60.0, "vram": 800.0, "bus": 25.0, "drive": 6.0}
ASSUMED_MAC_SPEED = 300.0  # between a Pro and a Max

_USABLE_SHARE = 0.9  # of what is free, as for a run
_SYSTEM_GB, _MOST_SYSTEM_SHARE = 4, 0.25  # what is not free on an idle PC
_SMALL_MAC_GB = 32  # macOS lets the GPU keep 2/3 of this or less, and 3/4 of more
_BACKENDS: dict[Kind, str] = {"cpu": "cpu", "card": "cuda", "mac": "metal", "integrated": "vulkan"}


@dataclass(frozen=True)
class Given:
    """Sizes are what is installed, in GB. Speeds are in GB/s."""

    total_ram: float | None = None
    total_vram: float | None = None
    mac: bool = False
    ram_speed: float | None = None
    vram_speed: float | None = None
    bus_speed: float | None = None
    drive_speeds: tuple[float, ...] = ()

    @property
    def speeds(self) -> dict[str, float]:
        """By part. Drives that each hold a copy of the model add up."""
        speeds = self.ram_speed, self.vram_speed, self.bus_speed, sum(self.drive_speeds)
        return {part: speed for part, speed in zip(ASSUMED_SPEEDS, speeds, strict=True) if speed}


@dataclass(frozen=True)
class Machine:
    """One that is not here. `settings` has the budgets that a run would have there."""

    kind: Kind
    settings: Settings
    backend: str


def kind_of(backend: Backend) -> Kind:
    if not backend.uses_host_memory:
        return "card"
    return "cpu" if not backend.is_gpu else "mac" if backend.name == "metal" else "integrated"


def other_machine(given: Given, settings: Settings) -> Machine | None:
    """None if the plan is for this machine, though perhaps with a speed that is not its own."""
    has_ram = given.total_ram is not None or settings.ram is not None
    if not (given.total_ram or given.total_vram or given.mac or (has_ram and given.speeds)):
        return None
    if not has_ram:
        raise InputError("a machine that is not here needs its memory: give --total-ram")
    kind = _kind(given, settings)
    ram, vram = settings.ram, settings.vram
    for name, budget, total in ("ram", ram, given.total_ram), ("vram", vram, given.total_vram):
        if budget and total and budget > total:
            raise InputError(f"--{name} {budget:g} is more than --total-{name} {total:g}")
    if ram is None and given.total_ram:
        ram = _ram_budget(given.total_ram, kind)
    if vram is None and given.total_vram:
        vram = given.total_vram * _USABLE_SHARE
    backend = "vulkan" if settings.backend == "vulkan" else _BACKENDS[kind]
    return Machine(kind, replace(settings, backend="auto", gpu=None, ram=ram, vram=vram), backend)


def _kind(given: Given, settings: Settings) -> Kind:
    speaks_of_card = given.total_vram or given.vram_speed or given.bus_speed
    if given.mac or settings.backend == "metal":
        if settings.backend == "vulkan":
            raise InputError("a Mac runs Metal, so leave out --backend vulkan and --gpu")
        if speaks_of_card or settings.backend == "cuda":
            raise InputError(
                "a Mac's GPU shares its memory, so it has no card or bus: "
                "give only --total-ram and --ram-speed"
            )
        return "cpu" if settings.backend == "cpu" else "mac"
    if settings.backend == "cpu":
        if speaks_of_card:
            raise InputError("--backend cpu uses no card, so leave out the card's figures")
        return "cpu"
    if given.total_vram or settings.vram is not None:
        return "card"
    if speaks_of_card or settings.backend == "cuda":
        raise InputError("a card that is not here needs its memory: give --total-vram")
    return "integrated" if settings.backend == "vulkan" else "cpu"


def _ram_budget(total: float, kind: Kind) -> float:
    if kind == "mac":
        return total * (2 / 3 if total <= _SMALL_MAC_GB else 3 / 4)
    return (total - min(_SYSTEM_GB, total * _MOST_SYSTEM_SHARE)) * _USABLE_SHARE
