"""Compare a streamed token's time with its bound, each term of which is measured alone.

a token = attention and routers + max(missed expert bytes / drive bandwidth, the MoE's compute)
"""

import random
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import click

from benchmarks.drives import EXPERT_BYTES, bandwidth
from colibri_py.engine import Cursor, load_engine
from colibri_py.options import Settings
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.hook import Hook
from colibri_py.weights.sources.shards import shard_files

TARGET = 1.1
ROUNDS = 3
STEPS = 6
FILLING_PROMPT = 64


class MoeClock(Hook):
    """Adds up the time from the start of each layer's routed experts to their sum."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def start(self) -> None:
        self.seconds -= perf_counter()

    def stop(self) -> None:
        self.seconds += perf_counter()

    def operation(self, g: Graph, name: str, arguments: Sequence[Any]) -> None:
        if name == "moe_block_begin":
            g.pause(self.start)
        super().operation(g, name, arguments)
        if name == "moe_block_end":
            g.pause(self.stop)


class Decoder:
    """A model with one sequence, whose prompt has filled the expert cache."""

    def __init__(self, model: Path, cache: float | None) -> None:
        settings = Settings(backend="cpu", bits=4, ctx=1024, expert_cache=cache)
        self.engine = load_engine(model, settings)
        self._cursor = Cursor(self.engine)
        self._cursor.prefill([self._random_id() for _ in range(FILLING_PROMPT)])
        self.decode()

    def decode(self) -> float:
        """Seconds for each token."""
        start = perf_counter()
        for _ in range(STEPS):
            self._cursor.decode(self._random_id())
        return (perf_counter() - start) / STEPS

    def misses(self) -> int:
        return self.engine.counters()["expert_misses"]

    def close(self) -> None:
        self.engine.close()

    def _random_id(self) -> int:
        return random.randrange(self.engine.vocab_size)


def measure(model: Path, resident: Decoder, clock: MoeClock, cache: float) -> list[float]:
    """The medians of a table row's figures, over rounds in which all terms take turns."""
    shards = shard_files(model)
    rounds = []
    with closing(Decoder(model, cache)) as streamed:
        for _ in range(ROUNDS):
            clock.seconds = 0
            whole, moe = resident.decode(), clock.seconds / STEPS
            drive = max(bandwidth(shards, threads) for threads in (2, 4))
            misses = streamed.misses()
            token = streamed.decode()
            reading = (streamed.misses() - misses) / STEPS * EXPERT_BYTES / drive
            bound = whole - moe + max(reading, moe)
            rounds.append((whole - moe, moe, reading, token, token / bound))
    return [median(figures) for figures in zip(*rounds, strict=True)]


@click.command(context_settings={"show_default": True})
@click.argument("model", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--cache", "caches", type=float, multiple=True, default=[0.15, 2, 6], help="In GB.")
def main(model: Path, caches: tuple[float, ...]) -> None:
    """MODEL is the slice, and is loaded twice. Exits with 1 above 1.1 times the bound."""
    clock = MoeClock()
    click.echo(
        "| Cache GB | Attention and routers ms | MoE ms | Reads ms | Token ms | Over bound |"
    )
    click.echo("|---|---|---|---|---|---|")
    ratios = []
    with closing(Decoder(model, None)) as resident:
        resident.engine.record_with(clock)
        for cache in caches:
            *seconds, ratio = measure(model, resident, clock, cache)
            cells = " | ".join(f"{1000 * value:.0f}" for value in seconds)
            click.echo(f"| {cache:g} | {cells} | {ratio:.2f} |")
            ratios.append(ratio)
    sys.exit(1 if max(ratios) > TARGET else 0)


if __name__ == "__main__":
    main()
