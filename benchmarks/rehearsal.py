"""Rehearse on Kimi K3 at its full size, with sparse files of zeros for its 1.56 TB of weights."""

import json
import os
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import click

from colibri_py.errors import ColibriError
from colibri_py.files import read_json
from colibri_py.weights.sources.shards import INDEX_FILE
from tests.support.k3_layout import k3_shards, moe_layers, shard_name
from tests.support.random_tensors import normal, safetensors_header, write_json

VISION_TENSORS = {"mm_projector": 3, "vision_tower": 165}  # a shard each; ours are dummies
MOST_SECONDS = 10
RAM_GB = 16
OPEN_FILES = 256
TOKENS = 2
# By a Mac's memory in GiB: the MiB that macOS lets its GPU keep, as owners have reported them.
WORKING_SETS = {64: 49_152, 128: 110_100, 512: 475_136}
LEAST_CACHE_SHARE = 0.9


class Outcome(NamedTuple):
    output: str
    seconds: float
    peak_rss_bytes: int


class Row(NamedTuple):
    what: str
    measured: str
    target: str
    met: bool


def write_sparse_model(config_file: Path, folder: Path) -> None:
    config = read_json(config_file)
    if config.get("model_type") != "kimi_k3" or "text_config" not in config:
        raise click.ClickException(f"{config_file} is not Kimi K3's config.json")
    settings = config["text_config"]
    shards = k3_shards(settings, dict.fromkeys(moe_layers(settings), settings["num_experts"]))
    for prefix, count in VISION_TENSORS.items():
        shards.append({f"{prefix}.{number}.weight": normal(8) for number in range(count)})

    folder.mkdir(parents=True, exist_ok=True)
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, recipes in enumerate(shards, start=1):
        name = shard_name(number, len(shards))
        header, _, data_bytes = safetensors_header(recipes)
        with (folder / name).open("wb") as file:
            file.write(header)
            file.truncate(len(header) + data_bytes)
        if (folder / name).stat().st_blocks * 512 > len(header) + 2**30:
            raise click.ClickException(f"the drive of {folder} has no sparse files")
        weight_map.update(dict.fromkeys(recipes, name))
        total_size += data_bytes
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    write_json(folder / INDEX_FILE, index)
    shutil.copyfile(config_file, folder / "config.json")
    click.echo(f"Wrote {len(weight_map):,} tensors in {len(shards)} shards.", err=True)


def colibri(*arguments: object, **variables: object) -> Outcome:
    """Run a command to its end, with few open files allowed."""
    command = [sys.executable, "-m", "colibri_py", *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    started = perf_counter()
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, text=True, preexec_fn=_limit
    ) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"colibri {arguments[0]} failed\n{output}")
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return Outcome(output, perf_counter() - started, usage.ru_maxrss * unit_bytes)


def _limit() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))


def rehearse(folder: Path, with_run: bool) -> Iterator[Row]:
    for command, *options in (["plan", "--ram", str(RAM_GB)], ["check"]):
        seconds = colibri(command, folder, *options).seconds
        target = f"under {MOST_SECONDS} s"
        yield Row(f"`{command}`", f"{seconds:.1f} s", target, seconds < MOST_SECONDS)
    if not with_run:
        return
    options = f"--ids 1 -n {TOKENS} --bits 16 --ram {RAM_GB} --backend cpu --json".split()
    # All logits are equal, so a sampler could draw a stop id.
    outcome = colibri("run", folder, *options, "--temp", 0)
    tokens = len(json.loads(outcome.output)["ids"])
    yield Row(
        "`run`: tokens", f"{tokens} in {outcome.seconds:.0f} s", f"{TOKENS}", tokens == TOKENS
    )
    peak_gb = outcome.peak_rss_bytes / 1e9
    yield Row("`run`: peak RSS", f"{peak_gb:.2f} GB", f"at most {RAM_GB} GB", peak_gb <= RAM_GB)


def rehearse_mac(folder: Path, memory_gb: int, with_run: bool) -> Iterator[Row]:
    """The stand-in enforces Metal's rules on the host, but holds no weights and runs no kernel."""
    working_set = WORKING_SETS[memory_gb]
    mac = {
        "COLIBRI_STANDIN_MEMORY_GB": memory_gb,
        "COLIBRI_STANDIN_WIRED_LIMIT_MB": working_set,
        "COLIBRI_STANDIN_HOLLOW": 1,
    }
    plan = json.loads(colibri("plan", folder, "--backend", "metal", "--json", **mac).output)["plan"]
    beside = plan["trunk_bytes"] + plan["first_state_bytes"] + plan["first_scratch_bytes"]
    cache, most = plan["held_expert_bytes"], (working_set << 20) - beside
    yield Row(
        f"{memory_gb} GB Mac: cache at {plan['bits']} bits",
        f"{cache / 1e9:.1f} GB",
        f"{LEAST_CACHE_SHARE:.0%} of {most / 1e9:.1f} GB",
        LEAST_CACHE_SHARE * most <= cache <= most,
    )
    if with_run:
        options = f"--ids 1 -n {TOKENS} --bits 16 --temp 0 --exact --backend metal --json".split()
        outcome = colibri("run", folder, *options, **mac)
        tokens = len(json.loads(outcome.output)["ids"])
        yield Row(f"{memory_gb} GB Mac: tokens", f"{tokens}", f"{TOKENS}", tokens == TOKENS)


@click.command()
@click.argument("config", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--run/--no-run", "with_run", default=True, help="Generate too, in 16 GB of memory.")
@click.option(
    "--mac",
    "macs",
    type=click.Choice(list(WORKING_SETS)),
    multiple=True,
    help="Rehearse on the Metal stand-in instead, as a Mac with so many GB.",
)
def main(config: Path, folder: Path, with_run: bool, macs: tuple[int, ...]) -> None:
    """Time `plan` and `check` on FOLDER, and `run` it within a budget.

    CONFIG is the release's config.json. FOLDER is written first if it is absent or empty, which
    takes about 140 MB. The exit status is 1 if a target is missed.
    """
    try:
        if not folder.exists() or not any(folder.iterdir()):
            write_sparse_model(config, folder)
    except (ColibriError, OSError) as error:
        raise click.ClickException(str(error)) from None
    click.echo("| What | Measured | Target | Met |\n|---|---|---|---|")
    all_met, on_macs = True, [rehearse_mac(folder, size, with_run) for size in macs]
    for what, measured, target, met in chain(*on_macs) if macs else rehearse(folder, with_run):
        click.echo(f"| {what} | {measured} | {target} | {'yes' if met else 'NO'} |")
        all_met &= met
    sys.exit(0 if all_met else 1)


if __name__ == "__main__":
    main()
