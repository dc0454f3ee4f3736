"""Time a start that finds its weights prepared, beside a plain read of the same bytes.

    python -m benchmarks.second_start MODEL [--bits 4] [--cache-dir PATH]

The target is a second plus 1.2 times the read. A start is a new process that loads the model.
Experts that the source stores quantized are not prepared, so they are left on disk.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import click
import numpy as np

from colibri_py.hub.locate import locate
from colibri_py.models.families import build
from colibri_py.weights.config import Config
from colibri_py.weights.contents import expert_contents
from colibri_py.weights.sources.folder import FolderSource
from colibri_py.weights.sources.shards import Checkpoint

ALLOWED_S = 1.0
ALLOWED_FACTOR = 1.2


def start(model: Path, **settings: object) -> None:
    code = f"import colibri_py; colibri_py.load({str(model)!r}, backend='cpu', **{settings!r})"
    subprocess.run([sys.executable, "-c", code], check=True)


def read_into_memory(path: Path) -> None:
    with path.open("rb") as file:
        file.readinto(np.empty(path.stat().st_size, np.uint8).data)


def seconds(work: Callable[[], None], evicted: Sequence[Path] = ()) -> float:
    """How long `work` takes once the page cache has dropped the files `evicted`."""
    if sys.platform == "linux":
        for path in evicted:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def has_prepared_experts(model: Path, bits: int) -> bool:
    source = FolderSource(Config.read(model), Checkpoint(model))
    firsts = (expert_contents(entry, 0, source, bits) for entry in build(source).manifest.experts)
    return not all(matrix.is_copy for first in firsts for matrix in first)


@click.command(help=__doc__)
@click.argument("source", metavar="MODEL")
@click.option("--bits", type=click.Choice([4, 8]), default=4)
@click.option("--cache-dir", help="Where to put the temporary cache, which decides the drive.")
@click.option("--rounds", type=click.IntRange(min=1), default=3)
def main(source: str, bits: int, cache_dir: str | None, rounds: int) -> None:
    model = locate(source)
    expert_cache = None if has_prepared_experts(model, bits) else 0
    with tempfile.TemporaryDirectory(dir=cache_dir) as cache:
        load = partial(start, model, bits=bits, expert_cache=expert_cache, cache_dir=cache)
        first = seconds(load)
        prepared = next(Path(cache).rglob("*.safetensors"), None)
        if prepared is None:
            raise click.ClickException(f"nothing was prepared for {model}")
        size = prepared.stat().st_size / 1e9
        click.echo(f"The first start prepared {size:.2f} GB at {bits} bits in {first:.1f} s.\n")
        click.echo("| Files | Plain read, s | Second start, s | Target, s | Met |")
        click.echo("|---|---|---|---|---|")

        cases: dict[str, list[Path]] = {"in the page cache": []}
        if sys.platform == "linux":
            cases["on the drive"] = [prepared, *model.glob("*.safetensors")]
        missed = False
        for case, evicted in cases.items():
            works = partial(read_into_memory, prepared), load
            times = [[seconds(work, evicted) for work in works] for _ in range(rounds)]
            read, second = map(statistics.median, zip(*times, strict=True))
            target = ALLOWED_S + ALLOWED_FACTOR * read
            missed |= second > target
            verdict = "no" if second > target else "yes"
            click.echo(f"| {case} | {read:.2f} | {second:.2f} | {target:.2f} | {verdict} |")
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
