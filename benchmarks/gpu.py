"""Time a GPU on the slice and on all 93 layers, against the targets for an H100."""

import sys
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.engines import run_for_json


class Case(NamedTuple):
    name: str
    arguments: list[str]
    decode_target: int | None = None
    prefill_target: int | None = None


def cases(slice_folder: Path) -> list[Case]:
    synthetic = ["--synthetic", "kimi-k3", "--experts", "16", "-p", "512", "-r", "2"]
    long_prompt = [str(slice_folder), "-p", "2048"]
    return [
        Case("The slice, 128 tokens", [str(slice_folder), "-n", "128"], decode_target=750),
        Case("The slice, 2,048 tokens", long_prompt, prefill_target=16_000),
        Case("The slice, `--exact`", [str(slice_folder), "-n", "128", "--exact"]),
        Case(
            "The slice, `--vram 2`, experts in RAM",
            [*long_prompt, "--vram", "2", "-n", "8"],
            prefill_target=1000,
        ),
        Case("93 layers, 16 experts", synthetic, decode_target=32),
    ]


@click.command(context_settings={"show_default": True})
@click.argument("slice_folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--backend", type=click.Choice(["cuda", "metal"]), default="cuda")
def main(slice_folder: Path, backend: str) -> None:
    """Needs 62 GB of GPU memory. Exits with 1 if a target is missed."""
    click.echo("| Workload | Prefill tok/s | Target | Decode tok/s | Target | Launches | Peak GB |")
    click.echo("|---|---|---|---|---|---|---|")
    missed = False
    for name, arguments, decode_target, prefill_target in cases(slice_folder):
        options = ["--backend", backend, "--bits", "4", "--json"]
        report = run_for_json([sys.executable, "-m", "colibri_py", "bench", *arguments, *options])
        click.echo(
            f"| {name} | {report['prefill_tok_s']:,.0f} | {prefill_target or ''} "
            f"| {report['decode_tok_s']:.1f} | {decode_target or ''} "
            f"| {report['kernel_launches_per_token']:,.0f} "
            f"| {(report['peak_vram_bytes'] or report['peak_rss_bytes']) / 1e9:.2f} |"
        )
        missed |= report["decode_tok_s"] < (decode_target or 0)
        missed |= report["prefill_tok_s"] < (prefill_target or 0)
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
