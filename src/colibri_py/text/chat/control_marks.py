"""Tells the control tokens that a template writes from the same spellings in a user's text.

Escaping the user's text is not enough: a template may join or trim strings so that a spelling
appears which none of them held. So the template's own spellings get a secret mark before it runs,
and only a marked spelling becomes a control token.
"""

import re
import secrets
from collections.abc import Iterator

from colibri_py.text.tokenizers.base import Segment, Tokenizer, encode_segments

_PRIVATE_USE = range(0xE000, 0xF900)  # those of the higher planes would double a prompt's memory
_MARK_LENGTH = 11  # 139 bits


class ControlMarks:
    """Marks trusted text, and encodes what was rendered from it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._mark = "".join(chr(secrets.choice(_PRIVATE_USE)) for _ in range(_MARK_LENGTH))
        longest_first = sorted(tokenizer.control_ids, key=len, reverse=True)
        any_spelling = "|".join(map(re.escape, longest_first)) or "(?!)"
        self._spelling = re.compile(any_spelling)
        self._marked_spelling = re.compile(f"{self._mark}({any_spelling})")

    def mark(self, trusted: str) -> str:
        """Mark every control spelling."""
        return self._spelling.sub(lambda found: self._mark + found[0], trusted)

    def mark_open_end(self, trusted: str) -> str:
        """Mark the start of a spelling at the end of the text, for trusted text to complete."""
        spellings = self._tokenizer.control_ids
        longest = max(map(len, spellings), default=0)
        for start in range(max(0, len(trusted) - longest), len(trusted)):
            end = trusted[start:]
            if end not in spellings and any(spelling.startswith(end) for spelling in spellings):
                return trusted[:start] + self._mark + end
        return trusted

    def unmark(self, text: str) -> str:
        return text.replace(self._mark, "")

    def segments(self, rendered: str) -> Iterator[Segment]:
        """Marked spellings as control tokens, and the texts between them."""
        start = 0
        for found in self._marked_spelling.finditer(rendered):
            yield self.unmark(rendered[start : found.start()])
            yield self._tokenizer.control_ids[found[1]]
            start = found.end()
        yield self.unmark(rendered[start:])

    def encode(self, rendered: str) -> list[int]:
        """Encode marked spellings as control tokens, and all else as text."""
        segments = list(self.segments(rendered))

        # A tokenizer may treat text differently beside a control token (it strips spaces, or adds
        # one only at the start), so its reading of the whole is preferred wherever that is safe.
        ids = self._tokenizer.encode(self.unmark(rendered), allow_control=True)
        if list(filter(self._tokenizer.is_control, ids)) == segments[1::2]:
            return ids
        return encode_segments(segments, self._tokenizer)
