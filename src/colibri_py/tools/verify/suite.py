"""Which checks `colibri verify` runs, with a model and without."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile

from colibri_py.engine import load_engine
from colibri_py.errors import ComputeError
from colibri_py.options import Settings
from colibri_py.runtime.backend import Backend
from colibri_py.selfcheck.compare import compare_kernels
from colibri_py.selfcheck.tolerance import Tolerance
from colibri_py.tools.synthetic_k3 import kimi_k3_miniature
from colibri_py.tools.verify.model import RecordedModel, Workload
from colibri_py.tools.verify.report import Report
from colibri_py.tools.verify.sides import Side, Sides
from colibri_py.weights.loading import Progress, progress_within

# The decode steps cross into attention's second block of 128 positions.
_MODEL_WORKLOAD = Workload(prompt_tokens=104, decode_steps=32)
# Long contexts are left to the checks of the kernels.
_MINIATURE_WORKLOAD = Workload(prompt_tokens=17, decode_steps=8)
_KERNELS_SHARE = 0.5  # of the progress


def run_checks(
    folder: Path | None, settings: Settings, sides: Sides, progress: Progress, *, kernels: bool
) -> list[Report]:
    """A report for each side.

    Raises DeviceError if one cannot start. A later breakdown goes into its report, and the others
    go on.
    """
    reference, exact = sides.reference().description, settings.exact
    reports = {
        side: Report(
            side.name, side.label, side.start(exact=exact).description, reference, exact, sides.note
        )
        for side in sides.tested
    }
    progress(0)
    if kernels:
        share = _KERNELS_SHARE / len(reports)
        for turn, (side, report) in enumerate(reports.items()):
            checking = progress_within(progress, turn * share, share)
            with _noting_breakdown(report):
                _check_kernels(report, side, sides.reference(), checking)
        progress = progress_within(progress, _KERNELS_SHARE, 1 - _KERNELS_SHARE)
    if standing := {side: report for side, report in reports.items() if not report.error}:
        _check_model(folder, settings, sides.reference, standing, progress)
    return list(reports.values())


@contextmanager
def _noting_breakdown(*reports: Report) -> Iterator[None]:
    try:
        yield
    except ComputeError as error:
        for report in reports:
            report.error = str(error)


def _check_kernels(report: Report, side: Side, reference: Backend, progress: Progress) -> None:
    """Exact is checked in any case: it is what shows whether a GPU rounds as the CPU does."""
    kinds = [True] if report.exact else [True, False]
    for turn, exact in enumerate(kinds):
        tested = side.start(exact=exact)
        checks = report.kernels["exact" if exact else "fast"] = []
        tolerance = Tolerance.of(tested.name, exact=exact)
        checking = progress_within(progress, turn / len(kinds), 1 / len(kinds))
        for check in compare_kernels(tested, reference, tolerance, progress=checking):
            checks.append(check)  # one by one, so that a breakdown leaves those before it


def _check_model(
    folder: Path | None,
    settings: Settings,
    reference: Callable[[], Backend],
    reports: dict[Side, Report],
    progress: Progress,
) -> None:
    load = partial(load_engine, folder or kimi_k3_miniature())
    workload = _MODEL_WORKLOAD if folder else _MINIATURE_WORKLOAD
    run = 1 / (1 + 2 * len(reports))  # of the progress: the reference runs once, the others twice
    with TemporaryFile() as tape, _noting_breakdown(*reports.values()):
        recording = progress_within(progress, 0, run)
        model = RecordedModel(load, settings, reference(), workload, tape, recording)
        for turn, (side, report) in enumerate(reports.items()):
            comparing = progress_within(progress, (1 + 2 * turn) * run, 2 * run)
            with _noting_breakdown(report):
                report.model = model.compare(side.start(exact=settings.exact), comparing)
