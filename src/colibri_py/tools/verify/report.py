"""What `colibri verify` found on each backend, and that as JSON."""

import math
import platform
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np

from colibri_py.selfcheck.difference import Check
from colibri_py.tools.verify.model import ModelResult


@dataclass
class Report:
    """Filled in as the checks run.

    Attributes:
        label: A short name, which tells Vulkan's devices apart.
        kernels: The checks for each kind of arithmetic.
        error: What ended the checks early.
    """

    backend: str
    label: str
    device: str
    reference: str
    exact: bool
    note: str | None
    kernels: dict[str, list[Check]] = field(default_factory=dict)
    model: ModelResult | None = None
    error: str | None = None

    @property
    def checks(self) -> list[Check]:
        checks = [check for group in self.kernels.values() for check in group]
        if self.model:
            checks += self.model.checks
            if self.model.free_run and self.model.free_run.check:
                checks.append(self.model.free_run.check)
        return checks

    @property
    def first_divergence(self) -> Check | None:
        return next((check for check in self.checks if not check.passed), None)

    @property
    def first_other_bits(self) -> Check | None:
        """In exact arithmetic, where the CPU's bits are expected."""
        checks = self.checks if self.exact else self.kernels.get("exact", [])
        return next((check for check in checks if not check.bits_equal), None)

    @property
    def parts_at(self) -> float:
        """How many checks pass before one fails or they stop. All backends take the same order."""
        failing = (place for place, check in enumerate(self.checks) if not check.passed)
        return next(failing, len(self.checks) if self.error else math.inf)

    @property
    def passed(self) -> bool:
        return self.error is None and self.first_divergence is None

    @property
    def bits_equal(self) -> bool:
        return self.error is None and all(check.bits_equal for check in self.checks)


def system() -> dict[str, str]:
    try:
        colibri = version("colibri-py")
    except PackageNotFoundError:
        colibri = "not installed"
    return {
        "colibri": colibri,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "os": platform.platform(),
    }


def first_to_part(reports: list[Report]) -> Report:
    """Or simply the first, if all pass."""
    return min(reports, key=lambda report: report.parts_at)


def as_json(
    reports: list[Report], more: Callable[[Report], dict[str, Any]] = lambda _: {}
) -> dict[str, Any]:
    """The keys of the backend that parts first, with `more` of them, and the rest in "others"."""
    first = first_to_part(reports)
    return {
        **_keys_of(first),
        **more(first),
        **system(),
        "bits_equal": all(report.bits_equal for report in reports),
        "others": [_keys_of(report) | more(report) for report in reports if report is not first],
    }


def _keys_of(report: Report) -> dict[str, Any]:
    first, other_bits = report.first_divergence, report.first_other_bits
    return {
        "passed": report.passed,
        "bits_equal": report.bits_equal,
        "first_divergence": first and first.name,
        "first_other_bits": other_bits and other_bits.name,
        "kernels_launched": sorted({name for check in report.checks for name in check.kernels}),
        **asdict(report, dict_factory=_without_infinities),
    }


def _without_infinities(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has none."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in fields
    }
