"""Does a request of ten times the usual size take about ten times as long?

Times what the server does besides running the model: writing a prompt and reading a reply. It needs
no weights. Each chat format gets a small vocabulary made on the spot, which gives more tokens for a
text than a real one, and so more work.
"""

import base64
import gc
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
import tokenizers

from colibri_py.models.families import family_named
from colibri_py.text import ChatFormat, ChatRequest, Tokenizer, load_chat_format, load_tokenizer

FACTOR = 10
MOST_RATIO = 15  # A square would give 100. The rest is for caches, which hold only the usual size.

PROSE = "The wren sang from the hedge, and the day went on as before. "
QUESTION = {"role": "user", "content": "What now?"}
XTML_TOKENS = ["<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"]
GLM_TOKENS = ["<|endoftext|>", "<|user|>", "<|observation|>", "<|system|>", "<|assistant|>"]
GLM_TOKENS += ["[gMASK]", "<sop>"]
GLM_TOKENS += [
    f"<{slash}{tag}>"
    for tag in ("think", "tool_call", "arg_key", "arg_value")
    for slash in ("", "/")
]
GRANITE_TOKENS = ["<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>", "<|tool_call|>"]

# It looks ahead from every reply, which is the costliest way to find the latest question.
GLM_TEMPLATE = """\
[gMASK]<sop>
{%- if tools %}<|system|>{% for tool in tools %}{{ tool | tojson }}{% endfor %}{% endif %}
{%- for m in messages %}<|{{ m.role | replace('tool', 'observation') }}|>
  {%- if m.role == 'assistant' %}
    {%- set questions = messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}
    {{- '<think>' + ('' if questions else m.reasoning_content or '') + '</think>' }}
  {%- endif %}{{ m.content }}
  {%- for call in m.tool_calls %}<tool_call>{{ call.function.name }}
    {%- for key, value in call.function.arguments | items %}
      {{- '<arg_key>' + key + '</arg_key><arg_value>' + value + '</arg_value>' }}
    {%- endfor %}</tool_call>
  {%- endfor %}
{%- endfor %}<|assistant|><think>{{ '</think>' if enable_thinking is false }}"""
GRANITE_TEMPLATE = """\
{% if tools %}<|start_of_role|>tools<|end_of_role|>{{ tools | tojson(indent=4) }}{% endif %}
{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>
{% endfor %}<|start_of_role|>assistant<|end_of_role|>"""

XTML_CALL = (
    '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="write0" index="1"<|sep|>'
    '<|open|>argument key="text" type="string"<|sep|>TEXT<|close|>argument<|sep|>'
    "<|close|>call<|sep|><|close|>tools<|sep|>"
)
GLM_CALL = "<tool_call>write0<arg_key>text</arg_key><arg_value>TEXT</arg_value></tool_call>"
GRANITE_CALL = '<|tool_call|>[{"name": "write0", "arguments": {"text": "TEXT"}}]'

Work = Callable[[], object]


@dataclass(frozen=True)
class Format:
    name: str
    tokenizer: Tokenizer
    chat: ChatFormat
    call: str  # as the model writes it, with TEXT for its argument; empty if it has no tools


def write_tiktoken(folder: Path) -> None:
    lines = (f"{base64.b64encode(bytes([value])).decode()} {value}\n" for value in range(256))
    (folder / "tiktoken.model").write_text("".join(lines))
    named = {token: {"content": text} for token, text in enumerate(XTML_TOKENS, 256)}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": named}))


def write_byte_level(controls: list[str], template: str, folder: Path) -> None:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: token for token, letter in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(controls)
    tokenizer.save(str(folder / "tokenizer.json"))
    if template:
        (folder / "chat_template.jinja").write_text(template)


def formats() -> Iterator[Format]:
    glm, granite = partial(write_byte_level, GLM_TOKENS), partial(write_byte_level, GRANITE_TOKENS)
    recipes: list[tuple[str, str, Callable[[Path], None], str]] = [
        ("Kimi K3", "kimi_k3", write_tiktoken, XTML_CALL),
        ("GLM, built in", "glm_moe_dsa", partial(glm, ""), ""),
        ("GLM, template", "glm_moe_dsa", partial(glm, GLM_TEMPLATE), GLM_CALL),
        ("Granite", "granitemoe", partial(granite, GRANITE_TEMPLATE), GRANITE_CALL),
    ]
    for name, model_type, write, call in recipes:
        with tempfile.TemporaryDirectory() as directory:
            write(folder := Path(directory))
            tokenizer = load_tokenizer(folder)
            chat = tokenizer and load_chat_format(folder, family_named(model_type).chat, tokenizer)
            assert tokenizer and chat
            yield Format(name, tokenizer, chat, call)


def prose(characters: int) -> str:
    return (PROSE * (characters // len(PROSE) + 1))[:characters]


def tools(count: int) -> list[dict[str, Any]]:
    parameters = {"type": "object", "properties": {"text": {"type": "string"}}}
    described = {"description": prose(300), "parameters": parameters}
    return [
        {"type": "function", "function": {"name": f"write{n}", **described}} for n in range(count)
    ]


def prompt(subject: Format, characters: int) -> Work:
    request = ChatRequest([{"role": "user", "content": prose(characters)}])
    return partial(subject.chat.render, request)


def history(subject: Format, messages: int) -> Work:
    call = {"id": "c", "function": {"name": "write0", "arguments": {"text": PROSE}}}
    exchange: list[dict[str, Any]] = [
        {"role": "assistant", "reasoning_content": PROSE, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": PROSE},
        {"role": "assistant", "content": PROSE},
        QUESTION,
    ]
    request = ChatRequest([QUESTION, *exchange * (messages // len(exchange))])
    return partial(subject.chat.render, request)


def tool_list(subject: Format, count: int) -> Work:
    return partial(subject.chat.render, ChatRequest([QUESTION], tools(count)))


def tool_call(subject: Format, characters: int) -> Work:
    request, text = ChatRequest([QUESTION], tools(1), think="off"), prose(characters)
    prompt_ids = subject.chat.render(request)
    reply_ids = subject.tokenizer.encode_prompt(subject.call.replace("TEXT", text))

    def parse() -> None:
        parser = subject.chat.parser(request, prompt_ids)
        pieces = [*map(parser.push, reply_ids), parser.finish()]
        calls = [json.loads(call.arguments) for piece in pieces for call in piece.tool_calls]
        if calls != [{"text": text}]:
            raise click.ClickException(f"{subject.name} did not read the call")

    return parse


# What is timed, its usual size, the unit of that, and whether it needs tools.
WORKLOADS = (
    ("Prompt", prompt, 40_000, "characters", False),
    ("History", history, 400, "messages", False),
    ("Tool list", tool_list, 50, "tools", True),
    ("Tool call", tool_call, 10_000, "characters", True),
)


def seconds(work: Work, rounds: int) -> float:
    """The least processor time of several rounds, which other programs disturb least."""
    times = []
    for _ in range(rounds):
        gc.collect()
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


@click.command(context_settings={"show_default": True})
@click.option("--rounds", default=5, type=click.IntRange(1))
@click.option("--scale", default=1.0, help="Multiplies every size.")
def main(rounds: int, scale: float) -> None:
    """Exits with 1 if ten times the size takes more than 15 times as long."""
    click.echo("| Format | Input | Usual size | Usual, ms | Ten times, ms | Ratio |")
    click.echo("|---|---|---|---|---|---|")
    misses = []
    for subject in formats():
        for name, prepare, usual_size, unit, needs_tools in WORKLOADS:
            if needs_tools and not subject.call:
                continue
            size = max(1, round(usual_size * scale))
            usual, large = (seconds(prepare(subject, n), rounds) for n in (size, FACTOR * size))
            times = f"{1000 * usual:.1f} | {1000 * large:.1f} | {large / usual:.1f}"
            click.echo(f"| {subject.name} | {name} | {size:,} {unit} | {times} |")
            if large > MOST_RATIO * usual:
                misses.append(
                    f"{subject.name}: {name.lower()} takes {large / usual:.1f} times as long"
                )
    for miss in misses:
        click.echo(miss, err=True)
    sys.exit(1 if misses else 0)


if __name__ == "__main__":
    main()
