"""`colibri run`: one prompt and its reply, or a file of them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from colibri_py.cli.chat.check import check_chat
from colibri_py.cli.environment import is_from_environment, validation_variables
from colibri_py.cli.options import (
    ExpandedPath,
    json_option,
    load_and_reuse_options,
    model_argument,
    sampling_options,
    think_option,
    yes_option,
)
from colibri_py.cli.prompt import Prompt, check_text, is_chat_asked, read_prompt
from colibri_py.cli.reply import print_ids, print_pieces, speed_line
from colibri_py.cli.stdin import refuse_late_text
from colibri_py.cli.terminal import note, progress_bar
from colibri_py.cli.text_files import read_schema
from colibri_py.cli.usage import as_usage_error, warn_unused
from colibri_py.errors import InputError
from colibri_py.options import SamplingOptions, Settings

if TYPE_CHECKING:
    from colibri_py import Model, Stream
    from colibri_py.text.chat.request import Think


@click.command()
@model_argument()
@click.argument("text", metavar="[PROMPT | -]", required=False, callback=check_text)
@click.option("--chat", is_flag=True, help="Insist that PROMPT is a chat turn.", expose_value=False)
@click.option("--raw", is_flag=True, help="Continue PROMPT as plain text.")
@click.option("--ids", metavar='"1 2,3"', help="Continue these token ids; needs no tokenizer.")
@click.option("--system", metavar="TEXT", callback=check_text, help="The chat's system message.")
@click.option(
    "--schema",
    "response_format",
    type=click.Path(),
    metavar="FILE",
    callback=read_schema,
    help="Make the answer follow the JSON Schema in FILE.",
)
@click.option(
    "--batch",
    type=ExpandedPath(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE.jsonl",
    help="Answer the request on each line of FILE. The same command resumes.",
)
@click.option(
    "--output",
    type=ExpandedPath(dir_okay=False, allow_dash=True),
    metavar="FILE",
    help="Where a batch's answers go; - is stdout. By default FILE.answers.jsonl.",
)
@think_option
@sampling_options
@load_and_reuse_options
@yes_option
@json_option
def run(
    source: str,
    text: str | None,
    raw: bool,
    ids: str | None,
    system: str | None,
    response_format: dict[str, Any] | None,
    batch: Path | None,
    output: str | None,
    think: Think | None,
    sampling: SamplingOptions,
    settings: Settings,
    yes: bool,
    as_json: bool,
) -> None:
    """Answer a prompt, or a file of them.

    MODEL is a folder, a GGUF file or a Hugging Face id, which may end in a quantization: ID:Q4_K_M.
    PROMPT is a chat turn if the model has a chat format.
    Text that is piped in follows it, and - waits for such text however long it takes. The answer
    goes to stdout and all else to stderr.
    """
    if batch:
        from colibri_py.cli.batch.command import run_batch
        from colibri_py.cli.batch.requests import Defaults

        if text is not None or ids is not None:
            raise click.UsageError("--batch holds the prompts, so give neither PROMPT nor --ids")
        warn_unused(["as_json"], "with --batch, whose answers are always JSON")
        defaults = Defaults(source, is_chat_asked(raw), system, think, response_format, sampling)

        def load() -> AbstractContextManager[Model]:
            if defaults.is_chat:
                check_chat(source, settings, yes, think)
            return _loaded(source, settings, yes)

        run_batch(batch, output, defaults, settings, yes, load)
        return
    if output:
        raise click.UsageError("--output is for --batch: redirect a single answer with >")
    prompt = read_prompt(text, ids, raw)
    if response_format:
        sampling = sampling | {"response_format": response_format}
    if settings.state_dir is None:  # no later request would gain from a snapshot
        if settings.reuse:
            warn_unused(["reuse"], "without --state-dir, since run makes only one request")
        settings = replace(settings, reuse=False)
    if prompt.is_chat:
        check_chat(source, settings, yes, think)
    with _loaded(source, settings, yes) as model:
        with progress_bar("Reading the prompt") as progress:
            stream = _start(model, prompt, system, think, **sampling, progress=progress)
            note(model.summary)
            progress(0)
            first_piece = next(stream)
        if as_json:
            for _ in stream:
                pass
            click.echo(json.dumps(asdict(stream.result), default=list))
        elif model.has_tokenizer:
            print_pieces(chain([first_piece], stream))
        else:
            print_ids(stream)
        note(speed_line(stream.result.stats))
    if prompt.stdin_is_open:
        refuse_late_text()


@contextmanager
def _loaded(source: str, settings: Settings, yes: bool) -> Iterator[Model]:
    from colibri_py.api import load_model
    from colibri_py.tools.verify.variables import DUMPED_CHUNK, validation_hook

    with ExitStack() as cleanup:
        with as_usage_error():
            hook = cleanup.enter_context(validation_hook(source, validation_variables()))
        if hook and hook.dumps and settings.chunk is None:
            settings = replace(settings, chunk=DUMPED_CHUNK)
        if hook:  # it must see every position
            warn_unused(["state_dir"], "with K3_VALIDATE_LAYER, K3_DEBUG_OUT or K3_X0")
        with progress_bar("Loading") as progress:
            model = load_model(source, settings, yes=yes, progress=progress, hook=hook)
        with model:
            yield model


def _start(
    model: Model, prompt: Prompt, system: str | None, think: Think | None, **options: Any
) -> Stream:
    is_chat = model.can_chat if prompt.is_chat is None else prompt.is_chat
    if not is_chat:
        return model.stream(prompt.content, **options)
    messages = [{"role": "user", "content": prompt.content}]
    if system is not None:
        messages.insert(0, {"role": "system", "content": system})
    try:
        return model.stream_chat(messages, think=think, **options)
    except InputError:
        if not is_from_environment(click.get_current_context(), "think"):
            raise
    # A variable exported for one model must not break another that cannot think.
    return model.stream_chat(messages, **options)
