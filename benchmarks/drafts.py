"""Time replies with and without drafts, beside llama.cpp's drafting from n-grams."""

import json
import sys
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from urllib.request import Request

import click

import colibri_py
from benchmarks.clients import FILE, open_url, serving
from benchmarks.drafts_work import EDIT, WORKS, Work
from benchmarks.workloads import GRANITE_ID
from colibri_py.memory.budget import GB

MOST_TOKENS = 400
CACHED_SHARE = 0.25  # of the experts, where they stream
PEER_DRAFTERS = ("none", "ngram-simple", "ngram-mod", "ngram-cache")
_TURN = 16  # tokens that one model makes before the other's turn, since a machine's speed drifts


def replies(work: Work, models: list[colibri_py.Model]) -> list[tuple[colibri_py.Result, float]]:
    """Each model's result, and its tokens a second after the first."""
    chat = [{"role": "user", "content": work.question}]
    streams = [m.stream_chat(chat, temperature=0, max_tokens=MOST_TOKENS) for m in models]
    seconds = [0.0] * len(streams)
    for stream in streams:
        next(stream)
    while not all(stream.is_over for stream in streams):
        for place, stream in enumerate(streams):
            started = perf_counter()
            for _ in range(_TURN):
                next(stream, None)
            seconds[place] += perf_counter() - started
    return [(s.result, (len(s.ids) - 1) / took) for s, took in zip(streams, seconds, strict=True)]


def peer_speed(server: Path, gguf: Path, drafter: str, prompt_ids: list[int]) -> float:
    """From a new server, since some of its drafters would remember an earlier reply."""
    with serving(server, "-m", gguf, "-np", 1, "-c", 4096, "--spec-type", drafter) as url:
        body = {"prompt": prompt_ids, "temperature": 0, "n_predict": MOST_TOKENS}
        headers = {"Content-Type": "application/json"}
        with open_url(Request(f"{url}/completion", json.dumps(body).encode(), headers)) as answer:
            return float(json.load(answer)["timings"]["predicted_per_second"])


@click.command(context_settings={"show_default": True})
@click.option("--granite", default=GRANITE_ID, help="Granite's folder or Hugging Face id.")
@click.option("--llama-server", type=FILE, help="The program, to be given --gguf.")
@click.option("--gguf", type=FILE, help="Granite in Q8_0.")
@click.option("--rounds", type=click.IntRange(min=1), default=3)
def main(granite: str, llama_server: Path | None, gguf: Path | None, rounds: int) -> None:
    """Each round loads the model anew, so nothing is known of costs. Exits with 1 on a miss."""
    if bool(llama_server) != bool(gguf):
        raise click.UsageError("--llama-server and --gguf go together")
    click.echo(
        "| Work | Experts | Plain | Drafted | Times | Target | Accepted |\n" + "|---" * 7 + "|"
    )
    is_met, cache, edited = True, None, None
    for streamed, experts in enumerate(("In memory", "A quarter cached")):
        load = partial(colibri_py.load, granite, backend="cpu", expert_cache=cache)
        for work in WORKS:
            speeds = []
            for _ in range(rounds):
                with load(no_draft=True) as one, load() as other:
                    (expected, plain), (result, drafted) = replies(work, [one, other])
                    expert_bytes = one._engine.plan.expert_bytes
                if result.ids != expected.ids:
                    raise click.ClickException(f"drafts changed the reply of: {work.title}")
                speeds.append((plain, drafted, drafted / plain))
            plain, drafted, times = map(median, zip(*speeds, strict=True))
            kept = f"{result.stats.accepted_tokens} of {result.stats.drafted_tokens}"
            figures = f"{plain:.1f} | {drafted:.1f} | {times:.2f} | {work.targets[streamed]}"
            click.echo(f"| {work.title} | {experts} | {figures} | {kept}, in {len(result.ids)} |")
            is_met &= times >= work.targets[streamed]
            edited = edited or (result.prompt_ids, drafted)
        cache = CACHED_SHARE * expert_bytes / GB
    if llama_server and gguf and edited:
        click.echo(f"\n| llama.cpp's drafter | {EDIT.title} |\n|---|---|")
        for drafter in PEER_DRAFTERS:
            speed = peer_speed(llama_server, gguf, drafter, edited[0])
            click.echo(f"| {drafter} | {speed:.1f} |")
            is_met &= edited[1] > speed
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
