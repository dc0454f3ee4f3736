"""The file of `verify --report`: what it takes to mend a failure on another's machine."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from colibri_py import _native
from colibri_py.errors import ComputeError, DeviceError, InputError
from colibri_py.files import replacing
from colibri_py.runtime.machine import available_memory, default_threads, total_memory
from colibri_py.tools.verify.report import Report, as_json, system
from colibri_py.tools.verify.sides import Side, Sides
from colibri_py.tools.verify.speeds import kernel_speeds

_SWITCHES = "MTL_DEBUG_LAYER", "MTL_SHADER_VALIDATION", "VK_INSTANCE_LAYERS"
_DEVICE_KEYS = "index", "name", "kind", "memory", "unfit"

Findings = dict[str, Any]


@contextmanager
def writing_report(path: Path, private: list[Path]) -> Iterator[Findings]:
    """Writes what is added to the findings, and the error if one ends the work.

    `private` are folders that it must not name, beside the home folder.
    """
    findings: Findings = {"passed": False, **system(), "machine": _machine()}
    failure = None
    try:
        with replacing(path) as file:
            try:
                yield findings
            except Exception as error:
                failure = error
                findings |= {"passed": False, "error": findings.get("error") or str(error)}
            file.write(json.dumps(_without_paths(findings, private), indent=1).encode() + b"\n")
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from None
    if failure:
        raise failure


def add_findings(findings: Findings, reports: list[Report], sides: Sides) -> None:
    findings |= as_json(reports)  # now, in case the timing ends in an error
    by_label = {side.label: side for side in sides.tested}
    findings |= as_json(reports, lambda report: _measured(report, by_label[report.label]))


def _measured(report: Report, side: Side) -> Findings:
    findings: Findings = {"by_kernel": _by_kernel(report), "speeds": []}
    try:
        backend = side.start(exact=report.exact)
        findings["limits"] = backend.facts()
        for speed in kernel_speeds(backend):
            findings["speeds"].append(speed)
    except ComputeError as error:
        findings["speeds"].append({"error": str(error)})
    return findings


def _machine() -> Findings:
    return {
        "memory_bytes": total_memory(),
        "available_bytes": available_memory(),
        "threads": default_threads(),
        "instruction_sets": _native.instruction_sets(),
        "built_backends": _native.built_gpu_backends(),
        "why_no_cuda": _native.why_no_cuda(),
        "why_no_vulkan": _native.why_no_vulkan(),
        "vulkan_devices": _vulkan_devices(),
        "switches": [name for name in _SWITCHES if os.environ.get(name, "0") != "0"],
    }


def _vulkan_devices() -> list[Findings] | str:
    """Or why they cannot be listed."""
    try:
        devices = _native.vulkan_devices()
    except DeviceError as error:
        return str(error)
    return [{key: getattr(device, key) for key in _DEVICE_KEYS} for device in devices]


def _by_kernel(report: Report) -> Findings:
    """A case may launch several kernels, so the quickest case bounds a kernel's own time."""
    summary = {}
    for name in sorted({name for check in report.checks for name in check.kernels}):
        checks = [check for check in report.checks if name in check.kernels]
        worst = max(checks, key=lambda check: (not check.passed, check.error))
        summary[name] = {
            "cases": len(checks),
            "failed": sum(not check.passed for check in checks),
            "worst_case": worst.name,
            "worst_error": f"{worst.error:.2e}",
            "least_seconds": min(check.seconds or 0 for check in checks),
        }
    return summary


def _without_paths(value: Any, private: Iterable[Path]) -> Any:
    folders = [Path("~").expanduser(), *private]
    spellings = {str(each) for folder in folders for each in (folder.absolute(), folder.resolve())}
    spellings |= {str(folder) for folder in folders if len(folder.parts) > 1}
    longest_first = sorted(spellings - {os.sep}, key=len, reverse=True)
    pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})[^\\s:,;]*")

    def cleaned(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: cleaned(each) for key, each in node.items()}
        if isinstance(node, list | tuple):
            return [cleaned(each) for each in node]
        return pattern.sub("PATH", node) if isinstance(node, str) and longest_first else node

    return cleaned(value)
