"""The options of one request: how tokens are chosen, and when to stop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, TypedDict

from colibri_py.checks import check_integer, check_number
from colibri_py.errors import InputError

# Plain text may never reach a stop id, so unlike a chat it has a limit by default.
RAW_MAX_TOKENS = 128


class DecodingOptions(TypedDict, total=False):
    """The keyword arguments that every way of generating takes. `Decoding` describes them."""

    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    stop: str | Sequence[str] | None
    owner: str


@dataclass(frozen=True)
class Decoding:
    """Checked options. The temperature applies first, then top-k, top-p and min-p.

    Attributes:
        max_tokens: The most tokens to generate, clamped to the room left in the context.
            By default a chat may fill that room, and plain text gets `RAW_MAX_TOKENS`.
        temperature: Divides the logits; 0 always takes the likeliest token.
        top_k: Keep this many of the likeliest tokens; 0 keeps all.
        top_p: Keep the fewest tokens whose probabilities add up to this; 1 keeps all.
        min_p: Drop tokens less likely than this fraction of the likeliest; 0 keeps all.
        seed: Makes sampling repeatable. By default every request draws a fresh one.
        stop: Text, or several texts, that end the answer and are left out of it.
        owner: Whose request this is. It reuses only what the same owner's requests computed.
    """

    max_tokens: int | None = None
    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 0.95
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    owner: str = ""

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            check_integer("max_tokens", self.max_tokens, minimum=1)
        check_number("temperature", self.temperature)
        check_integer("top_k", self.top_k, minimum=0)
        check_number("top_p", self.top_p, maximum=1)
        check_number("min_p", self.min_p, maximum=1)
        if self.seed is not None:
            check_integer("seed", self.seed, minimum=0)
        if not isinstance(self.owner, str):
            raise InputError(f"owner must be text, got {self.owner!r}")
        if not isinstance(self.stop, Sequence | None) or not all(
            isinstance(text, str) and text for text in self.stop_strings
        ):
            raise InputError(f"stop must be non-empty text or a list of such, got {self.stop!r}")

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """From a caller's keyword arguments."""
        known = [field.name for field in fields(cls)]
        for name in options:
            if name not in known:
                raise InputError(f"there is no option {name!r}: the options are {', '.join(known)}")
        return cls(**options)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
