"""Time a GPU on the slice, on OLMoE's shape and on all 93 layers, against the H100's targets."""

import sys
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.engines import run_for_json
from benchmarks.workloads import PHASES
from colibri_py.runtime.backend import gpu_backend
from colibri_py.runtime.bus import upload_seconds

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
Pair = tuple[float | None, float | None]  # tokens a second, in prefill and in decode
_NONE: Pair = None, None
_UPLOAD_BYTES = 256 << 20


class Case(NamedTuple):
    work: str
    flags: str
    targets: Pair = _NONE
    llama: Pair = _NONE  # measured earlier on an H100: see docs/benchmarks.md


_FEW, _LONG, _DEEP = "-p 4 -n 128 -r 9", "-p 2048", "-d 32768 -p 512 -n 64 -r 2"
_IN_RAM = "-p 2048 --ctx 2200 --vram"
SLICE = [
    Case("4 rows", _FEW, (1600, 900), (957, 503)),
    Case("2,048 tokens", _LONG, (18_000, None), (13_017, None)),
    Case("at depth 32,768", _DEEP, (8700, 600), (6673, 463)),
    Case("experts in RAM", f"{_IN_RAM} 3", (10_000, 80), (6762, 60.4)),
    Case("`--exact`", "-n 128 --exact"),
]
OLMOE = [
    Case("4 rows", _FEW, (2200, 1200), (1484, 851)),
    Case("2,048 tokens", _LONG, (52_000, None), (33_232, None)),
    Case("at depth 32,768", _DEEP, (8200, 460), (7788, 370)),
    Case("at depth 32,768, `--cache-bits 8`", f"{_DEEP} --cache-bits 8"),
    Case("experts in RAM", f"{_IN_RAM} 2", (20_000, 115), (15_345, 105)),
]
ALL_LAYERS = Case("16 experts, 512 tokens", "--experts 16 -p 512 -r 2", (None, 38))


def _cell(speed: float | None) -> str:
    return "" if speed is None else f"{speed:,.{0 if speed >= 100 else 1}f}"


@click.command(context_settings={"show_default": True})
@click.argument("slice_folder", type=FOLDER)
@click.argument("olmoe_folder", type=FOLDER)
@click.option("--backend", type=click.Choice(["cuda", "metal"]), default="cuda")
def main(slice_folder: Path, olmoe_folder: Path, backend: str) -> None:
    """Needs 62 GB of GPU memory. Exits with 1 if a target is missed."""
    runs = [("The slice", [str(slice_folder)], case) for case in SLICE]
    runs += [("OLMoE's shape", [str(olmoe_folder)], case) for case in OLMOE]
    runs.append(("93 layers", ["--synthetic", "kimi-k3"], ALL_LAYERS))
    columns = [f"{phase.title()} tok/s | llama.cpp | Target" for phase in PHASES]
    click.echo(f"| Workload | {' | '.join(columns)} | Launches | Peak GB |\n|{'---|' * 9}")
    missed = False
    for name, model, case in runs:
        options = [*case.flags.split(), "--backend", backend, "--bits", "4", "--json"]
        report = run_for_json([sys.executable, "-m", "colibri_py", "bench", *model, *options])
        cells = [f"{name}, {case.work}"]
        for phase, llama, target in zip(PHASES, case.llama, case.targets, strict=True):
            speed = report[f"{phase}_tok_s"]
            cells += map(_cell, (speed, llama, target))
            missed |= speed < (target or 0)
        peak = report["peak_vram_bytes"] or report["peak_rss_bytes"]
        cells += [_cell(report["kernel_launches_per_token"]), f"{peak / 1e9:.2f}"]
        click.echo(f"| {' | '.join(cells)} |")
    card = gpu_backend(backend)
    if not card.uses_host_memory:  # It differs from host to host, and bounds the experts in RAM.
        seconds = upload_seconds(card, card.buffer(_UPLOAD_BYTES), _UPLOAD_BYTES)
        click.echo(f"\nThe bus carries {_UPLOAD_BYTES / seconds / 1e9:.0f} GB/s.")
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
