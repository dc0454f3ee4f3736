"""What to tell someone whose synthetic model is too large."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from colibri_py.errors import ComputeError
from colibri_py.memory.budget import Budget
from colibri_py.memory.planner import make_plan
from colibri_py.models.families import build
from colibri_py.options import Settings
from colibri_py.weights.sources.synthetic import Synthetic
from colibri_py.weights.sources.synthetic.source import RandomSource


def what_would_fit(model: Synthetic, settings: Settings, available: Budget) -> str:
    """A clause to end an error with, or nothing if no smaller model would help."""
    settings = replace(settings, chunk=1)

    def fits(layers: int, experts: int) -> bool:
        smaller = RandomSource(replace(model, layers=layers, experts=experts))
        try:
            make_plan(build(smaller), smaller, settings, available)
        except ComputeError:
            return False
        return True

    if fits(model.layers, model.experts):
        return ""
    fewest = model.top_k
    options = []
    if experts := _largest(range(fewest, model.experts), lambda n: fits(model.layers, n)):
        options.append(f"--experts {experts}")
    # Layer 0 is dense, so a model of that layer alone says little about a machine.
    elif fewest < model.experts and (
        layers := _largest(range(2, model.layers), lambda n: fits(n, fewest))
    ):
        options.append(f"--layers {layers} --experts {fewest}")
    if layers := _largest(range(2, model.layers), lambda n: fits(n, model.experts)):
        options.append(f"--layers {layers}")
    return f"; it would fit with {' or with '.join(options)}" if options else ""


def _largest(counts: range, fits: Callable[[int], bool]) -> int | None:
    fitting = bisect_left(counts, True, key=lambda count: not fits(count))
    return counts[fitting - 1] if fitting else None
