"""Ends a stream of text at the first stop string."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field

from colibri_py.errors import InputError


@dataclass(eq=False, slots=True)
class _Prefix:
    """The first `length` characters, which the sorted stop strings `first` to `end` share."""

    first: int
    end: int
    length: int
    shorter: "_Prefix | None" = None  # the longest prefix with which this one ends
    match: str | None = None  # the longest stop string with which it ends
    longer: dict[str, "_Prefix"] = field(default_factory=dict)


class StopStrings:
    """Passes text on up to a stop string. The result does not depend on how the text is cut up.

    This is Aho and Corasick's automaton, with only those states built that the text reaches.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        stops = (stops,) if isinstance(stops, str) else stops
        for stop in stops:
            if not isinstance(stop, str) or not stop:
                raise InputError(f"a stop string must be a non-empty string, got {stop!r}")
        self._stops = sorted(stops)
        self._held = self._empty = _Prefix(0, len(self._stops), 0)
        self.matched: str | None = None

    def push(self, text: str) -> str:
        """Return the text that is safe to show, holding back what may start a stop string."""
        if self.matched is not None:
            return ""
        before = self._held
        for count, character in enumerate(text, start=1):
            self._held = self._after(character)
            if stop := self._held.match:
                self.matched, self._held = stop, self._empty
                return self._start_of(before, text, before.length + count - len(stop))
        return self._start_of(before, text, before.length + len(text) - self._held.length)

    def finish(self) -> str:
        """Return what was held back, now that no stop string can complete it, and start afresh."""
        held, self._held = self._held, self._empty
        return self._start_of(held, "", held.length)

    def _start_of(self, held: _Prefix, text: str, length: int) -> str:
        """The first `length` characters of `held` and `text` together."""
        from_held = min(length, held.length)
        start = self._stops[held.first][:from_held] if from_held else ""
        return start + text[: length - from_held]

    def _after(self, character: str) -> _Prefix:
        """The longest prefix with which the text ends, once it has this character too."""
        unbuilt: list[tuple[_Prefix, _Prefix]] = []
        prefix: _Prefix | None = self._held
        while prefix and character not in prefix.longer:
            if extended := self._extended(prefix, character):
                unbuilt.append((prefix, extended))
            prefix = prefix.shorter
        longest = prefix.longer[character] if prefix else self._empty
        for parent, extended in reversed(unbuilt):
            extended.shorter, extended.match = longest, extended.match or longest.match
            parent.longer[character] = longest = extended
        return longest

    def _extended(self, prefix: _Prefix, character: str) -> _Prefix | None:
        def next_character(stop: str) -> str:
            return stop[prefix.length : prefix.length + 1]

        first = bisect_left(self._stops, character, prefix.first, prefix.end, key=next_character)
        end = bisect_right(self._stops, character, first, prefix.end, key=next_character)
        if first == end:
            return None
        length, shortest = prefix.length + 1, self._stops[first]
        return _Prefix(first, end, length, match=shortest if len(shortest) == length else None)
