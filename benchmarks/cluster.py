"""Measure what more machines add to decoding, and what a layer's round trip costs. Linux only."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import click

from benchmarks.lan import command_on, lan
from colibri_py.cluster.notice import running_cluster
from colibri_py.engine import Cursor, Engine, load_engine
from colibri_py.options import Settings
from colibri_py.runtime.machine import default_threads
from colibri_py.tools.routing_trace import RouteByTrace, RoutingTrace
from tests.cli.command import command_line
from tests.cluster.machines import cluster_in
from tests.drives import shim
from tests.support.tiny_models import write_k3

SPEED_TARGETS = {2: 1.7, 4: 2.9}  # by the number of machines
ROUND_TRIP_TARGET_S = 0.0015
K3_EXPERT_BYTES, K3_LATENT, TOP_K = 17_547_264, 3584, 16
LINK_BYTES_S, LINK_DELAY_S = 1.1e9, 1e-4  # of 10 GbE, each way
MOE_LAYERS = 3
_PATIENCE_S = 900


class Workload(NamedTuple):
    """By default, small experts with Kimi K3's routing and the cache of a machine of 128 GB."""

    model: Path
    experts: int = 896
    cached: int = 48  # of a layer, by each machine
    latent: int = 128
    tokens: int = 100  # to warm up, and as many to time
    threads: int = 1  # of each machine


def load(work: Workload, cache_gb: float | None = None) -> Engine:
    settings = Settings(
        backend="cpu", bits=4, ctx=1024, threads=work.threads, expert_cache=cache_gb
    )
    return load_engine(work.model, settings, cluster=running_cluster(work.model, None))


def token_times(engine: Engine, tokens: int) -> list[float]:
    cursor, seconds = Cursor(engine), []
    for token in range(2 * tokens):
        started = time.perf_counter()
        cursor.decode(token)
        seconds.append(time.perf_counter() - started)
    return seconds[tokens:]


def traced_speed(work: Workload, cache_gb: float) -> float:
    with closing(load(work, cache_gb)) as engine:
        engine.record_with(RouteByTrace(RoutingTrace(work.experts, TOP_K)))
        return work.tokens / sum(token_times(engine, work.tokens))


def throttled_command(model: Path, speed: int, *arguments: object) -> list[str]:
    program = (
        "import sys; from pathlib import Path; from tests.drives import shim; "
        "shim.behave(Path(sys.argv[1]), bytes_per_second=int(sys.argv[2])); "
        "from colibri_py.cli import main; main(sys.argv[3:])"
    )
    return [sys.executable, "-c", program, *map(str, (model, speed, *arguments))]


@contextmanager
def workers(
    count: int, command: Callable[..., list[str]], link_bytes_s: float | None, *arguments: object
) -> Iterator[None]:
    """On loopback, or on a LAN. There a lone worker is put behind the link."""
    with ExitStack() as stack:
        hosts = ["127.0.0.1"] * count
        if link_bytes_s:
            hosts = stack.enter_context(lan(max(count, 2), link_bytes_s, LINK_DELAY_S))[-count:]

        def on_its_host(*words: object) -> list[str]:
            host = hosts[len(cluster.machines)]
            line = command(*words, "--host", host)
            return command_on(host, line) if link_bytes_s else line

        scratch = Path(stack.enter_context(TemporaryDirectory()))
        cluster = stack.enter_context(cluster_in(scratch, on_its_host))
        for add in [cluster.start] + [cluster.join] * (count - 1):
            add(*arguments)
        yield


def speed_on(machines: int, work: Workload, drive_bytes_s: float, on_lan: bool) -> float:
    """This runs under the shim, and so do the workers. Each process has a drive of its own.

    Drives and link are slowed until an expert, and its row, take as long as Kimi K3's.
    """
    with closing(load(work, cache_gb=0)) as engine:
        plan = engine.plan
    cache_gb = (work.cached * MOE_LAYERS + 0.5) * plan.slot_bytes / 1e9
    speed = int(plan.expert_bytes / (work.experts * MOE_LAYERS) / K3_EXPERT_BYTES * drive_bytes_s)
    if machines == 1:
        shim.behave(work.model, bytes_per_second=speed)
        alone = traced_speed(work, cache_gb)
        shim.behave(work.model, bytes_per_second=0)
        return alone
    command = partial(throttled_command, work.model, speed)
    link_bytes_s = LINK_BYTES_S * work.latent / K3_LATENT if on_lan else None
    flags = "--expert-cache", cache_gb, "--threads", work.threads
    with workers(machines, command, link_bytes_s, work.model, *flags):
        return traced_speed(work, cache_gb)


def generated(work: Workload, hidden: int) -> Workload:
    shape = {"routed_expert_hidden_size": work.latent, "moe_intermediate_size": hidden}
    layers = MOE_LAYERS + 1
    write_k3(work.model, layers=layers, experts=work.experts, num_experts_per_token=TOP_K, **shape)
    return work


def round_trip_s(scratch: Path, on_lan: bool) -> float:
    """K3's rows cross the link. The experts are narrow, and take the same time on either side."""
    work = generated(Workload(scratch / "wide", experts=32, latent=K3_LATENT), hidden=32)

    def token_s() -> float:
        with closing(load(work)) as engine:
            return median(token_times(engine, work.tokens))

    alone = token_s()
    with workers(1, command_line, LINK_BYTES_S if on_lan else None, work.model):
        return (token_s() - alone) / MOE_LAYERS


@click.command()
@click.option("--drive-speed", default=3.5, show_default=True, help="Of each machine, in GB/s.")
@click.option("--lan", "on_lan", is_flag=True, help="Use network namespaces on 10 GbE. Needs root.")
@click.option(
    "--slice",
    "slice_folder",
    type=click.Path(exists=True, resolve_path=True, path_type=Path),
    help="Decode this slice, whose real drive must be four times as fast as --drive-speed.",
)
def main(drive_speed: float, on_lan: bool, slice_folder: Path | None) -> None:
    """Decode on one, two and four machines, each a process with a throttled drive.

    Exits with 1 if a target is missed.
    """
    with TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        os.environ["COLIBRI_CACHE_DIR"] = str(scratch / "cache")
        added_s = round_trip_s(scratch, on_lan)
        if slice_folder:
            threads = max(1, default_threads() // max(SPEED_TARGETS))
            work = Workload(slice_folder, 128, 16, K3_LATENT, tokens=16, threads=threads)
        else:
            work = generated(Workload(scratch / "model"), hidden=256)
        os.sync()  # or else the first unbuffered reads would wait for these writes
        with shim.shimmed_process(scratch, _PATIENCE_S) as run:
            setting = work, drive_speed * 1e9, on_lan
            speeds = {count: run(speed_on, count, *setting) for count in (1, *SPEED_TARGETS)}
    click.echo("| Machines | tok/s | Ratio | Target |\n|---|---|---|---|")
    for count, speed in speeds.items():
        target = SPEED_TARGETS.get(count, "")
        click.echo(f"| {count} | {speed:.2f} | {speed / speeds[1]:.2f} | {target} |")
    click.echo(f"\nA round trip adds {added_s * 1e3:.2f} ms (target {ROUND_TRIP_TARGET_S * 1e3}).")
    missed = [
        f"{n} machines" for n, ratio in SPEED_TARGETS.items() if speeds[n] < ratio * speeds[1]
    ]
    missed += ["the round trip"] * (added_s >= ROUND_TRIP_TARGET_S and not on_lan)
    if missed:
        raise click.ClickException(f"missed the target for {' and for '.join(missed)}")


if __name__ == "__main__":
    main()
