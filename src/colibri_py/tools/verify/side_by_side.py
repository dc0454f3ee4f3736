"""One table for several backends: a column for each, and a row for each operation and layer."""

from colibri_py.selfcheck.difference import Check
from colibri_py.tools.columns import columns
from colibri_py.tools.verify.model import ModelResult
from colibri_py.tools.verify.report import Report

_Column = dict[tuple[str, int], str]  # by a row's name and a number, since cases may share a name


def side_by_side(reports: list[Report]) -> list[str]:
    """A backend that broke down or diverged lacks some rows."""
    cells = [_column(report) for report in reports]
    rows = dict.fromkeys(row for column in sorted(cells, key=len, reverse=True) for row in column)
    header = ["Error against tolerance", *(report.label for report in reports)]
    body = ([row[0], *(column.get(row, "not run") for column in cells)] for row in rows)
    return columns([header, *body], "<" * len(header))


def telling_check(checks: list[Check]) -> Check:
    """The first that fails, or else the worst."""
    return next((check for check in checks if not check.passed), None) or max(
        checks, key=lambda check: (check.error, not check.bits_equal)
    )


def _column(report: Report) -> _Column:
    column = {
        (f"{arithmetic} {check.name}", number): _cell(check)
        for arithmetic, checks in report.kernels.items()
        for number, check in enumerate(checks)
    }
    if report.model:
        column |= {(name, 0): cell for name, cell in _model_cells(report.model).items()}
    return column


def _model_cells(model: ModelResult) -> dict[str, str]:
    layers: dict[str, list[Check]] = {}
    for check in model.checks:
        layers.setdefault(check.name.rpartition(".")[0] or check.name, []).append(check)
    cells = {}
    for layer, checks in layers.items():
        check = telling_check(checks)
        tensor = "" if check.bits_equal else check.name.removeprefix(layer).replace(".", " at ")
        cells[layer] = _cell(check) + tensor
    tokens = len(model.tokens)
    cells["routes flipped"] = str(model.flipped_routes)
    cells["same greedy tokens"] = f"{model.same_tokens} of {tokens}"
    if free := model.free_run:
        unjudged = f"maxAbs {free.max_abs:.1e}, not judged"
        cells["free-running logits"] = _cell(free.check) if free.check else unjudged
        cells["free-running tokens"] = f"{free.same_tokens} of {tokens}"
    return cells


def _cell(check: Check) -> str:
    if check.bits_equal and check.passed:
        return "equal"
    figures = f"{check.error:.1e} {'<=' if check.passed else '>'} {check.tolerance:.1e}"
    return figures if check.passed else f"FAIL {figures}"
