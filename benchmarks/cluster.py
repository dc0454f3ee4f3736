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

import click

from benchmarks.lan import command_on, lan
from colibri_py.cluster.notice import running_cluster
from colibri_py.engine import Cursor, Engine, load_engine
from colibri_py.options import Settings
from colibri_py.tools.routing_trace import RouteByTrace, RoutingTrace
from tests.cli.command import command_line
from tests.cluster.machines import cluster_in
from tests.drives import shim
from tests.support.tiny_models import write_k3

SPEED_TARGETS = {2: 1.7, 4: 2.9}  # by the number of machines
ROUND_TRIP_TARGET_S = 0.0015
# Kimi K3's routing and, for a machine of 128 GB, its cache:
EXPERTS, TOP_K, CACHED = 896, 16, 48
K3_EXPERT_BYTES, K3_LATENT = 17_547_264, 3584
SMALL_LATENT = 128
LINK_BYTES_S, LINK_DELAY_S = 1.1e9, 1e-4  # of 10 GbE, each way
MOE_LAYERS = 3
WARM_UP_TOKENS, TIMED_TOKENS = 100, 100


def load(model: Path, cache_gb: float | None = None) -> Engine:
    settings = Settings(backend="cpu", bits=4, ctx=1024, threads=1, expert_cache=cache_gb)
    return load_engine(model, settings, cluster=running_cluster(model, None))


def token_times(engine: Engine) -> list[float]:
    cursor, seconds = Cursor(engine), []
    for token in range(WARM_UP_TOKENS + TIMED_TOKENS):
        started = time.perf_counter()
        cursor.decode(token)
        seconds.append(time.perf_counter() - started)
    return seconds[WARM_UP_TOKENS:]


def traced_speed(model: Path, cache_gb: float) -> float:
    with closing(load(model, cache_gb)) as engine:
        engine.record_with(RouteByTrace(RoutingTrace(EXPERTS, TOP_K)))
        return TIMED_TOKENS / sum(token_times(engine))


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


def speed_on(machines: int, model: Path, drive_bytes_s: float, on_lan: bool) -> float:
    """This runs under the shim, and so do the workers. Each process has a drive of its own.

    Drives and link are slowed until a small expert, and its row, take as long as Kimi K3's.
    """
    with closing(load(model)) as engine:
        plan = engine.plan
    cache_gb = (CACHED * MOE_LAYERS + 0.5) * plan.slot_bytes / 1e9
    speed = int(plan.expert_bytes / (EXPERTS * MOE_LAYERS) / K3_EXPERT_BYTES * drive_bytes_s)
    if machines == 1:
        shim.behave(model, bytes_per_second=speed)
        alone = traced_speed(model, cache_gb)
        shim.behave(model, bytes_per_second=0)
        return alone
    command = partial(throttled_command, model, speed)
    link_bytes_s = LINK_BYTES_S * SMALL_LATENT / K3_LATENT if on_lan else None
    with workers(machines, command, link_bytes_s, model, "--expert-cache", cache_gb):
        return traced_speed(model, cache_gb)


def round_trip_s(scratch: Path, on_lan: bool) -> float:
    """K3's rows cross the link. The experts are narrow, and take the same time on either side."""
    shape = {"routed_expert_hidden_size": K3_LATENT, "moe_intermediate_size": 32}
    layers = MOE_LAYERS + 1
    model = write_k3(scratch / "wide", layers=layers, experts=32, num_experts_per_token=16, **shape)

    def token_s() -> float:
        with closing(load(model)) as engine:
            return median(token_times(engine))

    alone = token_s()
    with workers(1, command_line, LINK_BYTES_S if on_lan else None, model):
        return (token_s() - alone) / MOE_LAYERS


@click.command()
@click.option("--drive-speed", default=3.5, show_default=True, help="Of each machine, in GB/s.")
@click.option("--lan", "on_lan", is_flag=True, help="Use network namespaces on 10 GbE. Needs root.")
def main(drive_speed: float, on_lan: bool) -> None:
    """Decode on one, two and four machines, each a process with a throttled drive.

    Exits with 1 if a target is missed.
    """
    with TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        os.environ["COLIBRI_CACHE_DIR"] = str(scratch / "cache")
        added_s = round_trip_s(scratch, on_lan)
        shape = {"routed_expert_hidden_size": SMALL_LATENT, "moe_intermediate_size": 256}
        model = write_k3(
            scratch / "model",
            layers=MOE_LAYERS + 1,
            experts=EXPERTS,
            num_experts_per_token=TOP_K,
            **shape,
        )
        os.sync()  # or else the first unbuffered reads would wait for these writes
        with shim.shimmed_process(scratch) as run:
            setting = model, drive_speed * 1e9, on_lan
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
