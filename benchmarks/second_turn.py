"""Time the first token of two turns of a chat that has a long system prompt."""

import sys

import click

import colibri_py
from benchmarks.workloads import GRANITE_ID

TARGET = 20
SYSTEM_TOKENS = 4000
REPLY_TOKENS = 48
QUESTIONS = "Which rule is the last one?", "And which is the first?"


def system_prompt(model: colibri_py.Model) -> dict[str, str]:
    rules: list[str] = []
    while True:
        rules += [f"Rule {len(rules) + 1}: keep every answer short and to the point."]
        message = {"role": "system", "content": "\n".join(rules)}
        question = {"role": "user", "content": ""}
        if len(model.stream_chat([message, question]).prompt_ids) >= SYSTEM_TOKENS:
            return message


@click.command(context_settings={"show_default": True})
@click.option("--model", "source", default=GRANITE_ID, help="A folder or a Hugging Face id.")
def main(source: str) -> None:
    """Exits with 1 unless the second turn's first token comes 20 times sooner."""
    click.echo("| Turn | Prompt tokens | Cached | First token, s |\n|---|---|---|---|")
    waits = []
    with colibri_py.load(source) as model:
        messages = [system_prompt(model)]
        for turn, question in enumerate(QUESTIONS, 1):
            messages.append({"role": "user", "content": question})
            result = model.chat(messages, max_tokens=REPLY_TOKENS, temperature=0)
            messages.append({"role": "assistant", "content": result.text})
            stats = result.stats
            waits.append(stats.ttft_s)
            tokens = f"{stats.prompt_tokens:,} | {stats.cached_tokens:,}"
            click.echo(f"| {turn} | {tokens} | {stats.ttft_s:.2f} |")
    click.echo(f"\nThe second came {waits[0] / waits[1]:.0f} times sooner.")
    sys.exit(1 if waits[0] < TARGET * waits[1] else 0)


if __name__ == "__main__":
    main()
