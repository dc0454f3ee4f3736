"""The generation loop, which serves every model and every kind of request."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from time import perf_counter

from colibri_py.engine import Engine
from colibri_py.errors import InputError
from colibri_py.generate.result import FinishReason, Result, Stats
from colibri_py.generate.reuse import Prefiller
from colibri_py.generate.sampler import Sampler
from colibri_py.generate.shared_engine import SharedEngine
from colibri_py.options import Sampling
from colibri_py.text import Piece, ReplyParser, StopStrings
from colibri_py.text.replies.pieces import joined
from colibri_py.text.replies.turn_parser import TurnParser

Progress = Callable[[float], None]


@dataclass(frozen=True)
class Request:
    """A checked request: `prompt_ids` and `max_tokens` fit in the context together."""

    prompt_ids: list[int]
    max_tokens: int
    sampling: Sampling
    stop_ids: frozenset[int]
    sampled_ids: int  # the logits from here on only pad the head
    parser: ReplyParser | None  # None where there is no tokenizer
    progress: Progress | None
    preamble: int = 0  # ids that other prompts are likely to start with too


class _Cancelled(Exception):
    """Unwinds a pass from between two layers."""


class Stream(Iterator[Piece]):
    """A reply as it is generated: one `Piece` for each token, computed when it is asked for.

    A piece is empty if its token adds nothing yet, being markup, part of a character or perhaps
    the start of a stop string. To cancel, stop iterating, or call `cancel`. Once a newer request
    on the same model has started, an unfinished stream raises `InputError`.
    """

    def __init__(self, engine: SharedEngine, prefiller: Prefiller, request: Request) -> None:
        self._request = request
        self._chat_parser = request.parser if isinstance(request.parser, TurnParser) else None
        self._single_call = False
        self._sampler = Sampler(request.sampling)
        self._stop_strings = StopStrings(request.sampling.stop_strings)
        self._ids: list[int] = []
        self._pieces: list[Piece] = []
        self._step_seconds: list[float] = []
        self._counters_before: dict[str, int] = {}
        self._counters: dict[str, int] = {}  # after the latest step
        self._result: Result | None = None
        self._failed = False
        self._engine = engine
        self._prefiller = prefiller
        self._turn: int | None = None  # taken at the first step
        self._cancelled = False
        self._cached_tokens = 0

    @property
    def prompt_ids(self) -> list[int]:
        """The prompt as the model sees it."""
        return self._request.prompt_ids.copy()

    @property
    def ids(self) -> list[int]:
        """The ids generated so far."""
        return self._ids.copy()

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the reply, if one did."""
        return self._stop_strings.matched

    @property
    def result(self) -> Result:
        """The whole reply, once the last piece has been taken."""
        if self._result is None and self._cancelled:
            raise InputError("this stream was cancelled, so it has no result")
        if self._result is None:
            raise InputError("this stream has no result yet: iterate to its end first")
        return self._result

    @property
    def stats_so_far(self) -> Stats | None:
        """What the request has cost, though it be cancelled or failed. None before its first step.

        One that was cancelled inside its prompt counts no tokens, and has had no first token.
        """
        return self._stats() if self._step_seconds else None

    def end_at_first_call(self) -> None:
        """Have the first complete tool call end the turn, for a caller who takes one at a time."""
        self._single_call = True

    def cancel(self) -> None:
        """End the iteration, from any thread. A step that is under way stops within a layer."""
        self._cancelled = True

    def __next__(self) -> Piece:
        if self._result is not None or self._cancelled:
            raise StopIteration
        return self._engine.alone(self._next_piece)

    def _next_piece(self) -> Piece:
        if self._result is not None or self._cancelled:  # while this thread waited
            raise StopIteration
        self._turn = self._turn or self._engine.new_turn()
        return self._engine.step(self._turn, self._guarded_step)

    def _guarded_step(self, engine: Engine) -> Piece:
        if self._failed:
            raise InputError("this stream failed or was interrupted: make a new request")
        self._failed = True  # An exception may leave the engine in the middle of a token.
        started = perf_counter()
        try:
            piece = self._step(engine, started)
        except _Cancelled:
            self._count_step(engine, started)
            raise StopIteration from None
        self._failed = False
        return piece

    def _step(self, engine: Engine, started: float) -> Piece:
        token = self._next_token(engine)
        self._ids.append(token)
        at_stop_id = token in self._request.stop_ids
        at_end = at_stop_id or len(self._ids) == self._request.max_tokens
        piece = self._parse(token, at_stop_id, at_end)
        at_only_call = self._single_call and bool(piece.tool_calls)
        if at_only_call:
            piece = _up_to_first_call(piece)
        piece = self._up_to_stop_string(piece, at_end or at_only_call)
        self._pieces.append(piece)
        self._count_step(engine, started)

        if at_stop_id or at_only_call or self.stop_string:
            self._finish("stop")
        elif at_end:
            self._finish("length")
        return piece

    def _count_step(self, engine: Engine, started: float) -> None:
        self._counters = engine.counters()
        self._step_seconds.append(perf_counter() - started)

    def _next_token(self, engine: Engine) -> int:
        if self._ids:
            logits = engine.forward(self._ids[-1:], progress=self._check_cancelled)
        else:
            self._counters_before = dict(engine.counters())
            request = self._request
            logits, self._cached_tokens = self._prefiller.prefill(
                request.prompt_ids, request.preamble, request.sampling, self._report_progress
            )
        forbidden = self._chat_parser.forbidden_ids() if self._chat_parser else ()
        return self._sampler.sample(logits[-1, : self._request.sampled_ids], forbidden)

    def _report_progress(self, fraction: float) -> None:
        if self._request.progress:
            self._request.progress(fraction)
        self._check_cancelled(fraction)

    def _check_cancelled(self, fraction: float) -> None:
        self._engine.check_open()
        if self._cancelled and fraction < 1:  # a pass that is complete is worth keeping
            raise _Cancelled

    def _parse(self, token: int, at_stop_id: bool, at_end: bool) -> Piece:
        """What `token` adds to the reply and, at the end, all that was held back."""
        parser = self._request.parser
        if parser is None:
            return Piece()
        if at_stop_id:
            return self._chat_parser.end_turn() if self._chat_parser else parser.finish()
        piece = parser.push(token)
        return joined([piece, parser.finish()]) if at_end else piece

    def _up_to_stop_string(self, piece: Piece, at_end: bool) -> Piece:
        """Stop strings are looked for in the answer: not inside a call, nor across one."""
        if not self._request.sampling.stop:
            return piece
        text = self._stop_strings.push(piece.text.removesuffix(piece.cut_call))
        if self.stop_string:
            return replace(piece, text=text, cut_call="")
        if at_end or piece.call_fragments:
            text += self._stop_strings.finish()
        return replace(piece, text=text + piece.cut_call)

    def _finish(self, reason: FinishReason) -> None:
        self._prefiller.end_reply()
        reply = joined(self._pieces)
        if reason == "stop" and reply.tool_calls and not self.stop_string:
            reason = "tool_calls"
        if self._chat_parser and self._chat_parser.reasoning_was_the_answer:
            reply = replace(reply, reasoning="")
        self._result = Result(
            prompt_ids=self._request.prompt_ids,
            ids=self.ids,
            text=reply.text,
            reasoning=reply.reasoning,
            tool_calls=list(reply.tool_calls),
            finish_reason=reason,
            stats=self._stats(),
        )

    def _stats(self) -> Stats:
        prompt_tokens = len(self._request.prompt_ids) if self._ids else 0
        ttft_s, *decode_steps = self._step_seconds
        decode_s = sum(decode_steps, 0.0)
        spent = {
            name: total - self._counters_before.get(name, 0)
            for name, total in self._counters.items()
        }
        return Stats(
            prompt_tokens=prompt_tokens,
            generated_tokens=len(self._ids),
            ttft_s=ttft_s,
            decode_s=decode_s,
            prefill_tok_s=(prompt_tokens - self._cached_tokens) / ttft_s,
            decode_tok_s=(len(self._ids) - 1) / decode_s if len(self._ids) > 1 else None,
            expert_hits=spent["expert_hits"],
            expert_misses=spent["expert_misses"],
            disk_bytes=spent["disk_bytes"],
            cached_tokens=self._cached_tokens,
        )


def _up_to_first_call(piece: Piece) -> Piece:
    lasts = (place for place, part in enumerate(piece.call_fragments, start=1) if part.is_last)
    fragments = piece.call_fragments[: next(lasts, 0)]
    return replace(piece, tool_calls=piece.tool_calls[:1], call_fragments=fragments)
