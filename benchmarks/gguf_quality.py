"""Check that a GGUF file of Granite loses no more in colibri than it does in llama.cpp."""

import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

import click
import numpy as np

from benchmarks.engines import find_llama_bench
from benchmarks.quality import WINDOWS, sample_text
from benchmarks.workloads import GRANITE, GRANITE_ID
from colibri_py.engine import load_engine
from colibri_py.hub.locate import locate
from colibri_py.options import Settings
from colibri_py.tools.quality import WINDOW, Prediction, Reference, predictions

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_SAVED_RANGE = 16  # llama-perplexity raises a logit that is further below the best


def llama_predictions(program: Path, model: Path) -> tuple[list[list[int]], list[Prediction]]:
    """The windows that llama-perplexity makes of the sample, and what it predicts in them."""
    with tempfile.TemporaryDirectory() as folder:
        text, saved = Path(folder, "sample.txt"), Path(folder, "logits")
        text.write_text(sample_text(), encoding="utf-8")
        command: list[Path | str] = [
            program,
            "-m",
            model,
            "-f",
            text,
            "--kl-divergence-base",
            saved,
        ]
        result = subprocess.run(
            [*command, "-c", str(WINDOW), "--chunks", str(WINDOWS)], capture_output=True
        )
        if result.returncode != 0:
            raise click.ClickException(result.stderr[-2000:].decode(errors="replace"))
        with saved.open("rb") as file:
            _, vocabulary, count = np.fromfile(file, np.int32, 3, offset=len("_logits_"))
            windows = np.fromfile(file, np.int32, count * WINDOW).reshape(count, WINDOW)
            record = [("step", "f4"), ("least", "f4"), ("codes", "u2", (vocabulary + 1) // 2 * 2)]
            rows = np.fromfile(file, record)
    logits = (row["least"] + row["step"] * row["codes"][:vocabulary] for row in rows)
    return windows.tolist(), list(
        map(Prediction, logits, windows[:, WINDOW // 2 + 1 :].ravel().tolist())
    )


def _as_saved(predicted: Iterable[Prediction]) -> Iterator[Prediction]:
    """Every side gets llama-perplexity's floor, so that it counts against none."""
    for logits, next_id in predicted:
        yield Prediction(np.maximum(logits, logits.max() - _SAVED_RANGE), next_id)


def _ours(model: Path, windows: list[list[int]], settings: Settings) -> list[Prediction]:
    with closing(load_engine(model, settings)) as engine:
        return list(_as_saved(predictions(engine, windows)))


@click.command(context_settings={"show_default": True})
@click.option(
    "--llama", type=FOLDER, required=True, help="A llama.cpp with llama-perplexity built."
)
@click.option("--gguf", type=FOLDER, required=True, help="Holds granite-Q8_0.gguf and the like.")
@click.option("--granite", default=GRANITE_ID, help="Granite's folder or Hugging Face id.")
def main(llama: Path, gguf: Path, granite: str) -> None:
    """Exits with 1 if our KL is the higher one, from the original or from the file's own values."""
    program = find_llama_bench(llama).with_name("llama-perplexity")
    exact = Settings(backend="cpu", ctx=WINDOW, exact=True)
    click.echo("| File | KL from | colibri | llama.cpp | Standard error |\n" + "|---" * 5 + "|")
    is_met = True
    for file_type in "Q8_0", "Q4_K_M":
        model = GRANITE.gguf(gguf, file_type)
        windows, theirs = llama_predictions(program, model)
        ours = _ours(model, windows, Settings(backend="cpu", ctx=WINDOW))
        truths = {
            "the original": (
                locate(granite),
                Settings(backend="cpu", ctx=WINDOW, exact=True, bits=16),
            ),
            "the file in exact arithmetic": (model, exact),
        }
        for name, (path, settings) in truths.items():
            with Reference(_ours(path, windows, settings)) as truth:
                own, peer = truth.judge(ours), truth.judge(theirs)
            click.echo(
                f"| {file_type} | {name} | {own.kl:.4f} | {peer.kl:.4f} | {own.kl_error:.4f} |"
            )
            is_met &= own.kl <= peer.kl
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
