"""Print what `colibri plan` would estimate for a model on machines that are not at hand."""

from pathlib import Path
from typing import NamedTuple

import click

from colibri_py.errors import ColibriError
from colibri_py.memory.budget import GB, card_budget, plannable_memory, size_text
from colibri_py.memory.planner import make_plan
from colibri_py.models.families import build
from colibri_py.options import Settings
from colibri_py.runtime.backend import cpu_backend
from colibri_py.tools.forecast.estimate import Bandwidths, estimate
from colibri_py.tools.forecast.sizes import token_work
from colibri_py.weights.config import Config
from colibri_py.weights.sources.config_only import ConfigSource


class Machine(NamedTuple):
    """Every figure is an assumption. `ram` is about what macOS lets the GPU keep."""

    name: str
    ram: int
    bits: int
    memory_gb_s: int
    drive_gb_s: int
    vram: int | None = None


BUS_GB_S = 25  # 16 lanes of PCIe 4
PC_MEMORY_GB_S = 60

MACHINES = [
    Machine("64 GB Mac", ram=48, bits=4, memory_gb_s=300, drive_gb_s=6),
    Machine("128 GB Mac", ram=96, bits=4, memory_gb_s=400, drive_gb_s=6),
    Machine("128 GB Mac", ram=96, bits=8, memory_gb_s=400, drive_gb_s=6),
    Machine(
        "128 GB PC, `--vram 22` of 24", ram=112, bits=4, memory_gb_s=800, drive_gb_s=6, vram=22
    ),
]
HEADINGS = [
    "Machine",
    "--ram",
    "--bits",
    "Memory",
    "Drive",
    "Trunk",
    "Cache",
    "Hits",
    "Disk a token",
    "tok/s",
    "Bound",
]


def both_tiers(own: int, in_host: int) -> str:
    return size_text(own) + (f", and {size_text(in_host)} in RAM" if in_host else "")


def cells(config: Config, machine: Machine) -> list[str]:
    settings = Settings(ram=machine.ram, vram=machine.vram, bits=machine.bits, threads=12)
    source = ConfigSource(config)
    model = build(source)
    budget = plannable_memory(cpu_backend(threads=1), settings)
    plan = make_plan(model, source, settings, card_budget(settings, 0) if machine.vram else budget)
    gb_s = machine.memory_gb_s, machine.drive_gb_s, BUS_GB_S, PC_MEMORY_GB_S
    speeds = Bandwidths(*(figure * GB for figure in gb_s))
    speed = estimate(plan, token_work(model, source, plan), speeds)
    return [
        machine.name,
        str(machine.ram),
        str(machine.bits),
        f"{machine.memory_gb_s} GB/s",
        f"{machine.drive_gb_s} GB/s",
        both_tiers(plan.resident_trunk_bytes, plan.host.trunk_bytes),
        both_tiers(plan.held_expert_bytes, plan.host.expert_bytes),
        f"{speed.expert_hit_rate:.0%}",
        size_text(speed.disk_bytes_per_token),
        f"{speed.tok_s:.2f}",
        speed.bound,
    ]


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    """Print a Markdown table of estimates for the model whose config.json is in FOLDER."""
    try:
        rows = [cells(Config.read(folder), machine) for machine in MACHINES]
    except ColibriError as error:
        raise click.ClickException(str(error)) from None
    for row in (HEADINGS, ["---"] * len(HEADINGS), *rows):
        click.echo(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
