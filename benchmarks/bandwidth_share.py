"""How much of the memory's read bandwidth the CPU uses in decoding, and how fast it prefills."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median
from threading import Barrier
from time import perf_counter

import click
import numpy as np

from colibri_py.engine import load_engine
from colibri_py.options import Settings
from colibri_py.runtime.machine import default_threads
from colibri_py.tools.benchmark import Lengths, measurements
from colibri_py.tools.forecast.report import forecast

TARGET = 0.73
PROMPT_TOKENS = 512
DECODE_TOKENS = 32
READ_BYTES = 2 << 30  # several times any processor's cache
READ_PASSES = 8


def read_bandwidth(threads: int) -> float:
    """Bytes a second in the best pass, when each thread finds the largest byte of its own array.

    NumPy does that with vector loads, in huge pages and without the interpreter's lock.
    """
    together = Barrier(threads)

    def read_passes(_: int) -> list[tuple[float, float]]:
        values = np.ones(READ_BYTES // threads, np.uint8)
        spans = []
        for _ in range(READ_PASSES):
            together.wait()
            start = perf_counter()
            values.max()
            spans.append((start, perf_counter()))
        return spans

    with ThreadPoolExecutor(threads) as pool:
        starts, ends = np.array(list(pool.map(read_passes, range(threads)))).T
    return READ_BYTES / float(np.min(ends.max(axis=1) - starts.min(axis=1)))


@click.command(context_settings={"show_default": True})
@click.argument("model", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--bits", type=click.Choice(["4", "8", "16"]), default="4")
@click.option("--rounds", type=click.IntRange(min=1), default=3)
def main(model: Path, bits: str, rounds: int) -> None:
    """MODEL must fit in memory, beside 2 GB more. Exits with 1 under 73%."""
    settings = Settings(backend="cpu", bits=int(bits), ctx=PROMPT_TOKENS + DECODE_TOKENS)
    token_bytes = forecast(model, settings)["estimate"]["memory_bytes_per_token"]
    figures = []
    with closing(load_engine(model, settings)) as engine:
        click.echo(engine.summary)
        runs = measurements(engine, Lengths(PROMPT_TOKENS, DECODE_TOKENS))
        next(runs)  # records the passes and touches their scratch memory
        for _ in range(rounds):
            bandwidth, run = read_bandwidth(default_threads()), next(runs)
            share = run.decode_tok_s * token_bytes / bandwidth
            figures.append((bandwidth, run.decode_tok_s, share, run.prefill_tok_s))
    bandwidth, decode, share, prefill = map(median, zip(*figures, strict=True))
    click.echo("| Read GB/s | GB a token | Decode tok/s | Share | Target | Prefill tok/s |")
    click.echo("|---|---|---|---|---|---|")
    click.echo(
        f"| {bandwidth / 1e9:.1f} | {token_bytes / 1e9:.2f} | {decode:.1f} "
        f"| {share:.0%} | {TARGET:.0%} | {prefill:,.0f} |"
    )
    sys.exit(1 if share < TARGET else 0)


if __name__ == "__main__":
    main()
