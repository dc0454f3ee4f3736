"""Time a pass by its number of rows, and check that the time rises smoothly."""

import sys
from contextlib import closing
from itertools import pairwise
from time import perf_counter

import click
import numpy as np

from colibri_py.cli.options import load_options
from colibri_py.engine import Cursor, Engine, load_engine
from colibri_py.errors import ColibriError
from colibri_py.hub.locate import locate
from colibri_py.options import Settings
from colibri_py.runtime.backend import cpu_backend

# Kernels and tiles change at powers of two and at their multiples by three.
ROWS = 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 24, 25, 32, 33, 48, 49, 64, 65, 128
SLACK = 1.15  # for the clock's noise, and for a tile that is only partly filled


def time_passes(
    engine: Engine, counts: list[int], rounds: int, all_logits: bool
) -> dict[int, float]:
    """The least seconds for each count. The counts take turns, since a machine's speed drifts."""
    # Every pass takes a beginning of the same ids, so more rows never need fewer experts.
    ids = np.random.default_rng(0).integers(engine.vocab_size, size=max(counts)).tolist()
    best = dict.fromkeys(counts, float("inf"))
    for rows in counts * rounds:
        for _ in range(2):  # The first may have to record the pass.
            start = perf_counter()
            Cursor(engine).prefill(ids[:rows], all_logits=all_logits)
            best[rows] = min(best[rows], perf_counter() - start)
    return best


def cliffs(seconds: dict[int, float]) -> list[str]:
    """Where a row costs more than it did with fewer, or where more rows take less time."""
    return [
        f"{few} rows take {1000 * before:.2f} ms, and {many} take {1000 * after:.2f}"
        for (few, before), (many, after) in pairwise(seconds.items())
        if after / many > SLACK * before / few or SLACK * after < before
    ]


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.option("--rows", type=click.IntRange(min=1), multiple=True, default=ROWS)
@click.option("--rounds", type=click.IntRange(min=1), default=2, help="Turns for each count.")
@click.option("--all-logits", is_flag=True, help="For every row, as drafted tokens need them.")
@click.option("--instruction-set", help="Run on the CPU, with these kernels.")
@load_options
def main(
    model: str,
    rows: tuple[int, ...],
    rounds: int,
    all_logits: bool,
    instruction_set: str | None,
    settings: Settings,
) -> None:
    """MODEL is a folder or a Hugging Face id. Exits with 1 if the time has a cliff."""
    try:
        backend = None
        if instruction_set:
            backend = cpu_backend(
                exact=settings.exact, threads=settings.threads, instruction_set=instruction_set
            )
        with closing(load_engine(locate(model), settings, backend=backend)) as engine:
            click.echo(engine.summary, err=True)
            seconds = time_passes(engine, sorted(set(rows)), rounds, all_logits)
    except ColibriError as error:
        raise click.ClickException(str(error)) from None
    click.echo("| Rows | ms | tok/s |\n|---|---|---|")
    for count, taken in seconds.items():
        click.echo(f"| {count} | {1000 * taken:.2f} | {count / taken:,.1f} |")
    found = cliffs(seconds)
    for cliff in found:
        click.echo(f"Cliff: {cliff}", err=True)
    sys.exit(1 if found else 0)


if __name__ == "__main__":
    main()
