"""The logprobs of a response, which are those of its messages' text alone."""

from colibri_py.server.body import Json
from colibri_py.server.openai.logprobs import chat_logprobs
from colibri_py.text import Piece
from colibri_py.text.replies.pieces import Logprob


class TextLogprobs:
    """Sorts the tokens of the text from those of reasoning, calls and markup.

    A token may add its text late, with a later token's piece, so the two are matched by spelling.
    """

    def __init__(self) -> None:
        self._waiting: list[Logprob] = []

    def of(self, piece: Piece) -> list[Json]:
        """Takes each piece in turn. Returns the entries for the tokens that spell its text."""
        self._waiting += piece.logprobs
        spelling = self._take(piece.text.encode()) if piece.text else []
        if piece.reasoning or piece.call_fragments:
            self._waiting.clear()
        entries: list[Json] = chat_logprobs(spelling)["content"]
        return entries

    def _take(self, text: bytes) -> list[Logprob]:
        spelled = b"".join(bytes(token.bytes) for token in self._waiting)
        start = spelled.rfind(text)
        # If it is not there, the text began in a token that has been given out.
        start, end = (0, len(spelled)) if start < 0 else (start, start + len(text))
        taken, later, offset = [], [], 0
        for token in self._waiting:
            if offset >= end:
                later.append(token)
            elif offset + len(token.bytes) > start:
                taken.append(token)
            offset += len(token.bytes)
        self._waiting = later
        return taken
