"""What an arm64 build compiles, as its CMake files have it."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
KERNELS = ROOT / "csrc/cpu/kernels"

_SETS = re.findall(r"add_cpu_kernels\((\w+) (.*)\)", (ROOT / "cmake/cpu_arm.cmake").read_text())
# The compiler's flags for each instruction set, plainest first.
FLAGS = {"portable": (), **{name: tuple(flags.split()) for name, flags in _SETS}}


class Unit(NamedTuple):
    source: Path
    instruction_set: str | None = None

    def __str__(self):
        name = str(self.source.relative_to(ROOT))
        return f"{name}-{self.instruction_set}" if self.instruction_set else name

    @property
    def options(self):
        name = self.instruction_set
        if name is None:
            return ()
        return (f"-DCOLIBRI_ISA={name}", f'-DCOLIBRI_ISA_NAME="{name}"', *FLAGS[name])


def units_in(*folders, instruction_set=None):
    paths = (path for folder in folders for path in sorted((ROOT / folder).iterdir()))
    return [Unit(path, instruction_set) for path in paths if path.suffix in (".cpp", ".mm")]


def cpu_units():
    """In the order to link them, since the first copy of an inline function is the one kept."""
    units = units_in("csrc/core", "csrc/cpu", "csrc/cpu/arm")
    for name in FLAGS:
        shared = [] if name == "portable" else [KERNELS / "neon"]
        units += units_in(KERNELS, KERNELS / name, *shared, instruction_set=name)
    return units
