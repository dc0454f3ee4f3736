"""Check that a model keeps within each memory budget, and gives the tokens of a resident run."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import click

# A prompt this long asks for nearly every expert of the slice, and so fills any cache.
PROMPT = " ".join(str(token) for token in range(100, 148))
NEW_TOKENS = 12


class Run(NamedTuple):
    result: dict[str, Any]
    peak_bytes: int


def run(model: Path, bits: int, ram: float | None) -> Run:
    options = f"--backend cpu --exact --temp 0 --json --bits {bits} -n {NEW_TOKENS}".split()
    budget = [] if ram is None else ["--ram", str(ram)]
    command = [sys.executable, "-m", "colibri_py", "run", str(model), "--ids", PROMPT]
    with subprocess.Popen([*command, *options, *budget], stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise click.ClickException(f"the run with --ram {ram} failed")
    return Run(json.loads(output), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


@click.command(context_settings={"show_default": True})
@click.argument("model", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--bits", default=4)
@click.option("--ram", "budgets", type=float, multiple=True, default=[2, 4, 8], help="In GB.")
def main(model: Path, bits: int, budgets: tuple[float, ...]) -> None:
    """Run MODEL in exact arithmetic within each budget. Exits with 1 if one is not kept."""
    runs = {ram: run(model, bits, ram) for ram in budgets}  # first, so that one of them prepares
    resident = run(model, bits, None)
    if resident.result["stats"]["disk_bytes"]:
        raise click.ClickException(f"{model} does not fit in this machine's memory")

    click.echo("| `--ram` | Peak GB | Read GB | Same tokens |\n|---|---|---|---|")
    failed = False
    for ram, (result, peak_bytes) in runs.items():
        same = result["ids"] == resident.result["ids"]
        read = result["stats"]["disk_bytes"] / 1e9
        click.echo(f"| {ram:g} | {peak_bytes / 1e9:.2f} | {read:.1f} | {'yes' if same else 'no'} |")
        failed |= not same or peak_bytes > ram * 1e9
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
