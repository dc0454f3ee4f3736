"""Ends a stream of text at the first stop string."""

from collections.abc import Sequence

from colibri_py.errors import InputError


class StopStrings:
    """Passes text on up to a stop string. The result does not depend on how the text is cut up."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = (stops,) if isinstance(stops, str) else tuple(stops)
        for stop in self._stops:
            if not isinstance(stop, str) or not stop:
                raise InputError(f"a stop string must be a non-empty string, got {stop!r}")
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str) -> str:
        """Return the text that is safe to show, holding back what may start a stop string."""
        if self.matched is not None:
            return ""
        text = self._held + text
        starts = {stop: text.find(stop) for stop in self._stops if stop in text}
        if starts:
            # The one that is complete first wins, and of those the longest.
            self.matched = min(starts, key=lambda stop: (starts[stop] + len(stop), starts[stop]))
            self._held = ""
            return text[: starts[self.matched]]

        safe = self._safe_length(text)
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """Return what was held back, now that no stop string can complete it."""
        held, self._held = self._held, ""
        return held

    def _safe_length(self, text: str) -> int:
        longest = max(map(len, self._stops), default=0)
        for start in range(max(0, len(text) - longest), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
