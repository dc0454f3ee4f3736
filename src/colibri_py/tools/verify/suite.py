"""Which checks `colibri verify` runs, with a model and without."""

from functools import partial
from pathlib import Path

from colibri_py.engine import load_engine
from colibri_py.errors import ComputeError
from colibri_py.options import Settings
from colibri_py.selfcheck.compare import compare_kernels
from colibri_py.selfcheck.tolerance import Tolerance
from colibri_py.tools.synthetic_k3 import kimi_k3_miniature
from colibri_py.tools.verify.model import Workload, compare_model
from colibri_py.tools.verify.report import Report
from colibri_py.tools.verify.sides import Sides
from colibri_py.weights.loading import Progress

# The decode steps cross into attention's second block of 128 positions.
_MODEL_WORKLOAD = Workload(prompt_tokens=104, decode_steps=32)
# Long contexts are left to the checks of the kernels.
_MINIATURE_WORKLOAD = Workload(prompt_tokens=17, decode_steps=8)


def run_checks(
    folder: Path | None, settings: Settings, sides: Sides, progress: Progress, *, kernels: bool
) -> Report:
    """Raises DeviceError if the backend cannot start. A later breakdown goes into the report."""
    device = sides.tested(exact=settings.exact).description
    report = Report(sides.name, device, sides.reference().description, settings.exact, sides.note)
    progress(0)
    try:
        if kernels:
            _check_kernels(report, sides)
        load = partial(load_engine, folder or kimi_k3_miniature())
        workload = _MODEL_WORKLOAD if folder else _MINIATURE_WORKLOAD
        report.model = compare_model(load, settings, sides, workload, progress)
    except ComputeError as error:
        report.error = str(error)
    return report


def _check_kernels(report: Report, sides: Sides) -> None:
    """Exact is checked in any case: it is what shows whether a GPU rounds as the CPU does."""
    for exact in (True,) if report.exact else (True, False):
        tested = sides.tested(exact=exact)
        checks = report.kernels["exact" if exact else "fast"] = []
        tolerance = Tolerance.of(tested.name, exact=exact)
        for check in compare_kernels(tested, sides.reference(), tolerance):
            checks.append(check)  # one by one, so that a breakdown leaves those before it
