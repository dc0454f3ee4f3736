"""A request, and its reply as it grows: from rows of logits to tokens, text and a result."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

import numpy as np

from colibri_py.errors import InputError
from colibri_py.generate.drafting.drafter import Drafter
from colibri_py.generate.logprobs import logprob_of
from colibri_py.generate.penalties import Penalties
from colibri_py.generate.result import FinishReason, Result, Stats
from colibri_py.generate.sampler import Allowed, Sampler
from colibri_py.options import Sampling
from colibri_py.runtime.draws import MOST_FORBIDDEN, Drawn, DrawRequest
from colibri_py.runtime.tensor import Floats
from colibri_py.state.matching import Ids, Origin
from colibri_py.state.sequence import Sequence, Span
from colibri_py.text import Piece, ReplyParser, StopStrings, Tokenizer
from colibri_py.text.replies.constraint import Constraint
from colibri_py.text.replies.pieces import Logprob, joined
from colibri_py.text.replies.turn_parser import TurnParser

Progress = Callable[[float], None]


@dataclass(frozen=True)
class Request:
    """A checked request: `prompt_ids` and `max_tokens` fit in the context together."""

    prompt_ids: list[int]
    max_tokens: int
    sampling: Sampling
    stop_ids: frozenset[int]
    known_ids: int  # those that both the model and the tokenizer have
    parser: ReplyParser | None  # None where there is no tokenizer
    progress: Progress | None
    preamble: int = 0  # ids that other prompts are likely to start with too
    tokenizer: Tokenizer | None = None
    constraint: Constraint | None = None

    def __post_init__(self) -> None:
        for token in self.sampling.logit_bias or ():
            if not 0 <= token < self.known_ids:
                last = self.known_ids - 1
                raise InputError(f"logit_bias has the id {token}, but ids run from 0 to {last}")

    def is_steady(self, *, exact: bool) -> bool:
        """Whether it must avoid the rounding that other rows and earlier requests would bring."""
        return self.sampling.seed is not None and not exact

    @cached_property
    def prompt(self) -> Ids:
        return np.array(self.prompt_ids, np.int32)


class Reply:
    """It knows no engine: the scheduler brings it logits.

    Attributes:
        sequence: The prompt, and then each token as it is drawn.
        pieces: What each token added.
        cached_tokens: Of the prompt, those that were not computed.
        origin: Whose its state is, and how it is computed.
        cuts: The lengths at which its prompt gets a snapshot.
        ends_at_first_call: The first complete tool call ends the turn.
        error: What ended it, among requests that go on.
        prompt_logprobs: As in `Result`, as far as they are known.
        drafters: What guesses at its next tokens, until it is over.
        undrafted_until: The end of a draft that the engine refused. Plain passes go that far.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.sequence = Sequence(request.prompt_ids.copy())
        self.pieces: list[Piece] = []
        self.stop_strings = StopStrings(request.sampling.stop_strings)
        self.finish_reason: FinishReason | None = None
        self.cached_tokens = 0
        self.origin = Origin()
        self.cuts = [len(request.prompt_ids)]
        self.is_cancelled = False
        self.ends_at_first_call = False
        self.error: Exception | None = None
        self.prompt_logprobs: list[Logprob] = []
        self.drafters: list[Drafter] = []
        self.undrafted_until = 0
        self._penalties = Penalties(request.sampling, request.prompt_ids)
        self._turn_parser = request.parser if isinstance(request.parser, TurnParser) else None
        self._sampler = Sampler(request.sampling)
        self._ttft_s = self._decode_s = 0.0
        self._spent: Counter[str] = Counter()

    @property
    def ids(self) -> list[int]:
        return self.sequence.ids[len(self.request.prompt_ids) :]

    @property
    def is_over(self) -> bool:
        return self.is_cancelled or self.finish_reason is not None or self.error is not None

    @property
    def is_greedy(self) -> bool:
        return self._sampler.is_greedy

    @property
    def tokens_left(self) -> int:
        return self.request.max_tokens - len(self.pieces)

    @property
    def is_scoring_prompt(self) -> bool:
        """It needs the logits after every token of its prompt."""
        request = self.request
        return request.sampling.prompt_logprobs and (
            len(self.prompt_logprobs) + 1 < len(request.prompt_ids)
        )

    def check_whole(self) -> None:
        """A parser that was stopped halfway through a token cannot go on."""
        if len(self.sequence.ids) != len(self.request.prompt_ids) + len(self.pieces):
            raise InputError("this stream was interrupted in the middle of a token: ask again")

    def possible_start(self, draft: list[int]) -> list[int]:
        """A draft, up to a token that would end the reply or cannot come."""
        request = self.request
        draft = list(
            takewhile(lambda t: t < request.known_ids and t not in request.stop_ids, draft)
        )
        return draft[: request.constraint.count_allowed(draft)] if request.constraint else draft

    def draw_requests(self, count: int) -> list[DrawRequest]:
        """For a GPU to draw the next tokens by, or none if that takes the logits themselves."""
        request = self.request
        if request.constraint or self._penalties.is_active or request.sampling.logprobs is not None:
            return []
        allowed, first = self._allowed(), len(self.pieces)
        if len(allowed.forbidden) > MOST_FORBIDDEN:
            return []
        return [self._sampler.request(index, allowed) for index in range(first, first + count)]

    def accept(self, span: Span, rows: Floats | list[Drawn]) -> int:
        """Draw the next token if the span reaches it. Returns how many of its ids to keep.

        A drafted token is kept only if it is the one drawn, and its row then gives the next.
        """
        ids = self.sequence.ids
        if self.is_scoring_prompt and not isinstance(rows, list):
            self._score_prompt(span, rows)
        if span.end < len(ids):
            return len(span.ids)
        draft, kept = span.ids[len(ids) - span.start :], 0
        requested = self._allowed() if isinstance(rows, list) else None
        for row in rows[-1 - len(draft) :]:
            if not isinstance(row, Drawn):
                self.draw(row)
            elif requested and (not kept or self._allowed() == requested):
                self._append(self._sampler.choose(row, len(self.pieces), requested))
            else:  # The GPU drew among other tokens than may come by now.
                self.draw(row.logits())
            if self.is_over or draft[kept : kept + 1] != ids[-1:]:
                break
            kept += 1
        self._spent.update(drafted_tokens=len(draft), accepted_tokens=kept)
        return len(span.ids) - len(draft) + kept

    def draw(self, logits: Floats) -> None:
        adjusted = self._allowed().of(self._penalties.applied_to(logits))
        token = self._sampler.sample(adjusted, len(self.pieces))
        is_scored = self.request.sampling.logprobs is not None
        self._append(token, self._logprob(token, logits) if is_scored else None)

    def _score_prompt(self, span: Span, rows: Floats) -> None:
        """A row gives the next token's logprob. After a loss of state, some are known already."""
        known = len(self.prompt_logprobs)
        tokens = self.request.prompt_ids[known + 1 : span.end + 1]
        self.prompt_logprobs += list(map(self._logprob, tokens, rows[known - span.start :]))

    def _logprob(self, token: int, logits: Floats) -> Logprob:
        request = self.request
        return logprob_of(token, logits, request.sampling.logprobs or 0, request.tokenizer)

    def _allowed(self) -> Allowed:
        parser, constraint = self._turn_parser, self.request.constraint
        forbidden = [*parser.forbidden_ids()] if parser else ()
        return Allowed(self.request.known_ids, forbidden, constraint.mask() if constraint else None)

    def _append(self, token: int, logprob: Logprob | None = None) -> None:
        count = len(self.pieces)
        self.sequence.ids.append(token)
        at_stop_id = token in self.request.stop_ids
        at_end = at_stop_id or count + 1 == self.request.max_tokens
        self._penalties.push(token)
        if self.request.constraint and not at_stop_id:
            self.request.constraint.push(token)
        piece = self._parse(token, at_stop_id, at_end)
        if logprob:
            piece = replace(piece, logprobs=(logprob,))
        at_only_call = self.ends_at_first_call and bool(piece.tool_calls)
        if at_only_call:
            piece = _up_to_first_call(piece)
        piece = self._up_to_stop_string(piece, at_end or at_only_call)
        is_stopped = at_stop_id or at_only_call or self.stop_strings.matched
        reason: FinishReason | None = "stop" if is_stopped else "length" if at_end else None
        # Python looks for Ctrl-C after a call, and none comes between these two.
        self.pieces += [piece]
        self.finish_reason = reason

    def add_cost(self, token_index: int, seconds: float, counters: Mapping[str, int]) -> None:
        if token_index:
            self._decode_s += seconds
        else:
            self._ttft_s += seconds
        self._spent.update(counters)

    def stats(self) -> Stats | None:
        """None before any work has been done for it."""
        if not (self._ttft_s or self.pieces):
            return None
        tokens = len(self.pieces)
        prompt_tokens, cached = (
            (len(self.request.prompt_ids), self.cached_tokens) if tokens else (0, 0)
        )
        return Stats(
            prompt_tokens=prompt_tokens,
            generated_tokens=tokens,
            ttft_s=self._ttft_s,
            decode_s=self._decode_s,
            prefill_tok_s=(prompt_tokens - cached) / (self._ttft_s or math.inf),
            decode_tok_s=(tokens - 1) / self._decode_s if tokens > 1 and self._decode_s else None,
            expert_hits=self._spent["expert_hits"],
            expert_misses=self._spent["expert_misses"],
            disk_bytes=self._spent["disk_bytes"],
            cached_tokens=cached,
            drafted_tokens=self._spent["drafted_tokens"],
            accepted_tokens=self._spent["accepted_tokens"],
        )

    def result(self) -> Result:
        whole, reason, stats = joined(self.pieces), self.finish_reason, self.stats()
        assert reason and stats
        if reason == "stop" and whole.tool_calls and not self.stop_strings.matched:
            reason = "tool_calls"
        if self._turn_parser and self._turn_parser.reasoning_was_the_answer:
            whole = replace(whole, reasoning="")
        return Result(
            prompt_ids=self.request.prompt_ids,
            ids=self.ids,
            text=whole.text,
            reasoning=whole.reasoning,
            tool_calls=list(whole.tool_calls),
            finish_reason=reason,
            stats=stats,
            logprobs=list(whole.logprobs),
            prompt_logprobs=self.prompt_logprobs,
        )

    def _parse(self, token: int, at_stop_id: bool, at_end: bool) -> Piece:
        """What `token` adds to the reply and, at the end, all that was held back."""
        parser = self.request.parser
        if parser is None:
            return Piece()
        if at_stop_id:
            return self._turn_parser.end_turn() if self._turn_parser else parser.finish()
        piece = parser.push(token)
        return joined([piece, parser.finish()]) if at_end else piece

    def _up_to_stop_string(self, piece: Piece, at_end: bool) -> Piece:
        """Stop strings are looked for in the answer: not inside a call, nor across one."""
        if not self.request.sampling.stop:
            return piece
        text = self.stop_strings.push(piece.text.removesuffix(piece.cut_call))
        if self.stop_strings.matched:
            return replace(piece, text=text, cut_call="")
        if at_end or piece.call_fragments:
            text += self.stop_strings.finish()
        return replace(piece, text=text + piece.cut_call)


def _up_to_first_call(piece: Piece) -> Piece:
    lasts = (place for place, part in enumerate(piece.call_fragments, start=1) if part.is_last)
    fragments = piece.call_fragments[: next(lasts, 0)]
    return replace(piece, tool_calls=piece.tool_calls[:1], call_fragments=fragments)
