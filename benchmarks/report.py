"""Reduce the rounds to medians, hold them to the targets, and lay them out as Markdown."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

from benchmarks.engines import ColibriRun, Speed

Phase = Literal["prefill", "decode"]
PHASES: tuple[Phase, ...] = ("prefill", "decode")
TARGET_RATIOS: dict[Phase, float] = {"prefill": 2, "decode": 1.3}  # to llama.cpp's best

MB = 10**6
MEMORY_FACTOR, MEMORY_ALLOWANCE = 1.15, 300 * MB

COLUMNS = (
    "Workload",
    "Bits",
    *("Prefill tok/s", "llama.cpp", "Ratio"),
    *("Decode tok/s", "llama.cpp", "Ratio"),
    *("Held MB", "Peak MB", "Limit MB"),
)


@dataclass
class Comparison:
    """Every round of one workload at one --bits."""

    workload: str
    bits: int
    colibri: list[ColibriRun] = field(default_factory=list)
    llama: defaultdict[str, list[Speed]] = field(default_factory=lambda: defaultdict(list))

    def colibri_speed(self, phase: Phase) -> float:
        return float(median(getattr(run.speed, phase) for run in self.colibri))

    def llama_speed(self, phase: Phase) -> tuple[float, str]:
        """The best setting's median, and that setting. A best of each round would favour noise."""
        return max(
            (median(getattr(speed, phase) for speed in speeds), setting)
            for setting, speeds in self.llama.items()
        )

    def worst_memory(self) -> ColibriRun:
        return max(self.colibri, key=lambda run: run.peak_rss_bytes - memory_limit(run))

    def misses(self) -> list[str]:
        """A line for each target that was not met."""
        missed = []
        for phase, ratio in TARGET_RATIOS.items():
            ours, (theirs, setting) = self.colibri_speed(phase), self.llama_speed(phase)
            if ours < ratio * theirs:
                target = f"{ratio} times llama.cpp's {theirs:.2f} ({setting})"
                missed.append(f"{phase} is {ours:.2f} tok/s, below {target}")
        run = self.worst_memory()
        if run.peak_rss_bytes > memory_limit(run):
            peak, limit = _megabytes(run.peak_rss_bytes), _megabytes(memory_limit(run))
            missed.append(f"peak memory is {peak} MB, above the limit of {limit} MB")
        return [f"{self.workload} at {self.bits} bits: {miss}" for miss in missed]

    def cells(self) -> list[str]:
        cells = [self.workload, str(self.bits)]
        for phase in PHASES:
            ours, (theirs, setting) = self.colibri_speed(phase), self.llama_speed(phase)
            cells += [f"{ours:.1f}", f"{theirs:.1f} ({setting})", f"{ours / theirs:.2f}"]
        run = self.worst_memory()
        return [*cells, *map(_megabytes, (run.held_bytes, run.peak_rss_bytes, memory_limit(run)))]


def memory_limit(run: ColibriRun) -> float:
    return MEMORY_FACTOR * run.held_bytes + MEMORY_ALLOWANCE


def markdown_table(comparisons: Sequence[Comparison]) -> str:
    rows = [COLUMNS, ["---"] * len(COLUMNS), *(comparison.cells() for comparison in comparisons)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _megabytes(nbytes: float) -> str:
    return f"{nbytes / MB:,.0f}"
