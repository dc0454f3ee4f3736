"""The CPU dressed up as a GPU that fails on cue."""

import math

from colibri_py import _native
from colibri_py.errors import DeviceError
from colibri_py.runtime.backend import Backend


class PretendGpu(Backend):
    """Once `runs_left` programs have run, the next one runs and then raises, as do all later."""

    def __init__(self, name="cuda", *, exact=True, free=10**11):
        super().__init__(name, _native.cpu_backend(1, exact, _native.instruction_sets()[0]))
        self.description = f"pretend {name}"
        self.runs_left = math.inf
        self._free = free

    def free_memory(self):
        return self._free

    def counters(self):
        return {"kernel_launches": 1}

    def compile(self, recording):
        step = super().compile(recording)

        def run():
            step()
            self.runs_left -= 1
            if self.runs_left < 0:
                raise DeviceError("it fell off the bus")

        return run
