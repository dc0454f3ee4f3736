"""Reduce the rounds to one figure each, hold them to the targets, and lay them out as Markdown."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from benchmarks.engines import ColibriRun, IkLlama, Llama, Setting, typical
from benchmarks.workloads import GRANITE, PHASES, Case, Phase

MB = 10**6
MEMORY_FACTOR, MEMORY_ALLOWANCE = 1.15, 300 * MB
GROWTH_ALLOWANCE = 32 * MB  # for attention's scores and the allocator's whims
LEAST_SHARE_AT_DEPTH = 0.38  # of our own speed at the start of a text
PEERS = Llama.name, IkLlama.name

_PEER_COLUMNS = [column for peer in PEERS for column in (peer, "Ratio")]
COLUMNS = (
    *("Workload", "Bits"),
    *("Prefill tok/s", *_PEER_COLUMNS),
    *("Decode tok/s", *_PEER_COLUMNS),
    *("Held MB", "Peak MB", "Limit MB"),
)


@dataclass
class PeerRuns:
    setting: Setting
    speeds: list[float] = field(default_factory=list)


@dataclass
class Comparison:
    """Every round of one case."""

    case: Case
    cache_bytes: int  # of a context beyond the usual, in halves
    colibri: list[ColibriRun] = field(default_factory=list)
    peers: dict[Phase, dict[str, PeerRuns]] = field(default_factory=lambda: defaultdict(dict))

    def speed(self, phase: Phase) -> float:
        return typical([run.speeds[phase] for run in self.colibri], self.case)

    @property
    def peak_bytes(self) -> int:
        return max(run.peak_rss_bytes for run in self.colibri)

    @property
    def limit_bytes(self) -> float | None:
        """The limit is for a CPU's memory."""
        if self.case.backend != "cpu":
            return None
        return MEMORY_FACTOR * self.colibri[0].held_bytes + MEMORY_ALLOWANCE + self.cache_bytes

    def misses(self) -> list[str]:
        """A line for each target that was not met."""
        missed = []
        for phase, target in self.case.targets.items():
            for peer, runs in self.peers[phase].items():
                ours, theirs = self.speed(phase), typical(runs.speeds, self.case)
                ratio = target if peer == Llama.name else 1
                if ours < ratio * theirs:
                    wanted = f"{ratio} times {peer}'s {theirs:.2f} ({runs.setting})"
                    missed.append(f"{phase} is {ours:.2f} tok/s, below {wanted}")
        if self.limit_bytes and self.peak_bytes > self.limit_bytes:
            peak, limit = _megabytes(self.peak_bytes), _megabytes(self.limit_bytes)
            missed.append(f"peak memory is {peak} MB, above the limit of {limit} MB")
        return [f"{self.case.title} at {self.case.bits} bits: {miss}" for miss in missed]

    def cells(self) -> list[str]:
        cells = [self.case.title, str(self.case.bits)]
        for phase in PHASES:
            cells.append(f"{self.speed(phase):.1f}" if phase in self.case.targets else "")
            for peer in PEERS:
                if runs := self.peers[phase].get(peer):
                    theirs = typical(runs.speeds, self.case)
                    cells += [f"{theirs:.1f} ({runs.setting})", f"{self.speed(phase) / theirs:.2f}"]
                else:
                    cells += ["", ""]
        cells.append(_megabytes(self.colibri[0].held_bytes))
        if self.limit_bytes is None:
            return [*cells, "", ""]
        return [*cells, _megabytes(self.peak_bytes), _megabytes(self.limit_bytes)]


def depth_findings(comparisons: Mapping[str, Comparison]) -> dict[str, bool]:
    """What a deep context costs Granite, as far as the cases show it, and if that is right."""
    findings = {}
    granite = [each for each in comparisons.values() if each.case.workload is GRANITE]
    for deep in (each for each in granite if each.case.sizes.depth):
        if shallow := comparisons.get("rows"):
            best = max(run.speeds["decode"] for run in shallow.colibri)
            share = deep.speed("decode") / best
            text = f"{share:.0%} of our speed at the start (target: {LEAST_SHARE_AT_DEPTH:.0%})"
            findings[f"{deep.case.title}: {text}"] = share >= LEAST_SHARE_AT_DEPTH
        if short := comparisons.get("granite-4"):
            grown = deep.peak_bytes - short.peak_bytes
            text = f"memory grew by {_megabytes(grown)} MB, and caches of halves take"
            text += f" {_megabytes(deep.cache_bytes)} MB"
            findings[f"{deep.case.title}: {text}"] = grown <= deep.cache_bytes + GROWTH_ALLOWANCE
    return findings


def markdown_table(comparisons: Mapping[str, Comparison]) -> str:
    rows = [COLUMNS, ["---"] * len(COLUMNS), *(each.cells() for each in comparisons.values())]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _megabytes(nbytes: float) -> str:
    return f"{nbytes / MB:,.0f}"
