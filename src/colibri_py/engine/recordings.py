"""The passes that have been recorded lately, by shape, on shared scratch memory."""

import math
from contextlib import suppress
from time import perf_counter

from colibri_py._native import ScratchFullError
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.forward import ForwardPass, PlacedNetwork
from colibri_py.runtime.hook import Hook
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.scratch import Scratch
from colibri_py.runtime.shape import Shape

_MOST_RECORDINGS = 32


class Recordings:
    """Each phase has its own scratch, so that a prompt of a new length leaves decoding alone.

    Attributes:
        latest: What `record` returned last, unless it has been dropped since.
        made: How many have been recorded. The last of them took `latest_s`.
    """

    def __init__(self, backend: Backend) -> None:
        self.latest: ForwardPass | None = None
        self.made = 0
        self.latest_s = 0.0
        self._backend = backend
        self._scratch = {phase: Scratch(backend) for phase in Phase}
        self._hook: Hook | None = None
        self._passes: dict[Shape, ForwardPass] = {}  # the latest used is last

    @property
    def scratch_bytes(self) -> int:
        return sum(scratch.held_bytes for scratch in self._scratch.values())

    def scratch_bytes_beside(self, phase: Phase) -> int:
        return self.scratch_bytes - self._scratch[phase].held_bytes

    def lengths_in(self, phase: Phase) -> set[tuple[int, ...]]:
        return {shape.lengths for shape in self._passes if shape.phase is phase}

    def record(self, network: PlacedNetwork, shape: Shape, scratch_limit: int) -> ForwardPass:
        """If the scratch would grow beyond the limit, the phase's other passes are dropped."""
        recorded = self._passes.pop(shape, None)
        if recorded is None:
            with suppress(ScratchFullError):
                recorded = self._record(network, shape, scratch_limit - self.scratch_bytes)
        if recorded is None:
            self.free(shape.phase)
            recorded = self._record(network, shape, math.inf)
        self._passes[shape] = self.latest = recorded
        if len(self._passes) > _MOST_RECORDINGS:
            del self._passes[next(iter(self._passes))]
        return recorded

    def record_with(self, hook: Hook | None) -> None:
        self.clear()
        self._hook = hook

    def clear(self) -> None:
        """For when memory comes or goes that a table may point into: a GPU must have it listed."""
        self.latest = None
        self._passes.clear()

    def shrink_to(self, size: int) -> None:
        for phase in Phase.PREFILL, Phase.VERIFY, Phase.DECODE:
            if self.scratch_bytes > size:
                self.free(phase)

    def free(self, phase: Phase) -> None:
        self.latest = None
        self._passes = {shape: each for shape, each in self._passes.items() if shape.phase != phase}
        self._scratch[phase] = Scratch(self._backend)

    def _record(self, network: PlacedNetwork, shape: Shape, room: float) -> ForwardPass:
        scratch = self._scratch[shape.phase]
        scratch.start_recording(room if scratch.held_bytes else math.inf)
        started = perf_counter()
        recorded = ForwardPass(network, self._backend, scratch, shape, self._hook)
        self.made, self.latest_s = self.made + 1, perf_counter() - started
        return recorded
