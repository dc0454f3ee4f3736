"""What a reply needs next, and the batch that gives it. This decides, and does no work."""

from bisect import bisect_right
from enum import Enum, auto

from colibri_py.engine import Engine
from colibri_py.generate.drafting.gate import Drafts
from colibri_py.generate.reply import Reply
from colibri_py.runtime.phase import Phase
from colibri_py.state.sequence import Batch, Span

_MOST_SCORED_LOGITS = 1 << 24  # in a pass that gives those of every row
_OLDEST_SHARE = 4  # The oldest prompt gets a quarter of a pass, however many short ones come.


class Need(Enum):
    PROMPT = auto()  # or the tokens of a reply that has lost its state
    SCORES = auto()  # a prompt that wants all its logits, in passes of its own
    TOKEN = auto()
    OWN_TOKEN = auto()  # in a pass of its own, so that a seed rounds alike whoever else is there

    @property
    def is_token(self) -> bool:
        return self in (Need.TOKEN, Need.OWN_TOKEN)


def need_of(reply: Reply, engine: Engine) -> Need:
    sequence, request = reply.sequence, reply.request
    if sequence.computed < len(request.prompt_ids):
        return Need.SCORES if reply.is_scoring_prompt else Need.PROMPT
    if request.is_steady(exact=engine.exact):
        return Need.OWN_TOKEN
    return Need.TOKEN if sequence.computed + 1 == len(sequence.ids) else Need.PROMPT


def next_batch(replies: list[Reply], engine: Engine, most_rows: int, drafts: Drafts) -> Batch:
    """For replies with one need, the oldest first. Prompts may get no span, for want of rows."""
    need = need_of(replies[0], engine)
    is_seeded = any(reply.request.sampling.seed is not None for reply in replies)
    if need is Need.PROMPT:
        spans = _prompt_spans(replies, most_rows)
        return Batch(Phase.PREFILL, spans, repeatable=is_seeded, counts_logits=True)
    if need is Need.SCORES:
        rows = min(most_rows, max(1, _MOST_SCORED_LOGITS // engine.vocab_size))
        return Batch(
            Phase.PREFILL, _prompt_spans(replies, rows), rows, is_seeded, counts_logits=True
        )
    spans, draws = [], []
    for reply in sorted(replies, key=lambda reply: reply not in drafts):
        sequence, start = reply.sequence, reply.sequence.computed
        spans.append(Span(sequence, start, [sequence.ids[start], *drafts.get(reply, ())]))
        if engine.can_draw and start + 1 == len(sequence.ids):
            draws += reply.draw_requests(len(spans[-1].ids))
    all_draws = tuple(draws) if len(draws) == sum(len(span.ids) for span in spans) else ()
    phase = Phase.VERIFY if drafts else Phase.DECODE
    return Batch(phase, spans, len(spans[0].ids), is_seeded, all_draws, counts_logits=True)


def _prompt_spans(replies: list[Reply], rows: int) -> list[Span]:
    """The shortest go first, so that none waits for a long one."""
    spans, kept = [], min(rows // _OLDEST_SHARE, _tokens_left(replies[0]))
    for reply in sorted(replies, key=_tokens_left):
        if reply is replies[0]:
            kept = 0
        start = reply.sequence.computed
        end = start + rows - kept
        if start < len(reply.request.prompt_ids):
            end = min(end, reply.cuts[bisect_right(reply.cuts, start)])
        if end > start:
            spans.append(reply.sequence.span(end))
            rows -= len(spans[-1].ids)
    return spans


def _tokens_left(reply: Reply) -> int:
    return len(reply.sequence.ids) - reply.sequence.computed
