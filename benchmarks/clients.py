"""Time a server under several clients, beside llama-server, and behind another's long prompt."""

import json
import random
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple
from urllib.request import ProxyHandler, Request, build_opener

import click

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
PROMPT_TOKENS, LONG_PROMPT_TOKENS = 16, 8000
TARGET_CLIENTS, TARGET_GAIN = 8, 1.8
_IDS = range(1000, 20_000)
_START_S = 300
open_url = build_opener(ProxyHandler({})).open


class Answer(NamedTuple):
    first_token_s: float
    tokens: int


@contextmanager
def serving(*command: object) -> Iterator[str]:
    """Gives the server's address, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments, url = [*map(str, command), "--port", str(port)], f"http://127.0.0.1:{port}"
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + _START_S
            while not _is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise click.ClickException(f"this did not start: {' '.join(arguments)}")
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


def _is_healthy(url: str) -> bool:
    with suppress(OSError), open_url(f"{url}/health", timeout=1):
        return True
    return False


def ask(url: str, prompt_tokens: int, most_tokens: int) -> Answer:
    """Random ids, so that nothing is cached, and sampling, so that replies differ."""
    body = {"prompt": random.choices(_IDS, k=prompt_tokens), "max_tokens": most_tokens}
    fields = {"temperature": 1, "stream": True, "stream_options": {"include_usage": True}}
    headers = {"Content-Type": "application/json"}
    request = Request(f"{url}/v1/completions", json.dumps(body | fields).encode(), headers)
    started, first_token_s, tokens = time.perf_counter(), 0.0, 0
    with open_url(request) as response:
        for line in response:
            if not first_token_s and b'"text":""' not in line and b'"text"' in line:
                first_token_s = time.perf_counter() - started
            if b'"usage":{' in line:
                tokens = json.loads(line.removeprefix(b"data: "))["usage"]["completion_tokens"]
    return Answer(first_token_s, tokens)


def throughput(url: str, clients: int, tokens: int) -> float:
    """Each client asks until it has had so many tokens. The prompts' time counts."""

    def client(_: int) -> None:
        left = tokens
        while left:
            left -= ask(url, PROMPT_TOKENS, left).tokens

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
    return clients * tokens / (time.perf_counter() - started)


def first_tokens_beside_a_long_prompt(url: str) -> tuple[float, float]:
    """The seconds of a short request that comes a moment after a long one, and of that one."""
    with ThreadPoolExecutor(1) as pool:
        started = time.perf_counter()
        long = pool.submit(ask, url, LONG_PROMPT_TOKENS, 1)
        time.sleep(0.05)
        short = ask(url, PROMPT_TOKENS, 4)
        long.result()
    return short.first_token_s, time.perf_counter() - started


@click.command(context_settings={"show_default": True, "ignore_unknown_options": True})
@click.argument("model")
@click.argument("serve_options", nargs=-1)
@click.option("--llama-server", type=FILE, help="The program, to be given --gguf and 8 slots.")
@click.option("--gguf", type=FILE)
@click.option("--clients", "counts", type=click.IntRange(min=1), multiple=True, default=(1, 8))
@click.option("--tokens", type=click.IntRange(min=1), default=128, help="For each client.")
@click.option("--rounds", type=click.IntRange(min=1), default=3)
def main(
    model: str,
    serve_options: tuple[str, ...],
    llama_server: Path | None,
    gguf: Path | None,
    counts: tuple[int, ...],
    tokens: int,
    rounds: int,
) -> None:
    """Other options go to `colibri serve`. Exits with 1 if a target is missed."""
    if bool(llama_server) != bool(gguf):
        raise click.UsageError("--llama-server and --gguf go together")
    with ExitStack() as stack:
        ours = serving(sys.executable, "-m", "colibri_py", "serve", model, *serve_options)
        urls = {"colibri": stack.enter_context(ours)}
        if llama_server:
            theirs = serving(llama_server, "-m", gguf, "-np", 8, "-c", 4096, "-fa", "on")
            urls["llama-server"] = stack.enter_context(theirs)
        click.echo(f"| Clients | {' | '.join(urls)} |\n|{'---|' * (1 + len(urls))}")
        speeds = {}
        for count in counts:  # The servers take turns, and the first round warms them up.
            turns = [
                [throughput(url, count, tokens) for url in urls.values()] for _ in range(1 + rounds)
            ]
            speeds[count] = [median(column) for column in zip(*turns[1:], strict=True)]
            click.echo(f"| {count} | {' | '.join(f'{speed:,.0f}' for speed in speeds[count])} |")
        short_s, long_s = first_tokens_beside_a_long_prompt(urls["colibri"])
    click.echo(f"\nA first token took {short_s:.2f} s beside a prompt that took {long_s:.2f} s.")
    is_met = short_s < long_s / 2
    if {1, TARGET_CLIENTS} <= speeds.keys():
        crowd = speeds[TARGET_CLIENTS]
        is_met &= crowd[0] >= TARGET_GAIN * speeds[1][0] and crowd[0] == max(crowd)
    sys.exit(0 if is_met else 1)


if __name__ == "__main__":
    main()
