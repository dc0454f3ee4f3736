"""Draw our speed against llama.cpp's, from the tables in docs/benchmarks.md."""

import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import click
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

DOCS = Path(__file__).parent.parent / "docs"
COLUMNS = {"Decode": "Decode tok/s", "Prefill": "Prefill tok/s"}  # each is followed by PEER's
PEER = "llama.cpp"
OUR_COLOUR, PEER_COLOUR = "#12866f", "#b9bec4"
BAR = 0.38

_NUMBER = re.compile(r"\d[\d,]*(\.\d+)?")


class Pair(NamedTuple):
    """Tokens a second."""

    ours: float
    theirs: float


Speeds = dict[str, dict[str, Pair]]  # by workload, then by phase


def table_rows(markdown: str) -> Iterator[tuple[str, list[str], list[str]]]:
    """Each row of each table, after the heading of its section and the header of its table."""
    heading = ""
    header: list[str] = []
    for line in markdown.splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if line.startswith("## "):
            heading = line.removeprefix("## ")
        if not line.startswith("|"):
            header = []
        elif not header:
            header = cells
        elif "---" not in line:
            yield heading, header, cells


def read_speeds(markdown: str) -> Speeds:
    """The figures that have one of llama.cpp's beside them."""
    speeds: Speeds = {}
    for heading, header, cells in table_rows(markdown):
        name = f"{heading.split(',')[0]}: {cells[0].replace('`', '')}"
        if "Bits" in header:
            name += f", {cells[header.index('Bits')]} bits"
        for phase, column in COLUMNS.items():
            if (column, PEER) not in pairwise(header):
                continue
            index = header.index(column)
            ours, theirs = _number(cells[index]), _number(cells[index + 1])
            if ours and theirs:
                speeds.setdefault(name, {})[phase] = Pair(ours, theirs)
    return speeds


def _number(cell: str) -> float | None:
    match = _NUMBER.match(cell)
    return float(match[0].replace(",", "")) if match else None


def draw_phase(axes: Axes, speeds: Speeds, phase: str) -> None:
    """Speeds span three orders of magnitude, so each pair is scaled to llama.cpp's."""
    pairs = {row: each[phase] for row, each in enumerate(speeds.values()) if phase in each}
    ratios = [pair.ours / pair.theirs for pair in pairs.values()]
    ours = axes.barh([row - BAR / 2 for row in pairs], ratios, BAR, color=OUR_COLOUR)
    theirs = axes.barh([row + BAR / 2 for row in pairs], 1, BAR, color=PEER_COLOUR)
    labels = [f"{pair.ours:,g} ({pair.ours / pair.theirs:.1f}x)" for pair in pairs.values()]
    axes.bar_label(ours, labels, padding=3)
    axes.bar_label(theirs, [f"{pair.theirs:,g}" for pair in pairs.values()], padding=3)
    axes.set(title=f"{phase}, tokens a second", xticks=[], xlim=(0, 1.45 * max([1, *ratios])))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(speeds: Speeds) -> Figure:
    figure = Figure(figsize=(8, 0.8 + 0.45 * len(speeds)), layout="constrained")
    panels = figure.subplots(1, len(COLUMNS), sharey=True)
    for axes, phase in zip(panels, COLUMNS, strict=True):
        draw_phase(axes, speeds, phase)
    panels[0].set_yticks(range(len(speeds)), [textwrap.fill(name, 32) for name in speeds])
    panels[0].invert_yaxis()
    keys = [Patch(color=OUR_COLOUR, label="colibri"), Patch(color=PEER_COLOUR, label=PEER)]
    figure.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False)
    return figure


@click.command()
@click.option(
    "--source",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    default=DOCS / "benchmarks.md",
)
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), default=DOCS / "speed.svg")
def main(source: Path, out: Path) -> None:
    """Write docs/speed.svg, or a PNG if --out ends so."""
    speeds = read_speeds(source.read_text(encoding="utf-8"))
    if not speeds:
        raise click.ClickException(f"{source} has no table with a column for {PEER}")
    # Text stays text, which keeps the file small, and the same tables give the same bytes.
    with matplotlib.rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "speed"}):
        draw(speeds).savefig(out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
