"""Measure how close streaming comes to one drive's limit, and what a second drive adds."""

import fcntl
import mmap
import os
import random
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import click

from colibri_py._native import READ_ALIGNMENT
from colibri_py.engine import Cursor, Engine, load_engine
from colibri_py.errors import ColibriError
from colibri_py.options import Settings
from colibri_py.weights.sources.shards import shard_files
from tests.drives import shim
from tests.support.tiny_models import write_k3

BANDWIDTH_TARGET = 0.9
TWO_DRIVES_TARGET = 1.8
EXPERT_BYTES = 17_547_264  # Kimi K3's
CACHE_GB = 0.15  # eight of those: enough to read while computing, too few to matter as a cache
ROUNDS = 5
TURN_S = 1.5
THROTTLED_SPEED = 250_000_000  # bytes a second, far enough below a real drive's to be the limit


class Sampling(NamedTuple):
    tokens_per_second: float
    read_rate: float  # bytes a second of decoding
    busy_rate: float  # bytes a second in which the first drive had a read


def load(model: Path, dirs: tuple[Path, ...] = ()) -> Engine:
    settings = Settings(backend="cpu", bits=4, ctx=1024, expert_cache=CACHE_GB, dirs=dirs)
    return load_engine(model, settings)


def decode(engine: Engine) -> Sampling:
    """One turn of decoding random tokens."""
    before, start, tokens = engine.counters(), time.perf_counter(), 0
    while time.perf_counter() - start < TURN_S:
        Cursor(engine).decode(random.randrange(256))
        tokens += 1
    seconds = time.perf_counter() - start
    spent = {name: total - before.get(name, 0) for name, total in engine.counters().items()}
    if not spent["disk_bytes"]:
        raise ColibriError("the model has too few experts to need streaming")
    busy_rate = spent["drive0_bytes"] / spent["drive0_busy_us"] * 1e6
    return Sampling(tokens / seconds, spent["disk_bytes"] / seconds, busy_rate)


def open_unbuffered(path: Path) -> int:
    if sys.platform == "darwin":
        descriptor = os.open(path, os.O_RDONLY)
        fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
        return descriptor
    return os.open(path, os.O_RDONLY | os.O_DIRECT)


def read_until(deadline: float, shards: list[Path]) -> int:
    """Read an expert's worth from random places, without the engine, and count the bytes."""
    total = 0
    with mmap.mmap(-1, EXPERT_BYTES, flags=mmap.MAP_PRIVATE) as target:
        if sys.platform == "linux":
            target.madvise(mmap.MADV_HUGEPAGE)  # as the engine's memory is
        while time.perf_counter() < deadline:
            shard = random.choice(shards)
            room = max(1, shard.stat().st_size - EXPERT_BYTES)
            descriptor = open_unbuffered(shard)
            total += os.preadv(descriptor, [target], random.randrange(0, room, READ_ALIGNMENT))
            os.close(descriptor)
    return total


def bandwidth(shards: list[Path], threads: int) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        total = sum(pool.map(partial(read_until, start + TURN_S), [shards] * threads))
    return total / (time.perf_counter() - start)


def report_one_drive(model: Path) -> bool:
    shards = shard_files(model)
    largest = max((shard.stat().st_size for shard in shards), default=0)
    with_experts = [shard for shard in shards if shard.stat().st_size > largest / 2]
    plain: dict[int, list[float]] = {1: [], 2: [], 4: []}  # by the number of threads
    turns = []
    with closing(load(model)) as engine:
        decode(engine)  # touches the cache's memory
        for _ in range(ROUNDS):
            turns.append(decode(engine))
            for threads, rates in plain.items():
                rates.append(bandwidth(with_experts, threads))
    limit = max(map(median, plain.values()))
    read_rate = median(turn.read_rate for turn in turns)
    rows = {
        "Plain unbuffered reads, best of 1, 2 and 4 threads": limit,
        "The engine, while it has reads under way": median(turn.busy_rate for turn in turns),
        f"The engine, over all of decoding (target {BANDWIDTH_TARGET:.0%})": read_rate,
    }
    click.echo("| One drive | GB/s | Share |\n|---|---|---|")
    for name, rate in rows.items():
        click.echo(f"| {name} | {rate / 1e9:.2f} | {rate / limit:.0%} |")
    return read_rate >= BANDWIDTH_TARGET * limit


def decode_throttled(model: Path, copy: Path) -> list[float]:
    """Tokens a second from one drive and from two. This runs under the shim."""
    with shim.folders_as_drives():
        engines = load(model), load(model, (copy,))
    for folder in model, copy:
        shim.behave(folder, bytes_per_second=THROTTLED_SPEED)
    rounds = [[decode(engine).tokens_per_second for engine in engines] for _ in range(ROUNDS)]
    return [median(speeds) for speeds in zip(*rounds, strict=True)]


def report_two_drives(scratch: Path) -> bool:
    """The model is one layer of Kimi K3's experts on a tiny trunk."""
    shape = {"routed_expert_hidden_size": 3584, "moe_intermediate_size": 3072}
    model = write_k3(scratch / "one", layers=2, experts=32, num_experts_per_token=16, **shape)
    copy = shutil.copytree(model, scratch / "two")
    os.sync()  # or else the first unbuffered reads would wait for these writes
    with shim.shimmed_process(scratch) as run:
        one, two = run(decode_throttled, model, copy)
    click.echo(f"| Drives of {THROTTLED_SPEED / 1e6:.0f} MB/s | tok/s | Ratio |\n|---|---|---|")
    click.echo(f"| One | {one:.2f} | 1.00 |")
    click.echo(f"| Two, with copies (target {TWO_DRIVES_TARGET}) | {two:.2f} | {two / one:.2f} |")
    return bool(two >= TWO_DRIVES_TARGET * one)


@click.command()
@click.argument("model", required=False, type=click.Path(exists=True, path_type=Path))
def main(model: Path | None) -> None:
    """Compare decoding from MODEL with plain reads of its drive, and two test drives with one.

    The test drives need Linux, a C++ compiler and 1.2 GB in the temporary folder.
    """
    missed = []
    try:
        if model and not report_one_drive(model):
            missed.append("the drive's bandwidth")
        if sys.platform == "linux":
            click.echo()
            with TemporaryDirectory() as scratch:
                if not report_two_drives(Path(scratch).resolve()):
                    missed.append("two drives")
    except (ColibriError, OSError) as error:
        raise click.ClickException(str(error)) from None
    if missed:
        raise click.ClickException(f"missed the target for {' and for '.join(missed)}")


if __name__ == "__main__":
    main()
