"""Check that Granite's quantized weights and fast arithmetic stay close to the original."""

import sys
import tempfile
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import click

from benchmarks.workloads import GRANITE_ID
from colibri_py.engine import load_engine
from colibri_py.hub.locate import locate
from colibri_py.options import BACKENDS, Settings
from colibri_py.text import load_tokenizer
from colibri_py.tools.quality import WINDOW, Reference, predictions, text_windows

TOPICS = ("execmodel", "objects", "exceptions", "naming", "types")
CHARACTERS, WINDOWS = 14_000, 4
MB = 10**6


class Target(NamedTuple):
    kl: float
    held_mb: int  # the size of llama.cpp's Q8_0 or Q4_K_M


TARGETS = {8: Target(0.006, 1422), 4: Target(0.078, 822)}


def sample_text() -> str:
    """Some of Python's manual. The published figures are for the wording of Python 3.11."""
    return "\n".join(topics[name] for name in TOPICS)[:CHARACTERS]


def sample_windows(model: Path) -> list[list[int]]:
    tokenizer = load_tokenizer(model)
    if tokenizer is None:
        raise click.ClickException(f"{model} has no tokenizer")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sample.txt")
        path.write_text(sample_text(), encoding="utf-8")
        return text_windows(path, tokenizer, WINDOWS)


@click.command(context_settings={"show_default": True})
@click.option("--granite", default=GRANITE_ID, help="Granite's folder or Hugging Face id.")
@click.option("--backend", type=click.Choice(BACKENDS), default="cpu")
def main(granite: str, backend: str) -> None:
    """Score as `colibri bench --quality` does. Exits with 1 if a target is missed."""
    model = locate(granite)
    windows = sample_windows(model)
    unquantized = Settings(backend=backend, bits=16, exact=True, ctx=WINDOW)
    with closing(load_engine(model, unquantized)) as engine:
        reference = Reference(predictions(engine, windows))
    click.echo("| `--bits` | Held MB | Limit | KL | Limit | Same top token | Perplexity |")
    click.echo("|---|---|---|---|---|---|---|")
    missed = False
    with reference:
        for bits, target in TARGETS.items():
            settings = Settings(backend=backend, bits=bits, ctx=WINDOW)
            with closing(load_engine(model, settings)) as engine:
                quality = reference.judge(predictions(engine, windows))
            held_mb = engine.held_bytes / MB
            click.echo(
                f"| {bits} | {held_mb:,.0f} | {target.held_mb:,} | {quality.kl:.4f} | {target.kl} "
                f"| {quality.same_top_token:.1%} | {quality.perplexity:.2f} |"
            )
            missed |= quality.kl > target.kl or held_mb > target.held_mb
    click.echo(f"\nUnquantized perplexity: {quality.reference_perplexity:.2f}")
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
