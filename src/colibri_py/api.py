"""The Python API: `load` a model, then continue text or chat with it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, Sized
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from colibri_py.cluster.notice import running_cluster
from colibri_py.engine import Cursor, Engine, load_engine
from colibri_py.engine.preflight import check_same_vocabulary, locate_for
from colibri_py.errors import ContextError, InputError
from colibri_py.files import Folder
from colibri_py.generate.drafting.gate import Gate
from colibri_py.generate.drafting.sources import gate_for
from colibri_py.generate.lock import ModelLock
from colibri_py.generate.opening import model_stamps, open_prefixes, prepare_state_dir
from colibri_py.generate.prefixes import Prefixes
from colibri_py.generate.reply import Progress, Request
from colibri_py.generate.result import Result
from colibri_py.generate.scheduler import Scheduler
from colibri_py.generate.stream import Stream, as_completed
from colibri_py.models.families import family_named
from colibri_py.options import (
    PARALLEL,
    RAW_MAX_TOKENS,
    Sampling,
    SamplingOptions,
    Settings,
    options_of,
)
from colibri_py.runtime.hook import Hook
from colibri_py.state.sequence import check_ids
from colibri_py.text import (
    ChatFormat,
    ChatRequest,
    PlainParser,
    Tokenizer,
    load_chat_format,
    load_tokenizer,
)
from colibri_py.text.chat.length import check_raw_length
from colibri_py.text.chat.reading import read_response_format
from colibri_py.text.chat.request import Think, preamble_length
from colibri_py.text.enforce.enforcer import Enforcer
from colibri_py.text.generation_config import model_sampling

JsonObject = Mapping[str, Any]


def load(
    model: str | os.PathLike[str],
    *,
    backend: str = Settings.backend,
    bits: int | None = None,
    exact: bool = Settings.exact,
    cache_bits: int | None = None,
    threads: int | None = None,
    chunk: int | None = None,
    ctx: int | None = None,
    expert_cache: float | None = None,
    ram: float | None = None,
    vram: float | None = None,
    gpu: int | str | None = None,
    dirs: Sequence[Folder] = (),
    cache_dir: Folder | None = None,
    reuse: bool = True,
    state_dir: Folder | None = None,
    state_size: float | None = None,
    no_draft: bool = False,
    draft: Folder | None = None,
    mtp: bool = True,
    yes: bool = False,
    progress: Progress | None = None,
) -> "Model":
    """Load a model from a folder, a GGUF file or a Hugging Face id, which is fetched if need be.

    `colibri_py.options.Settings` describes the arguments from `backend` to `mtp`. If a GPU
    fails later, a warning is logged and the model carries on with the CPU.

    Args:
        model: The path or id. A folder or id may end in a GGUF quantization, as in ":Q4_K_M".
        yes: Download more than 20 GB without asking on the terminal.
        progress: Called with the fraction of the weights loaded so far.

    Raises:
        InputError: A setting is not valid.
        CheckpointError: The model's files are missing, damaged or of an unknown kind.
        DeviceError: The GPU that `backend` or `gpu` names cannot start.
    """
    arguments = locals()
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model must be a folder or a Hugging Face id, got {model!r}")
    if not isinstance(yes, bool):
        raise InputError(f"yes must be True or False, got {yes!r}")
    _check_progress(progress)
    settings = Settings(**{name: arguments[name] for name in options_of(Settings)})
    return load_model(model, settings, yes=yes, progress=progress)


def load_model(
    model: str | os.PathLike[str],
    settings: Settings,
    *,
    yes: bool = False,
    progress: Progress | None = None,
    hook: Hook | None = None,
) -> "Model":
    """`load`, for a caller that has its settings together already."""
    if hook:  # it must see every position
        settings = replace(settings, reuse=False, state_dir=None, state_size=None)
    draft = locate_for("text", settings.draft, Settings(), yes=yes) if settings.draft else None
    folder = locate_for("text", model, settings, yes=yes, or_share=True)
    prepare_state_dir(folder, settings)
    stamps = model_stamps(folder, settings)
    sampling = model_sampling(folder)
    tokenizer = load_tokenizer(folder)  # First, since the weights can take minutes.
    if draft:
        check_same_vocabulary(folder, tokenizer, draft)
        settings = replace(settings, draft=draft)
    cluster = None if hook else running_cluster(folder, settings.cache_dir)
    engine = load_engine(
        folder, settings, progress, fall_back=True, drafters=not hook, cluster=cluster
    )
    try:
        if hook:
            engine.record_with(hook)
        chat_facts = family_named(engine.model_type).chat
        chat_format = load_chat_format(folder, chat_facts, tokenizer) if tokenizer else None
        prefixes = open_prefixes(engine, folder, settings, stamps)
    except BaseException:
        engine.close()
        raise
    gate = gate_for(engine, settings)
    return Model(folder, engine, tokenizer, chat_format, prefixes, sampling, gate)


class Model:
    """A loaded model, as `load` returns it. Close it, or use it in a `with`, to free its memory.

    A request depends on no earlier one, though it may reuse their work. Unfinished streams
    can be taken in any order, and calls from several threads wait for each other. After a fork,
    only the parent can use the model. The `options` of the generating methods are the fields of
    `colibri_py.options.Sampling`, such as `max_tokens` and `temperature`.
    Sampling defaults to the model's own, if it has any.

    Attributes:
        folder: The model's folder, or its first GGUF file.
        vocab_size: Token ids run from 0 to one less than this.
        context: The most tokens in a sequence, prompt and reply together.
        has_tokenizer: Whether the model takes and gives text, rather than ids alone.
        can_chat: Whether the model has a chat format.
    """

    def __init__(
        self,
        folder: Path,
        engine: Engine,
        tokenizer: Tokenizer | None,
        chat_format: ChatFormat | None,
        prefixes: Prefixes | None = None,
        sampling: SamplingOptions | None = None,
        gate: Gate | None = None,
    ) -> None:
        self.folder = folder
        self.vocab_size = engine.vocab_size
        self.context = engine.context
        self._context_reason = engine.context_reason
        self.has_tokenizer = tokenizer is not None
        self.can_chat = chat_format is not None
        self._engine = engine
        self._lock = ModelLock(engine.close)
        self._scheduler = Scheduler(engine, prefixes, self._lock.check_open, gate)
        self._default_sampling = sampling or {}
        self._tokenizer = tokenizer
        self._chat_format = chat_format
        self._stop_ids = engine.stop_ids.union(tokenizer.stop_ids if tokenizer else ())
        self._known_ids = min(engine.vocab_size, (tokenizer or engine).vocab_size)
        self._enforcer = Enforcer(tokenizer, self._known_ids, self._stop_ids) if tokenizer else None

    @property
    def summary(self) -> str:
        """One line on what runs where. It changes if the GPU fails, or experts start to stream."""
        return self._engine.summary

    def generate(
        self,
        prompt: str | Iterable[int],
        *,
        response_format: JsonObject | None = None,
        **options: Any,
    ) -> Result:
        """Continue plain text, or token ids taken exactly as given. The format is as in `chat`."""
        return self.stream(prompt, response_format=response_format, **options).run_to_end()

    def chat(
        self,
        messages: Sequence[JsonObject],
        tools: Sequence[JsonObject] | None = None,
        *,
        think: Think | None = None,
        tool_choice: str | JsonObject | None = None,
        response_format: JsonObject | None = None,
        parallel_tool_calls: bool = True,
        continue_final_message: bool = False,
        **options: Any,
    ) -> Result:
        """Write the assistant's next turn.

        Args:
            messages: The conversation in OpenAI's shape, each with a "role" and "content".
            tools: The functions that the model may call, in OpenAI's shape.
            think: "off", "low", "medium", "high" or "max", or the nearest that the model has. By
                default, what the model's format chooses.
            tool_choice: "auto", "none", "required", or a function's name in OpenAI's shape.
            response_format: What the answer is held to: OpenAI's "json_object" or "json_schema",
                `{"type": "regex", "pattern": ...}` or `{"type": "grammar", "grammar": ...}`.
            parallel_tool_calls: Whether the turn may hold more than one call.
            continue_final_message: Go on with the last message, which is the assistant's. The
                result holds only what is new.

        Raises:
            InputError: The request is not valid, or has a schema that cannot be enforced.
        """
        stream = self.stream_chat(
            messages,
            tools,
            think=think,
            tool_choice=tool_choice,
            response_format=response_format,
            parallel_tool_calls=parallel_tool_calls,
            continue_final_message=continue_final_message,
            **options,
        )
        return stream.run_to_end()

    def stream(
        self,
        prompt: str | Iterable[int],
        *,
        response_format: JsonObject | None = None,
        progress: Progress | None = None,
        **options: Any,
    ) -> Stream:
        """`generate`, piece by piece. `progress` gets the fraction of the prompt processed."""
        sampling = Sampling.of({**self._default_sampling, **options})
        if isinstance(prompt, str):
            tokenizer = self._need_tokenizer("a text prompt")
            with self._explaining_context():
                check_raw_length(prompt, tokenizer, self.context)
            prompt = tokenizer.encode_prompt(prompt)
        if sampling.stop_strings:
            self._need_tokenizer("a stop string")
        if read_response_format(response_format):
            self._need_tokenizer("response_format")
        prompt_ids = self._checked_ids(prompt)
        request = Request(
            prompt_ids=prompt_ids,
            max_tokens=min(sampling.max_tokens or RAW_MAX_TOKENS, self._room_after(prompt_ids)),
            sampling=sampling,
            stop_ids=self._stop_ids,
            known_ids=self._known_ids,
            parser=PlainParser(self._tokenizer) if self._tokenizer else None,
            progress=progress,
            tokenizer=self._tokenizer,
            constraint=self._enforcer.for_text(response_format) if self._enforcer else None,
        )
        return self._stream(request)

    def stream_chat(
        self,
        messages: Sequence[JsonObject],
        tools: Sequence[JsonObject] | None = None,
        *,
        think: Think | None = None,
        tool_choice: str | JsonObject | None = None,
        response_format: JsonObject | None = None,
        parallel_tool_calls: bool = True,
        continue_final_message: bool = False,
        progress: Progress | None = None,
        **options: Any,
    ) -> Stream:
        """`chat`, piece by piece. `progress` gets the fraction of the prompt processed."""
        chat = ChatRequest(
            messages,
            tools,
            think,
            tool_choice,
            response_format,
            continue_final_message=continue_final_message,
            parallel_tool_calls=parallel_tool_calls,
        )
        return self.answer(chat, progress=progress, **options)

    def answer(
        self,
        chat: ChatRequest,
        *,
        progress: Progress | None = None,
        **options: Any,
    ) -> Stream:
        """`stream_chat` for a request that is already put together, as the server's are."""
        sampling = Sampling.of({**self._default_sampling, **options})
        chat_format = self._need_chat_format()
        chat = replace(chat, context=self.context)
        with self._explaining_context():
            prompt_ids = self._checked_ids(chat_format.render(chat))
        parser = chat_format.parser(chat, prompt_ids)
        request = Request(
            prompt_ids=prompt_ids,
            max_tokens=min(sampling.max_tokens or self.context, self._room_after(prompt_ids)),
            sampling=sampling,
            stop_ids=self._stop_ids.union(chat_format.stop_ids),
            known_ids=self._known_ids,
            parser=parser,
            progress=progress,
            preamble=preamble_length(chat_format, chat, prompt_ids),
            tokenizer=self._tokenizer,
            constraint=self._enforcer.for_chat(chat_format, chat, prompt_ids)
            if self._enforcer
            else None,
        )
        stream = self._stream(request)
        if not chat.parallel_tool_calls:
            stream.end_at_first_call()
        return stream

    def generate_many(self, prompts: Iterable[str | Iterable[int]], **options: Any) -> list[Result]:
        """`generate` for each prompt. They run together, and the results are in their order."""
        return self._results([self.stream(each, **options) for each in _listed(prompts)])

    def chat_many(self, chats: Iterable[Sequence[JsonObject]], **options: Any) -> list[Result]:
        """`chat` for each list of messages, as in `generate_many`."""
        return self._results([self.stream_chat(each, **options) for each in _listed(chats)])

    def as_completed(self, streams: Iterable[Stream], parallel: int = PARALLEL) -> Iterator[Stream]:
        """Run streams together, and give each when it is over. They are taken as places fall free.

        One that fails does not stop the others: its `result` raises its error.
        """
        if isinstance(parallel, bool) or not isinstance(parallel, Integral) or parallel < 1:
            raise InputError(f"parallel must be an integer of at least 1, got {parallel!r}")
        return as_completed(map(_checked_stream, streams), parallel)

    def count_tokens(self, chat: ChatRequest) -> int:
        """The length of a chat's prompt, even one beyond the context."""
        return self._need_chat_format().count(chat)

    def token_bytes(self, token: int) -> bytes:
        """The bytes that a token spells, which may be only part of a character."""
        return self._need_tokenizer("a token's text").token_bytes(token)

    def logits(self, ids: Iterable[int]) -> NDArray[np.float32]:
        """The logits after each of `ids`, as `[len(ids), vocab]`, from a fresh state."""
        checked = self._checked_ids(ids)
        prefill = partial(Cursor(self._engine).prefill, checked, all_logits=True)
        return self._lock.alone(lambda: prefill(progress=lambda _: self._lock.check_open()))

    def close(self) -> None:
        """Free the weights, caches and threads, ending any request. Closing twice does no harm."""
        self._lock.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stream(self, request: Request) -> Stream:
        _check_progress(request.progress)
        self._lock.check_open()
        return Stream(self._lock, self._scheduler, request)

    def _results(self, streams: list[Stream]) -> list[Result]:
        results = {stream: stream.result for stream in self.as_completed(streams)}
        return [results[stream] for stream in streams]

    def _need_tokenizer(self, purpose: str) -> Tokenizer:
        if self._tokenizer is None:
            raise InputError(
                f"{purpose} needs a tokenizer, and {self.folder} has none: it takes only token ids"
            )
        return self._tokenizer

    def _need_chat_format(self) -> ChatFormat:
        self._need_tokenizer("a chat")
        if self._chat_format is None:
            raise InputError("this model has no chat format: it can only continue plain text")
        return self._chat_format

    def _checked_ids(self, ids: Iterable[int]) -> list[int]:
        is_scalar = not isinstance(ids, Iterable) or getattr(ids, "ndim", None) == 0
        if is_scalar or isinstance(ids, str | bytes | bytearray | Set | Mapping):
            raise InputError(f"expected a sequence of token ids, got {type(ids).__name__}")
        # An iterator may never end.
        checked = [_as_id(token) for token in islice(ids, self.context + 1)]
        check_ids(checked, self.vocab_size)
        if len(checked) > self.context:
            if isinstance(ids, Sized):
                raise self._too_long(len(ids))
            raise self._too_long(len(checked), is_exact=False)
        return checked

    @contextmanager
    def _explaining_context(self) -> Iterator[None]:
        try:
            yield
        except ContextError as error:
            raise self._too_long(error.tokens, error.is_exact) from None

    def _too_long(self, tokens: int, is_exact: bool = True) -> ContextError:
        return ContextError(tokens, self.context, is_exact, self._context_reason)

    def _room_after(self, prompt_ids: list[int]) -> int:
        if len(prompt_ids) == self.context:
            raise self._too_long(len(prompt_ids))
        return self.context - len(prompt_ids)


def _listed(items: Iterable[Any]) -> Iterable[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InputError(
            f"expected a list with an entry for each request, got {type(items).__name__}"
        )
    return items


def _checked_stream(stream: object) -> Stream:
    if not isinstance(stream, Stream):
        raise InputError(f"expected streams, got {type(stream).__name__}")
    return stream


def _as_id(token: object) -> int:
    if isinstance(token, bool) or not isinstance(token, Integral):
        raise InputError(f"token ids must be integers, got {token!r}")
    return int(token)


def _check_progress(progress: object) -> None:
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function, got {progress!r}")
