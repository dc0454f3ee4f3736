"""Measure what more machines add to decoding, and what a layer's round trip costs. Linux only."""

import os
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click

from colibri_py.cluster.notice import running_cluster
from colibri_py.engine import Cursor, Engine, load_engine
from colibri_py.options import Settings
from colibri_py.tools.routing_trace import RouteByTrace, RoutingTrace
from tests.cluster.machines import cluster_in
from tests.drives import shim
from tests.support.tiny_models import write_k3

SPEED_TARGETS = {2: 1.7, 4: 2.9}  # by the number of machines
ROUND_TRIP_TARGET_S = 0.0015
# Kimi K3's routing and, for a machine of 128 GB, its cache and the time of one expert's read:
EXPERTS, TOP_K, CACHED = 896, 16, 48
READ_S = 17_547_264 / 3.5e9
K3_LATENT = 3584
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


def speed_on(machines: int, model: Path) -> float:
    """This runs under the shim, and so do the workers. Each process has a drive of its own."""
    with closing(load(model)) as engine:
        plan = engine.plan
    cache_gb = (CACHED * MOE_LAYERS + 0.5) * plan.slot_bytes / 1e9
    speed = int(plan.expert_bytes / (EXPERTS * MOE_LAYERS) / READ_S)
    if machines == 1:
        shim.behave(model, bytes_per_second=speed)
        alone = traced_speed(model, cache_gb)
        shim.behave(model, bytes_per_second=0)
        return alone
    command = partial(throttled_command, model, speed)
    with TemporaryDirectory() as scratch, cluster_in(Path(scratch), command) as cluster:
        for add in [cluster.start] + [cluster.join] * (machines - 1):
            add(model, "--expert-cache", cache_gb)
        return traced_speed(model, cache_gb)


def round_trip_s(scratch: Path) -> float:
    """K3's rows cross the link, but the experts are too narrow to take any time."""
    shape = {"routed_expert_hidden_size": K3_LATENT, "moe_intermediate_size": 32}
    layers = MOE_LAYERS + 1
    model = write_k3(scratch / "wide", layers=layers, experts=32, num_experts_per_token=16, **shape)

    def token_s() -> float:
        with closing(load(model)) as engine:
            return median(token_times(engine))

    alone = token_s()
    with cluster_in(scratch) as cluster:
        cluster.start(model)
        return (token_s() - alone) / MOE_LAYERS


@click.command()
def main() -> None:
    """Decode on one, two and four machines, each a process with a throttled drive.

    Exits with 1 if a target is missed.
    """
    with TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        os.environ["COLIBRI_CACHE_DIR"] = str(scratch / "cache")
        added_s = round_trip_s(scratch)
        shape = {"routed_expert_hidden_size": 128, "moe_intermediate_size": 256}
        model = write_k3(
            scratch / "model",
            layers=MOE_LAYERS + 1,
            experts=EXPERTS,
            num_experts_per_token=TOP_K,
            **shape,
        )
        os.sync()  # or else the first unbuffered reads would wait for these writes
        with shim.shimmed_process(scratch) as run:
            speeds = {count: run(speed_on, count, model) for count in (1, *SPEED_TARGETS)}
    click.echo("| Machines | tok/s | Ratio | Target |\n|---|---|---|---|")
    for count, speed in speeds.items():
        target = SPEED_TARGETS.get(count, "")
        click.echo(f"| {count} | {speed:.2f} | {speed / speeds[1]:.2f} | {target} |")
    click.echo(f"\nA round trip adds {added_s * 1e3:.2f} ms (target {ROUND_TRIP_TARGET_S * 1e3}).")
    missed = [
        f"{n} machines" for n, ratio in SPEED_TARGETS.items() if speeds[n] < ratio * speeds[1]
    ]
    missed += ["the round trip"] * (added_s >= ROUND_TRIP_TARGET_S)
    if missed:
        raise click.ClickException(f"missed the target for {' and for '.join(missed)}")


if __name__ == "__main__":
    main()
