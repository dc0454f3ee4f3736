"""The passes that have been recorded lately, by shape, all on the same scratch memory."""

import math
from contextlib import suppress

from colibri_py.runtime.backend import Backend
from colibri_py.runtime.forward import ForwardPass, PlacedNetwork
from colibri_py.runtime.hook import Hook
from colibri_py.runtime.scratch import Scratch, ScratchFullError
from colibri_py.runtime.shape import Shape

_MOST_RECORDINGS = 16


class Recordings:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._scratch = Scratch(backend)
        self._hook: Hook | None = None
        self._passes: dict[Shape, ForwardPass] = {}  # the latest used is last

    def __contains__(self, shape: Shape) -> bool:
        return shape in self._passes

    def __getitem__(self, shape: Shape) -> ForwardPass:
        return self._passes[shape]

    @property
    def scratch_bytes(self) -> int:
        return self._scratch.held_bytes

    def record(self, network: PlacedNetwork, shape: Shape, scratch_limit: float) -> ForwardPass:
        """The others are dropped if all together would need more scratch than the limit."""
        recorded = self._passes.pop(shape, None)
        if recorded is None:
            with suppress(ScratchFullError):
                recorded = self._record(network, shape, scratch_limit)
        if recorded is None:
            self.free_scratch()
            recorded = self._record(network, shape, math.inf)
        self._passes[shape] = recorded
        if len(self._passes) > _MOST_RECORDINGS:
            del self._passes[next(iter(self._passes))]
        return recorded

    def record_with(self, hook: Hook | None) -> None:
        self.clear()
        self._hook = hook

    def clear(self) -> None:
        """For when memory comes or goes that a table may point into: a GPU must have it listed."""
        self._passes.clear()

    def free_scratch(self) -> None:
        self.clear()
        self._scratch = Scratch(self._backend)

    def _record(self, network: PlacedNetwork, shape: Shape, scratch_limit: float) -> ForwardPass:
        self._scratch.start_recording(scratch_limit if self._scratch.held_bytes else math.inf)
        return ForwardPass(network, self._backend, self._scratch, shape, self._hook)
