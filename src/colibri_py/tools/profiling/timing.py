"""A hook that makes every operation a program of its own, and times it."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

from colibri_py.runtime.backend import Backend, Step
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.hook import Hook
from colibri_py.runtime.tensor import Tensor
from colibri_py.runtime.timing import busy_seconds
from colibri_py.tools.profiling.work import Call, Work, label, work_of


class Timing(NamedTuple):
    label: str
    seconds: float
    work: Work | None  # None for what is no operation


class Timer(Hook):
    """Each run of a pass appends to `timings`."""

    def __init__(self, backend: Backend) -> None:
        self.timings: list[Timing] = []
        self._backend = backend

    def operation(self, g: Graph, name: str, arguments: Sequence[Any]) -> None:
        recording = g.new_recording()
        getattr(recording, name)(*arguments)
        run, position = self._backend.compile(recording), g.first_position()
        views = [each.unowned() if isinstance(each, Tensor) else each for each in arguments]

        def timed() -> None:
            work = work_of(Call(name, views, self._backend, position()))
            self.timings.append(Timing(label(name, views), busy_seconds(self._backend, run), work))

        g.pause(timed)

    def streaming(self, step: Step) -> Step:
        """Such steps also compute the experts that arrive late."""

        def timed() -> None:
            started = perf_counter()
            step()
            self._backend.wait()
            self.timings.append(Timing("streaming", perf_counter() - started, None))

        return timed
