"""Check that caches in half precision keep Granite close to the original, in a long text too."""

import sys
from contextlib import closing
from pydoc_data.topics import topics

import click

from benchmarks.quality import sample_windows
from benchmarks.workloads import GRANITE_ID
from colibri_py.engine import load_engine
from colibri_py.hub.locate import locate
from colibri_py.options import BACKENDS, Settings
from colibri_py.text import load_tokenizer
from colibri_py.tools.quality import Reference, predictions

LONG_TOKENS = 8192
MOST_KL = 0.004


@click.command(context_settings={"show_default": True})
@click.option("--granite", default=GRANITE_ID, help="Granite's folder or Hugging Face id.")
@click.option("--backend", type=click.Choice(BACKENDS), default="cpu")
def main(granite: str, backend: str) -> None:
    """The defaults against exact arithmetic on the stored weights. Exits with 1 on a miss."""
    model = locate(granite)
    tokenizer = load_tokenizer(model)
    if tokenizer is None:
        raise click.ClickException(f"{model} has no tokenizer")
    long_text = tokenizer.encode_prompt(topics["specialnames"])[:LONG_TOKENS]
    click.echo("| Tokens | Scored | KL | Standard error | Limit | Same top token |")
    click.echo("|---|---|---|---|---|---|")
    missed = False
    for windows in sample_windows(model), [long_text]:
        with closing(load_engine(model, Settings(backend, bits=16, exact=True))) as engine:
            reference = Reference(predictions(engine, windows))
        with reference, closing(load_engine(model, Settings(backend, bits=8))) as engine:
            quality = reference.judge(predictions(engine, windows))
        click.echo(
            f"| {len(windows[0]):,} | {quality.scored_tokens:,} | {quality.kl:.4f} "
            f"| {quality.kl_error:.4f} | {MOST_KL} | {quality.same_top_token:.1%} |"
        )
        missed |= quality.kl > MOST_KL
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
