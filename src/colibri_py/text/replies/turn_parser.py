"""What the parsers of all chat formats share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from colibri_py.text.replies.draft import Draft
from colibri_py.text.replies.pieces import Piece
from colibri_py.text.replies.symbols import END, Reading, Symbols
from colibri_py.text.tokenizers.base import Detokenizer, Tokenizer, decode


class TurnParser(ABC):
    """The `ReplyParser` of an assistant's turn. It feeds symbols to the format's reader.

    Attributes:
        reasoning_was_the_answer: The model ended its turn without closing its reasoning. All that
            was given out as reasoning has then been given out again, as the answer.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.reasoning_was_the_answer = False
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer)
        self._symbols = Symbols()
        self._draft = Draft()
        self._reader = self._read_turn()

    def push(self, token: int) -> Piece:
        if not self._tokenizer.is_control(token):
            return self._feed(self._detokenizer.push(token))
        return self._feed([*self._detokenizer.finish(), decode(self._tokenizer, [token])])

    def finish(self) -> Piece:
        """Return whatever was held back, now that a limit has cut the turn short."""
        return self._feed([*self._detokenizer.finish(), END])

    def end_turn(self) -> Piece:
        """Return whatever was held back, now that the model has written a stop id."""
        self._symbols.ends_turn = True
        return self.finish()

    @abstractmethod
    def forbidden_ids(self) -> Sequence[int]:
        """The tokens that must not come next, as they open a call that the request forbids."""

    @abstractmethod
    def _read_turn(self) -> Reading[None]:
        """Read the symbols, up to `END`, into the draft."""

    def _abandon_call(self) -> Reading[None]:
        at_end = (yield from self._symbols.peek()) == END
        self._draft.abandon_call(is_cut=at_end and not self._symbols.ends_turn)

    def _feed(self, symbols: Sequence[str]) -> Piece:
        self._symbols.extend(symbols)
        next(self._reader, None)
        return self._draft.take_piece()
