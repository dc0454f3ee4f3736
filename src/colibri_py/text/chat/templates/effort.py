"""Finds which levels of thinking a template has, by trying them, and the nearest to another."""

import re
from collections.abc import Callable, Set

from colibri_py.text.chat.request import Think

Variables = dict[str, object]

SWITCHES = frozenset({"enable_thinking", "thinking"})
EFFORT = "reasoning_effort"

_LEVELS: tuple[Think, ...] = ("off", "low", "high", "max")  # a scale of even steps
_SPELLINGS: dict[Think, tuple[str, ...]] = {
    "low": ("low", "minimal"),
    "medium": ("medium",),
    "high": ("high", "medium"),
    "max": ("max", "xhigh"),
}
_EFFORT_WORD = re.compile(r"\b(?:minimal|low|medium|high|xhigh|max)\b", re.IGNORECASE)


def find_levels(
    variables: Set[str], try_with: Callable[[Variables], str | None]
) -> dict[Think, Variables]:
    """The variables that set each level of a template that can think.

    `try_with` gives the prompt for a short question, or None if the template refuses.
    """
    switches = SWITCHES & variables
    on: Variables = dict.fromkeys(switches, True)
    # GLM takes an effort that it does not know for its default, which is the opposite of `low`.
    default = try_with(on | {EFFORT: "?"})
    default_words = {word.lower() for word in _EFFORT_WORD.findall(default or "")} or {"max"}

    levels: dict[Think, Variables] = {}
    for level, spellings in _SPELLINGS.items():
        for spelling in spellings:
            prompt = try_with(on | {EFFORT: spelling})
            if prompt is not None and (prompt != default or spelling in default_words):
                levels.setdefault(level, on | {EFFORT: spelling})
    levels = levels or {"max": on}

    off: Variables = dict.fromkeys(switches, False)
    prompt = try_with(off) if switches else None
    if prompt is not None and not prompt.rstrip().endswith("<think>"):
        levels["off"] = off
    return levels


def nearest_level(wanted: Think, levels: Set[Think]) -> Think:
    """Whoever asks for some thinking gets some, and a tie goes to the greater effort."""
    if wanted in levels:
        return wanted
    place = _LEVELS.index("high" if wanted == "medium" else wanted)
    offered = levels - ({"medium"} if wanted == "off" else {"off", "medium"})
    return min(offered, key=lambda level: abs(_LEVELS.index(level) - place - 0.25))
