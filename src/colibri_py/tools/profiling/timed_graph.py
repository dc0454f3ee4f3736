"""A forward pass in which every operation is a program of its own, and is timed."""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, cast

import numpy as np

from colibri_py import _native
from colibri_py.runtime.backend import Backend, Step
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.tensor import Tensor
from colibri_py.tools.profiling.limits import busy_seconds
from colibri_py.tools.profiling.work import Call, Work, label, work_of


class Timing(NamedTuple):
    label: str
    seconds: float
    work: Work | None  # None for what is no operation


class _Interceptor:
    """Stands in for a `Recording` that stays empty, and hands on every operation by its name."""

    def __init__(self, record: Callable[..., None]) -> None:
        self._record = record

    def __len__(self) -> int:
        return 0

    def __getattr__(self, name: str) -> Callable[..., None]:
        return partial(self._record, name)


class TimedGraph(Graph):
    """Each run of its program appends to `timings`."""

    def __init__(
        self, timings: list[Timing], backend: Backend, start: Tensor, **options: Any
    ) -> None:
        super().__init__(backend, start, **options)
        self.recording = cast(_native.Recording, _Interceptor(self._record_alone))
        self._timings = timings
        self._backend = backend

    def _record_alone(self, name: str, *arguments: Any) -> None:
        recording = _native.Recording()
        getattr(recording, name)(*arguments)
        run = self._backend.compile(recording)
        views = [each.unowned() if isinstance(each, Tensor) else each for each in arguments]
        backend, timings = self._backend, self._timings
        start, first_row = self._start, self._first_row

        def timed() -> None:
            position = backend.read(start, np.int32).item() + first_row
            work = work_of(Call(name, views, backend, position))
            timings.append(Timing(label(name, views), busy_seconds(backend, run), work))

        super()._call_python(timed)

    def _call_python(self, step: Step) -> None:
        """Such steps wait for streamed weights, and compute the experts that arrive late."""
        backend, timings = self._backend, self._timings

        def timed() -> None:
            started = perf_counter()
            step()
            backend.wait()
            timings.append(Timing("streaming", perf_counter() - started, None))

        super()._call_python(timed)
