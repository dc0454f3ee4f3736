"""The expert cache's reads on real routing, against eviction by last use alone.

    python -m benchmarks.eviction granite-routing.json [TRACE.jsonl ...]

The real Granite's routing is recorded into the first file, unless that exists. A trace has a line
for each token, whose "layers" lists each layer's experts. Nothing is timed.
"""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import count
from pathlib import Path
from random import Random
from typing import NamedTuple

from benchmarks.hit_rate import draw_tokens, visit_rows
from benchmarks.real_routing import Token, Turn, granite_turns
from colibri_py.streaming.cache import ExpertCache, Use
from colibri_py.streaming.uses import Uses

SHARES = (0.125, 0.25, 0.5, 0.75)  # of all experts, in the cache
K3_SLOTS = (16, 48, 97, 200)  # for each layer
K3_LAYERS, K3_TOKENS = 8, 400
DRAFTS = ((3, 0.7), (15, 0.9), (63, 0.9), (63, 1.0))  # a length, and the chance of each token


class Routing(NamedTuple):
    name: str
    turns: list[Turn]
    sizes: Sequence[int]  # slots for each layer


class LastUse(Uses):
    """The baseline: LRU within each layer."""

    def __init__(self) -> None:
        self._clock = count(1)
        self._latest: defaultdict[int, defaultdict[int, int]] = defaultdict(
            lambda: defaultdict(int)
        )

    def add(self, layer: int, experts: Sequence[int]) -> None:
        self._latest[layer].update(zip(experts, self._clock, strict=False))

    def least_wanted(self, layer: int, experts: Collection[int]) -> int:
        return min(experts, key=self._latest[layer].__getitem__)


def reads_in_pass(cache: ExpertCache, rows: list[Token], use: Use) -> int:
    reads = 0
    for layer, chosen in enumerate(zip(*rows, strict=True)):
        reads += len(set().union(*chosen)) - len(visit_rows(cache, layer, list(chosen), use))
    return reads


def plain_reads(turns: list[Turn], slots: int, uses: Uses) -> float:
    """For a token of the replies, from an empty cache on."""
    cache, reads = ExpertCache(slots), 0
    cache.uses = uses
    for prompt, reply in turns:
        reads_in_pass(cache, prompt, Use.PREFILL)
        reads += sum(reads_in_pass(cache, [token], Use.DECODE) for token in reply)
    return reads / sum(len(turn.reply) for turn in turns)


def drafted_reads(turns: list[Turn], slots: int, length: int, chance: float, use: Use) -> float:
    """Every pass has a draft. Its wrong rows are routed as a stretch from elsewhere is."""
    cache, reads, random = ExpertCache(slots), 0, Random(0)
    everything = [token for turn in turns for token in turn.reply]
    for prompt, reply in turns:
        reads_in_pass(cache, prompt, Use.PREFILL)
        done = 0
        while done < len(reply):
            kept = 1 + next((i for i in range(length) if random.random() > chance), length)
            right, other = reply[done : done + kept], random.randrange(len(everything) - length)
            reads += reads_in_pass(cache, right + everything[other:][: length + 1 - kept], use)
            cache.keep_rows(range(len(right)))
            done += kept
    return reads / len(everything)


def _real(name: str, turns: list[Turn]) -> Routing:
    experts = 1 + max(max(map(max, token)) for turn in turns for token in turn.reply)
    return Routing(name, turns, [round(share * experts) for share in SHARES])


def _from_file(path: Path) -> Routing:
    tokens = [json.loads(line)["layers"] for line in path.read_text().splitlines()]
    return _real(path.stem, [Turn([], tokens)])


def _print_row(labels: Sequence[object], baseline: float, ours: float) -> None:
    cells = *labels, f"{baseline:.1f}", f"{ours:.1f}", f"{ours / baseline - 1:+.1%}"
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _compare_eviction(routings: list[Routing]) -> list[str]:
    """Gives the rows that read more than the baseline."""
    print("| Routing | Slots a layer | Reads a token, LRU | Ours | Change |\n|---|" + "---:|" * 4)
    missed = []
    for name, turns, sizes in routings:
        for size in sizes:
            slots = size * len(turns[0].reply[0])
            lru, ours = (plain_reads(turns, slots, uses) for uses in (LastUse(), Uses()))
            _print_row((name, size), lru, ours)
            if ours > lru:
                missed.append(f"{name} with {size} slots")
    return missed


def _compare_drafts(routings: list[Routing]) -> None:
    print("\n| Routing | Slots a layer | Draft | Chance ", end="")
    print("| Reads a token, if every row counts | Ours | Change |\n|---|" + "---:|" * 6)
    for name, turns, (_, size, *_) in routings:
        slots = size * len(turns[0].reply[0])
        for draft in DRAFTS:
            reads = (drafted_reads(turns, slots, *draft, use) for use in (Use.DECODE, Use.DRAFT))
            _print_row((name, size, *draft), *reads)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("granite", type=Path)
    parser.add_argument("traces", type=Path, nargs="*")
    arguments = parser.parse_args()
    routings = [
        _real("Granite", granite_turns(arguments.granite)),
        *map(_from_file, arguments.traces),
        Routing("Synthetic K3", [Turn([], draw_tokens(K3_TOKENS, K3_LAYERS))], K3_SLOTS),
    ]
    missed = _compare_eviction(routings)
    _compare_drafts(routings)
    if missed:
        print(f"\nThe target is missed for {', '.join(missed)}.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
