"""Runs the cases on two backends."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace

from colibri_py._native import Format
from colibri_py.errors import ComputeError, DeviceError
from colibri_py.runtime.backend import Backend, cpu_backend
from colibri_py.selfcheck.cases import Case, cases
from colibri_py.selfcheck.difference import Check, Difference
from colibri_py.selfcheck.tolerance import Tolerance

_KERNEL_PREFIX = "cb_"
_OTHER_BITS = (
    "exact arithmetic on %s does not have the CPU's bits, first at %s: `--backend cpu` has them"
)

_log = logging.getLogger(__name__)


def compare_kernels(
    tested: Backend,
    reference: Backend,
    tolerance: Tolerance,
    formats: Collection[Format] = tuple(Format),
    progress: Callable[[float], None] = lambda fraction: None,
) -> Iterator[Check]:
    listed = list(cases(tolerance, formats))
    if tested.name == "vulkan":
        _rehearse(listed, tested)
    for done, case in enumerate(listed):
        progress(done / len(listed))
        before = tested.counters()
        actual, expected = case.run(backend=tested), case.run(backend=reference)
        if not isinstance(expected, tuple):
            actual, expected = (actual,), (expected,)
        results = []
        for pair in zip(actual, expected, strict=True):
            difference = Difference(case.name, case.tolerance)
            difference.add(*pair)
            results.append(difference.check())
        worst = max(results, key=lambda each: (not each.passed, each.error, not each.bits_equal))
        spent = {name: n - before.get(name, 0) for name, n in tested.counters().items()}
        kernels = tuple(name for name, n in spent.items() if n and name.startswith(_KERNEL_PREFIX))
        seconds = spent["gpu_busy_ns"] / 1e9 if "gpu_busy_ns" in spent else None
        yield replace(worst, kernels=kernels, seconds=seconds)


def _rehearse(listed: list[Case], tested: Backend) -> None:
    """A driver may take seconds over a kernel, so it must be given many at once.

    Nothing is launched or raised, so a kernel that breaks down still does so in its own case.
    """
    rehearsal = tested.rehearsal()
    for case in listed:
        with suppress(ComputeError):
            case.run(backend=rehearsal)


def self_check(backend: Backend, formats: Collection[Format]) -> str:
    """Before a model with weights in these formats is trusted to a GPU. Raises DeviceError."""
    tolerance = Tolerance.of(backend.name, exact=backend.exact)
    worst, other_bits = 0.0, None
    for check in compare_kernels(backend, cpu_backend(exact=True, threads=1), tolerance, formats):
        if not check.passed:
            raise DeviceError(
                f"it failed its self-check at {check.name}, with an error of {check.error:.1e}: "
                "`colibri verify --report FILE` tells more"
            )
        worst = max(worst, check.error)
        if other_bits is None and not check.bits_equal:
            other_bits = check.name
    if other_bits is None:
        return "self-check passed with the same bits as the CPU"
    if backend.exact:
        _log.warning(_OTHER_BITS, backend.description, other_bits)
    return f"self-check passed within {worst:.1e}, but not bit for bit"
