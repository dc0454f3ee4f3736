"""Check that Granite's quantized weights, caches and fast arithmetic stay close to the original."""

import sys
import tempfile
from collections.abc import Sequence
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
from colibri_py.tools.quality import Reference, predictions, text_windows

TOPICS = ("execmodel", "objects", "exceptions", "naming", "types")
CHARACTERS, WINDOWS = 14_000, 4
MB = 10**6


class Row(NamedTuple):
    bits: int
    cache_bits: int
    most_kl: float
    most_mb: int  # held; the size of llama.cpp's Q8_0 or Q4_K_M


# 8-bit caches miss the limit that the default caches keep, which is why they are not the default.
ROWS = Row(8, 16, 0.004, 1422), Row(8, 8, 0.006, 1422), Row(4, 16, 0.07, 822)
LONG_ROWS = ROWS[:2]  # a long text tries the caches, and not the weights
LONG_TOKENS = 8192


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


def long_window(model: Path) -> list[int]:
    tokenizer = load_tokenizer(model)
    assert tokenizer
    return tokenizer.encode_prompt(topics["specialnames"])[:LONG_TOKENS]


def score(model: Path, backend: str, windows: list[list[int]], rows: Sequence[Row]) -> bool:
    """Prints the rows, and returns whether all are within their limits."""
    tokens, is_met = len(windows[0]), True
    unquantized = Settings(backend=backend, bits=16, exact=True, ctx=tokens)
    with closing(load_engine(model, unquantized)) as engine:
        reference = Reference(predictions(engine, windows))
    with reference:
        for bits, cache_bits, most_kl, most_mb in rows:
            settings = Settings(backend=backend, bits=bits, cache_bits=cache_bits, ctx=tokens)
            with closing(load_engine(model, settings)) as engine:
                quality = reference.judge(predictions(engine, windows))
            held_mb = engine.held_bytes / MB
            click.echo(
                f"| {tokens:,} | {bits} | {cache_bits} | {held_mb:,.0f} | {most_mb:,} "
                f"| {quality.kl:.4f} | {quality.kl_error:.4f} | {most_kl} "
                f"| {quality.same_top_token:.1%} "
                f"| {quality.perplexity:.2f} | {quality.reference_perplexity:.2f} |"
            )
            is_met &= quality.kl <= most_kl and held_mb <= most_mb
    return is_met


@click.command(context_settings={"show_default": True})
@click.option("--granite", default=GRANITE_ID, help="Granite's folder or Hugging Face id.")
@click.option("--backend", type=click.Choice(BACKENDS), default="cpu")
@click.option("--long/--no-long", default=True, help="Also score the end of 8,192 tokens.")
def main(granite: str, backend: str, long: bool) -> None:
    """Score as `colibri bench --quality` does. Exits with 1 if a target is missed."""
    model = locate(granite)
    windows = sample_windows(model)
    click.echo(
        "| Window | `--bits` | `--cache-bits` | Held MB | Limit | KL | Standard error | Limit "
        "| Same top token | Perplexity | Unquantized |"
    )
    click.echo("|---" * 11 + "|")
    is_met = score(model, backend, windows, ROWS)
    if long:
        is_met &= score(model, backend, [long_window(model)], LONG_ROWS)
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
