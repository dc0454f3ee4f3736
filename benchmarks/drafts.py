"""Time replies with and without drafts, beside llama.cpp's drafting from n-grams."""

import json
import sys
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple
from urllib.request import Request

import click

import colibri_py
from benchmarks.clients import FILE, open_url, serving
from benchmarks.drafts_work import EDIT, WORKS, Work
from benchmarks.workloads import GRANITE_ID
from colibri_py.generate.drafting.gate import Gate
from colibri_py.memory.budget import GB

CACHED_SHARE = 0.25  # of the experts, where they stream
DRAFTERS = ("none", "ngram-simple", "ngram-mod", "ngram-cache")  # llama.cpp's
_TURN = 16  # tokens that one reply makes before the other's turn, since a machine's speed drifts


class Outcome(NamedTuple):
    prompt_ids: list[int]
    drafted_tok_s: float
    is_met: bool


def replies(work: Work, model: colibri_py.Model) -> list[tuple[colibri_py.Result, float]]:
    """Without drafts and with them: the result, and its tokens a second after the first.

    One engine makes both, since two would differ by a tenth through where their memory lies.
    """
    chat = [{"role": "user", "content": work.question}]
    gates = None, Gate(model._engine)  # which knows nothing of costs yet
    streams = [model.stream_chat(chat, temperature=0, max_tokens=work.most_tokens) for _ in gates]
    seconds = [0.0] * len(streams)
    for stream in streams:
        next(stream)
    while not all(stream.is_over for stream in streams):
        for place, stream in enumerate(streams):
            model._scheduler.gate, started = gates[place], perf_counter()
            for _ in range(_TURN):
                next(stream, None)
            seconds[place] += perf_counter() - started
    return [(s.result, (len(s.ids) - 1) / took) for s, took in zip(streams, seconds, strict=True)]


def report(work: Work, model: colibri_py.Model, streamed: bool, rounds: int) -> Outcome:
    speeds = []
    for _ in range(rounds):
        (expected, plain), (result, drafted) = replies(work, model)
        if result.ids != expected.ids:
            raise click.ClickException(f"drafts changed the reply of: {work.title}")
        speeds.append((plain, drafted, drafted / plain))
    plain, drafted, times = map(median, zip(*speeds, strict=True))
    stats, target = result.stats, work.targets[streamed]
    cells = [work.title, "A quarter cached" if streamed else "In memory", f"{plain:.1f}"]
    cells += [f"{drafted:.1f}", f"{times:.2f}", str(target), str(stats.generated_tokens)]
    click.echo(f"| {' | '.join(cells)} | {stats.accepted_tokens} of {stats.drafted_tokens} |")
    return Outcome(result.prompt_ids, drafted, times >= target)


def peer_speed(server: Path, gguf: Path, drafter: str, prompt_ids: list[int]) -> float:
    """From a new server, since some of its drafters would remember an earlier reply."""
    with serving(server, "-m", gguf, "-np", 1, "-c", 4096, "--spec-type", drafter) as url:
        body = {"prompt": prompt_ids, "temperature": 0, "n_predict": EDIT.most_tokens}
        headers = {"Content-Type": "application/json"}
        with open_url(Request(f"{url}/completion", json.dumps(body).encode(), headers)) as answer:
            return float(json.load(answer)["timings"]["predicted_per_second"])


@click.command(context_settings={"show_default": True})
@click.option("--granite", default=GRANITE_ID, help="Granite's folder or Hugging Face id.")
@click.option("--llama-server", type=FILE, help="The program, to be given --gguf.")
@click.option("--gguf", type=FILE, help="Granite in Q8_0.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, help="With all experts in memory.")
def main(granite: str, llama_server: Path | None, gguf: Path | None, rounds: int) -> None:
    """Exits with 1 if a target is missed, or one of llama.cpp's drafters is ahead."""
    if bool(llama_server) != bool(gguf):
        raise click.UsageError("--llama-server and --gguf go together")
    load = partial(colibri_py.load, granite, backend="cpu", reuse=False)
    click.echo("| Work | Experts | Plain | Drafted | Times | Target | Tokens | Accepted |")
    click.echo("|---" * 8 + "|")
    with load() as model:
        outcomes = [report(work, model, False, rounds) for work in WORKS]
        cache = CACHED_SHARE * model._engine.plan.expert_bytes / GB
    edit, peers = outcomes[WORKS.index(EDIT)], {}
    if llama_server and gguf:
        peers = {each: peer_speed(llama_server, gguf, each, edit.prompt_ids) for each in DRAFTERS}
    with load(expert_cache=cache) as model:
        outcomes += [report(work, model, True, 1) for work in WORKS]
    for drafter, speed in peers.items():
        click.echo(f"{EDIT.title}, by llama.cpp with --spec-type {drafter}: {speed:.1f}")
    is_ahead = edit.drafted_tok_s > max(peers.values(), default=0)
    sys.exit(0 if is_ahead and all(outcome.is_met for outcome in outcomes) else 1)


if __name__ == "__main__":
    main()
