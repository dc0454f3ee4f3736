"""What `colibri verify` found, as plain text to paste into a bug report."""

from colibri_py.selfcheck.difference import Check
from colibri_py.tools.columns import columns
from colibri_py.tools.verify.model import ModelResult
from colibri_py.tools.verify.report import Report, first_to_part, system
from colibri_py.tools.verify.side_by_side import side_by_side, telling_check


def as_text(reports: list[Report]) -> str:
    first, is_alone = reports[0], len(reports) == 1
    facts = system() | {"backend" if is_alone else each.label: each.device for each in reports}
    facts["reference"] = f"{first.reference}, exact"
    if first.note:
        facts["note"] = first.note
    sections = [columns(facts.items(), "<<")]
    sections += _in_detail(first) if is_alone else [side_by_side(reports)]
    sections.append([*_remarks(reports), _verdict(reports)])
    return "\n\n".join("\n".join(lines) for lines in sections)


def _in_detail(report: Report) -> list[list[str]]:
    tables = [_table(f"Kernels, {kind}", checks) for kind, checks in report.kernels.items()]
    return [*tables, _model_lines(report.model)] if report.model else tables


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
    return [telling_check(layers) for layers in kinds.values()]


def _table(title: str, checks: list[Check]) -> list[str]:
    header = [title, "maxAbs", "MAE", "error", "tolerance", "bits"]
    return columns([header, *map(_cells, checks)], "<>>>><<")


def _cells(check: Check) -> list[str]:
    numbers = (f"{value:.2e}" for value in (check.max_abs, check.mae, check.error, check.tolerance))
    bits = "equal" if check.bits_equal else "differ"
    return [check.name, *numbers, bits, "ok" if check.passed else "FAIL"]


def _remarks(reports: list[Report]) -> list[str]:
    """What the verdict leaves unsaid."""
    first, lines = first_to_part(reports), []
    for report in reports:
        if (check := report.first_other_bits) and check.passed:
            lines.append(f"{report.label} lacks the exact bits of the CPU, first at {check.name}")
        if report is not first and not report.passed:
            lines.append(f"{report.label} fails too: {_failure(report)}")
    return lines


def _verdict(reports: list[Report]) -> str:
    first, is_alone = first_to_part(reports), len(reports) == 1
    if first.passed:
        checks = [check for report in reports for check in report.checks]
        return (
            f"PASSED on {first.device if is_alone else _listed(reports)}: {len(checks)} checks "
            f"within tolerance, {sum(check.bits_equal for check in checks)} with equal bits"
        )
    if is_alone:
        return f"FAILED: {_failure(first)}"
    sound = [report for report in reports if report.parts_at > first.parts_at]
    others = f", {_listed(sound)}" if sound else ""
    return f"FAILED: {_failure(first)}; there {first.label} parts from the reference{others}"


def _failure(report: Report) -> str:
    first = report.first_divergence
    if first is None:
        return str(report.error)
    failed = sum(not check.passed for check in report.checks)
    launched = f", in {' or '.join(first.kernels)}" if first.kernels else ""
    stopped = f"; then the checks stopped: {report.error}" if report.error else ""
    return (
        f"{first.name} diverges first, at row {first.first_bad_row} "
        f"({failed} of {len(report.checks)} checks fail){launched}{stopped}"
    )


def _listed(reports: list[Report]) -> str:
    return ", ".join(report.label for report in reports)
