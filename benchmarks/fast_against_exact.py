"""Report how far fast arithmetic is from exact on the same weights. It needs no tokenizer."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import click
import numpy as np

from colibri_py.engine import Cursor, Engine, load_engine
from colibri_py.options import BACKENDS, BITS, Settings
from colibri_py.tools.quality import Prediction, Reference

COUNT = click.IntRange(min=1)


def random_ids(engine: Engine, count: int) -> list[int]:
    return [
        int(token) for token in np.random.default_rng(0).integers(engine.vocab_size, size=count)
    ]


def prefill(cursor: Cursor, ids: list[int], prompt_tokens: int) -> Iterator[Prediction]:
    logits = cursor.prefill(ids[:prompt_tokens], all_logits=True)
    return map(Prediction, logits, ids[1:])


def decode(cursor: Cursor, ids: list[int]) -> Iterator[Prediction]:
    """Goes on from where the cursor is, a token at a time."""
    for token, following in pairwise(ids[len(cursor.sequence.ids) :]):
        yield Prediction(cursor.decode(token)[0], following)


@click.command(context_settings={"show_default": True})
@click.argument("model", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--backend", type=click.Choice(BACKENDS), default="auto", help="For both runs.")
@click.option("--bits", type=click.Choice(BITS), default=4)
@click.option("-p", "--prompt-tokens", type=COUNT, default=256, help="All of them are scored.")
@click.option("-n", "--tokens", type=COUNT, default=64, help="Decode steps after the prompt.")
def main(model: Path, backend: str, bits: int, prompt_tokens: int, tokens: int) -> None:
    """Both runs take the same seeded random ids, with one model in memory at a time."""
    fast = Settings(backend=backend, bits=bits, ctx=prompt_tokens + tokens)
    with closing(load_engine(model, replace(fast, exact=True, cache_bits=None))) as engine:
        cursor, ids = Cursor(engine), random_ids(engine, prompt_tokens + tokens + 1)
        exact_prefill = Reference(prefill(cursor, ids, prompt_tokens))
        exact_decode = Reference(decode(cursor, ids))
    with exact_prefill, exact_decode, closing(load_engine(model, fast)) as engine:
        click.echo(engine.summary, err=True)
        cursor = Cursor(engine)
        phases = {
            "Prefill": exact_prefill.judge(prefill(cursor, ids, prompt_tokens)),
            "Decode": exact_decode.judge(decode(cursor, ids)),
        }
    click.echo("| Phase | Tokens | KL | Standard error | Same top token |\n|---|---|---|---|---|")
    for phase, quality in phases.items():
        click.echo(
            f"| {phase} | {quality.scored_tokens} | {quality.kl:.2e} | {quality.kl_error:.1e} "
            f"| {quality.same_top_token:.1%} |"
        )


if __name__ == "__main__":
    main()
