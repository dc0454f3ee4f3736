"""A forward pass, recorded once and replayed."""

from collections.abc import Callable
from dataclasses import dataclass

from colibri_py.runtime.backend import Step


@dataclass(frozen=True)
class Program:
    """Runs of native operations, with Python between them only where it must decide something."""

    steps: tuple[Step, ...]

    def run(self, progress: Callable[[float], None] | None = None) -> None:
        for done, step in enumerate(self.steps, 1):
            step()
            if progress is not None:
                progress(done / len(self.steps))
