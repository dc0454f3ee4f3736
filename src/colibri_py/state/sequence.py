"""A text in progress, and the rows of one or more of them that go through the model together."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from colibri_py.errors import InputError
from colibri_py.runtime.draws import DrawRequest
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.state_layout import PageKey, kept_pages, pages_for
from colibri_py.state.pool import Block

Pages = dict[PageKey, Block]


@dataclass(eq=False)
class Sequence:
    """Its state can always be made again from `ids`.

    Attributes:
        computed: How many of the ids the state covers.
        pages: The attention caches. Others may share any, but only this sequence adds to its last.
        slot: The recurrent state, if the model has any.
        stamp: Is replaced when the state is, so that nothing goes on with its old addresses.
    """

    ids: list[int] = field(default_factory=list)
    computed: int = 0
    pages: Pages = field(default_factory=dict)
    slot: Block | None = None
    stamp: object = field(default_factory=object)

    def span(self, end: int) -> "Span":
        """The ids that come next, up to position `end`."""
        return Span(self, self.computed, self.ids[self.computed : end])

    def pages_up_to(self, end: int) -> Pages:
        count = pages_for(end)
        return {key: page for key, page in self.pages.items() if key[1] < count}

    def free_old_pages(self, windows: Iterable[int]) -> None:
        """Let go of those that these windows have left behind."""
        for window in windows:
            first = kept_pages(window, self.computed, self.computed).start
            if (window, first - 1) in self.pages:
                pages = self.pages.items()
                self.pages = {(w, n): page for (w, n), page in pages if w != window or n >= first}

    def drop_state(self) -> None:
        self.computed = 0
        self.stamp, self.pages, self.slot = object(), {}, None


class Span(NamedTuple):
    sequence: Sequence
    start: int  # the position of the first id
    ids: list[int]

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


class Batch(NamedTuple):
    """It has at most one span of a sequence. Spans of one length are fastest side by side.

    Attributes:
        outputs: Logits are wanted for up to this many rows at the end of each span.
        repeatable: No result may depend on timing, on what the caches hold, or on how a prompt is
            cut into batches. In exact arithmetic none ever does.
        draws: One for each row of logits, if tokens are to be drawn from them.
        counts_logits: The budget must cover the logits, however many rows they have.
    """

    phase: Phase
    spans: list[Span]
    outputs: int = 1
    repeatable: bool = False
    draws: tuple[DrawRequest, ...] = ()
    counts_logits: bool = False


def check_ids(ids: list[int], vocab_size: int) -> None:
    if not ids:
        raise InputError("the prompt is empty")
    for token in min(ids), max(ids):
        if not 0 <= token < vocab_size:
            raise InputError(
                f"token id {token} is out of range: ids run from 0 to {vocab_size - 1}"
            )
