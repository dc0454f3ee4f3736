"""Checking a batch, and answering what is left of it."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path
from time import monotonic

import click

from colibri_py.api import Model
from colibri_py.cli.batch.answers import Answers, open_answers
from colibri_py.cli.batch.requests import BatchRequest, Defaults, Json, blaming_line, read_requests
from colibri_py.cli.environment import is_from_environment
from colibri_py.cli.reply import rate_text
from colibri_py.cli.terminal import note, progress_bar
from colibri_py.engine.preflight import locate_for
from colibri_py.errors import ComputeError, DeviceError, InputError
from colibri_py.files import expand_folder
from colibri_py.generate.stream import Stream
from colibri_py.hub.names import hub_name, own_paths
from colibri_py.options import Settings
from colibri_py.text import load_tokenizer
from colibri_py.text.chat.conversation import ResponseFormat
from colibri_py.text.chat.reading import read_conversation, read_response_format


def run_batch(
    path: Path,
    output: str | None,
    defaults: Defaults,
    settings: Settings,
    yes: bool,
    load: Callable[[], AbstractContextManager[Model]],
) -> None:
    if not path.is_file():
        raise InputError(f"{path} is not a regular file, and a batch is read more than once")
    if not sum(1 for _ in read_requests(path, defaults)):  # before a download
        raise InputError(f"{path} holds no requests")
    folder = locate_for("text", defaults.model, settings, yes=yes, or_share=True)
    if not hub_name(defaults.model):
        defaults = replace(defaults, model=str(folder.resolve()))  # however it was spelled
    target = _target(path, output, [*own_paths(folder), *settings.shard_folders])
    with open_answers(path, target) as answers:
        _expect_all(path, defaults, folder, answers)
        if target:
            answers.resume(target)
        if answers.answered < answers.total:
            if answers.answered:
                note(f"resuming: {answers.answered:,} of {answers.total:,} are answered")
            with load() as model:
                note(model.summary)
                _answer(model, filter(answers.waits, read_requests(path, defaults)), answers)
    if answers.answered < answers.total:
        raise InputError(f"{path} was cut short while it ran")
    place = target or "stdout"
    if answers.failed:
        raise click.ClickException(
            f'{answers.failed:,} of {answers.total:,} requests failed: see "error" in {place}'
        )
    note(f"{answers.total:,} of {answers.total:,} requests are answered in {place}")


def _target(path: Path, output: str | None, model_folders: list[Path]) -> Path | None:
    if output == "-":
        return None
    target = expand_folder(output) if output else path.with_name(f"{path.stem}.answers.jsonl")
    places = Path(os.path.realpath(target)), Path(os.path.realpath(target.parent))
    for folder in model_folders:
        if any(place.is_relative_to(folder.resolve()) for place in places):
            raise InputError(f"{target} is inside the model's folder: give another --output")
    return target


def _expect_all(path: Path, defaults: Defaults, folder: Path, answers: Answers) -> None:
    tokenizer = load_tokenizer(folder)
    checked = None
    for request in read_requests(path, defaults):
        with blaming_line(path, request.line):
            wanted = read_response_format(request.response_format)
            if wanted and wanted != checked:  # Most batches have one format for all.
                _check_enforceable(checked := wanted)
            if tokenizer is None and not isinstance(request.prompt, list):
                raise InputError(f"{folder} has no tokenizer: it takes only token ids")
            if tokenizer and request.chat:
                read_conversation(request.chat, tokenizer, thinks=False)
        answers.expect(request)


def _check_enforceable(wanted: ResponseFormat) -> None:
    from colibri_py.text.enforce.grammar import Grammar

    Grammar().answer(wanted)


def _answer(model: Model, requests: Iterator[BatchRequest], answers: Answers) -> None:
    running: dict[Stream, BatchRequest] = {}
    tokens, started = 0, monotonic()
    with progress_bar(f"Answering {answers.total:,} requests") as progress:

        def finish(request: BatchRequest, outcome: Json) -> None:
            answers.write(request, outcome)
            progress(answers.answered / answers.total)

        def streams() -> Iterator[Stream]:
            for request in requests:
                try:
                    stream = _start(model, request)
                except InputError as error:
                    finish(request, {"error": str(error)})
                else:
                    running[stream] = request
                    yield stream

        progress(answers.answered / answers.total)
        for stream in model.as_completed(streams()):
            outcome = _outcome(stream)
            finish(running.pop(stream), outcome)
            tokens += len(outcome.get("ids", ()))
    note(f"generated {tokens:,} tokens at {rate_text(tokens / (monotonic() - started))}")


def _start(model: Model, request: BatchRequest) -> Stream:
    chat, sampling = request.chat, request.sampling
    if chat is None or (request.prompt is not None and not model.can_chat):
        if request.response_format:
            sampling = sampling | {"response_format": request.response_format}
        return model.stream(request.prompt or "", **sampling)
    try:
        return model.answer(chat, **sampling)
    except InputError:
        context = click.get_current_context()
        if not is_from_environment(context, "think") or chat.think != context.params["think"]:
            raise
    # A variable exported for one model must not break another that cannot think.
    return model.answer(replace(chat, think=None), **sampling)


def _outcome(stream: Stream) -> Json:
    """A broken device or model file would fail every request, so it ends the batch instead."""
    try:
        result = asdict(stream.result)
    except DeviceError:
        raise
    except (InputError, ComputeError) as error:
        return {"error": str(error)}
    del result["prompt_ids"]
    return result
