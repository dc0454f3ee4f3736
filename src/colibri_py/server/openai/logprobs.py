"""Logprobs in OpenAI's two shapes: a list of entries for chats, and columns for completions."""

import codecs
from collections.abc import Iterable, Sequence

from colibri_py import Logprob
from colibri_py.server.body import Json

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def chat_logprobs(logprobs: Sequence[Logprob]) -> Json:
    entries = [_entry(each) | {"top_logprobs": list(map(_entry, each.top))} for each in logprobs]
    return {"content": entries, "refusal": None}


class Columns:
    """Takes the tokens of one completion in order, and knows where in its text each begins."""

    def __init__(self, offset: int) -> None:
        """`offset` is negative if the first tokens, such as a BOS, are not in the text."""
        self._offset = offset
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def of(self, tokens: Iterable[Logprob | bytes]) -> Json:
        """A prompt's first token has no logprob, and comes as its bytes."""
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token in tokens:
            if isinstance(token, bytes):
                spelling, logprob, top = token, None, None
            else:
                spelling, logprob, top = bytes(token.bytes), _finite(token), _top_by_name(token)
            columns["tokens"].append(_name(spelling))
            columns["token_logprobs"].append(logprob)
            columns["top_logprobs"].append(top)
            columns["text_offset"].append(max(self._offset, 0))
            self._offset += len(self._decoder.decode(spelling))
        return columns


def _entry(token: Logprob) -> Json:
    return {"token": _name(token.bytes), "logprob": _finite(token), "bytes": list(token.bytes)}


def _top_by_name(token: Logprob) -> dict[str, float]:
    """The chosen token is always among them. Of two tokens spelled alike, the likelier stays."""
    top: dict[str, float] = {}
    for each in (*token.top, token):
        top.setdefault(_name(each.bytes), _finite(each))
    return top


def _name(spelling: Sequence[int]) -> str:
    """Parts of characters are written out, as OpenAI does, or they would all look alike."""
    try:
        return bytes(spelling).decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _finite(token: Logprob) -> float:
    return max(_IMPOSSIBLE, token.logprob)
