"""The CPU dressed up as a GPU that fails on cue."""

import math

import numpy as np

from colibri_py import _native
from colibri_py.errors import DeviceError
from colibri_py.runtime.backend import Backend


class PretendGpu(Backend):
    """Once `runs_left` programs have run, the next one runs and then raises, as do all later."""

    def __init__(self, name="cuda", *, exact=True, free=10**11):
        native = _native.cpu_backend(1, exact, _native.instruction_sets()[0])
        super().__init__(name, native, exact=exact)
        self.description = f"pretend {name}"
        self.runs_left = math.inf
        self._free = free

    def free_memory(self):
        return self._free

    def gpu_room(self):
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


class PretendCard(PretendGpu):
    """Has memory of its own. An upload spoils its target at once, and fills it only at `join`."""

    def __init__(self, name="cuda", **arguments):
        super().__init__(name, **arguments)
        self.uses_host_memory = False

    def pinned_buffer(self, size):
        return self._native.allocate(size)

    def uploader(self):
        return _LateUploader(self._native)


class _LateUploader:
    def __init__(self, native):
        self._native = native
        self._copies = []
        self.targets = set()  # which a real one keeps alive too

    def start(self, source, source_offset, target, target_offset, size):
        self._native.write(target, target_offset, np.full(size, 0xFF, np.uint8))
        self.targets.add(target)
        self._copies.append((source, source_offset, target, target_offset, size))

    def join(self):
        for source, source_offset, target, target_offset, size in self._copies:
            copied = np.empty(size, np.uint8)
            self._native.read(source, source_offset, copied)
            self._native.write(target, target_offset, copied)
        self._copies.clear()
