"""Time a GPU on the slice and on all 93 layers, against the targets for an H100."""

import sys
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.engines import run_for_json


class Case(NamedTuple):
    name: str
    arguments: list[str]
    target_tok_s: int | None


def cases(slice_folder: Path) -> list[Case]:
    synthetic = ["--synthetic", "kimi-k3", "--experts", "16"]
    return [
        Case("The slice", [str(slice_folder), "-n", "128"], 505),  # llama.cpp's figure
        Case("The slice, `--exact`", [str(slice_folder), "-n", "128", "--exact"], None),
        Case("93 layers, 16 experts", synthetic, 20),
    ]


@click.command(context_settings={"show_default": True})
@click.argument("slice_folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--backend", type=click.Choice(["cuda", "metal"]), default="cuda")
def main(slice_folder: Path, backend: str) -> None:
    """Needs 62 GB of GPU memory. Exits with 1 if decoding misses a target."""
    click.echo("| Workload | Prefill tok/s | Decode tok/s | Target | Launches | GPU busy |")
    click.echo("|---|---|---|---|---|---|")
    missed = False
    for name, arguments, target in cases(slice_folder):
        options = ["--backend", backend, "--bits", "4", "--json"]
        report = run_for_json([sys.executable, "-m", "colibri_py", "bench", *arguments, *options])
        click.echo(
            f"| {name} | {report['prefill_tok_s']:,.0f} | {report['decode_tok_s']:.1f} "
            f"| {target or ''} | {report['kernel_launches_per_token']:,.0f} "
            f"| {report['gpu_busy_share']:.0%} |"
        )
        missed |= report["decode_tok_s"] < (target or 0)
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
