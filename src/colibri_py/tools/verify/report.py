"""What `colibri verify` found, as plain text to paste into a bug report, or as JSON."""

import math
import platform
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np

from colibri_py.selfcheck.difference import Check
from colibri_py.tools.columns import columns
from colibri_py.tools.verify.model import ModelResult


@dataclass
class Report:
    """Filled in as the checks run.

    Attributes:
        kernels: The checks for each kind of arithmetic.
        error: What ended the checks early.
    """

    backend: str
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


def as_json(report: Report) -> dict[str, Any]:
    first = report.first_divergence
    return {
        "passed": report.passed,
        "bits_equal": report.bits_equal,
        "first_divergence": first and first.name,
        "kernels_launched": sorted({name for check in report.checks for name in check.kernels}),
        **system(),
        **asdict(report, dict_factory=_without_infinities),
    }


def _without_infinities(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has none."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in fields
    }


def as_text(report: Report) -> str:
    facts = system() | {"backend": report.device, "reference": f"{report.reference}, exact"}
    if report.note:
        facts["note"] = report.note
    sections = [columns(facts.items(), "<<")]
    for arithmetic, checks in report.kernels.items():
        sections.append(_table(f"Kernels, {arithmetic}", checks))
    if report.model:
        sections.append(_model_lines(report.model))
    sections.append([_verdict(report)])
    return "\n\n".join("\n".join(lines) for lines in sections)


def _model_lines(model: ModelResult) -> list[str]:
    workload, tokens = model.workload, len(model.tokens)
    lines = [
        model.summary,
        f"{workload.prompt_tokens} prompt tokens, {workload.decode_steps} decode steps",
        *_table("Tensors, each at its worst layer", _telling_checks(model.checks)),
        f"Routes flipped: {model.flipped_routes}",
        f"Greedy tokens: {model.same_tokens} of {tokens} the same",
    ]
    if free := model.free_run:
        lines.append(
            f"Running free: logits maxAbs {free.max_abs:.2e}, MAE {free.mae:.2e}; "
            f"{free.same_tokens} of {tokens} greedy tokens the same"
            + ("" if free.check else " (not judged)")
        )
    return lines


def _telling_checks(checks: list[Check]) -> list[Check]:
    """For each kind of tensor, the first layer that fails, or else the worst."""
    kinds: dict[str, list[Check]] = {}
    for check in checks:
        kinds.setdefault(check.name.rpartition(".")[2], []).append(check)
    return [
        next((check for check in layers if not check.passed), None)
        or max(layers, key=lambda check: (check.error, not check.bits_equal))
        for layers in kinds.values()
    ]


def _table(title: str, checks: list[Check]) -> list[str]:
    header = [title, "maxAbs", "MAE", "error", "tolerance", "bits"]
    return columns([header, *map(_cells, checks)], "<>>>><<")


def _cells(check: Check) -> list[str]:
    numbers = (f"{value:.2e}" for value in (check.max_abs, check.mae, check.error, check.tolerance))
    bits = "equal" if check.bits_equal else "differ"
    return [check.name, *numbers, bits, "ok" if check.passed else "FAIL"]


def _verdict(report: Report) -> str:
    if first := report.first_divergence:
        failed = sum(not check.passed for check in report.checks)
        stopped = f"; then the checks stopped: {report.error}" if report.error else ""
        return (
            f"FAILED: {first.name} diverges first, at row {first.first_bad_row} "
            f"({failed} of {len(report.checks)} checks fail){stopped}"
        )
    if report.error:
        return f"FAILED: {report.error}"
    equal = sum(check.bits_equal for check in report.checks)
    return (
        f"PASSED on {report.device}: {len(report.checks)} checks within tolerance, "
        f"{equal} with equal bits"
    )
