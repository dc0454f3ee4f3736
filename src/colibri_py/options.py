"""Each option, declared once: how a model is loaded, and how a request's tokens are chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self, TypedDict

from colibri_py.errors import InputError
from colibri_py.files import Folder, expand_folder
from colibri_py.runtime.checks import check_choice, check_flag, check_integer, check_number

BACKENDS = ("auto", "cpu", "metal", "cuda")
PREFER_METAL = "prefer-metal"  # what K3_METAL=1 selects
BITS = (4, 8, 16, 32)
MOST_THREADS = 1024  # as the CPU backend has it
MOST_GIGABYTES = 1e9  # so that a count of bytes fits 64 bits
DEFAULT_STATE_SIZE = 20  # GB


@dataclass(frozen=True)
class Settings:
    """The choices that are fixed when a model loads. `None` leaves a choice to the engine.

    Attributes:
        backend: Where the model runs; "auto" takes the best backend that works here, and
            "prefer-metal" takes Metal, or else warns and takes the CPU.
        bits: How weights stored as floats are held: 32, 16 (as stored), 8 or 4. By default 8,
            or 4 where the trunk would not fit in memory at 8.
        exact: Compute in float32 with one fixed order of sums, so that logits have the same bits
            for any chunk size, thread count, cache size and instruction set.
        threads: Compute threads.
        chunk: The most prompt tokens that go through a layer at once.
        ctx: The most tokens in a sequence, prompt and reply together.
        expert_cache: Memory for routed experts, in GB of 10^9 bytes. 0 holds a single expert.
        ram: The most memory that the whole process may take, in GB. By default what is free.
        vram: The most memory that the model may take on a GPU, in GB. By default what is free.
        dirs: More folders that hold other shards of the model, or copies of shards.
        cache_dir: Where quantized weights are kept for the next start.
        reuse: Keep snapshots, so that a prompt resumes from what earlier ones began with.
        state_dir: Where they are also kept for later starts.
        state_size: The most that they may take there, in GB.
    """

    backend: str = "auto"
    bits: int | None = None
    exact: bool = False
    threads: int | None = None
    chunk: int | None = None
    ctx: int | None = None
    expert_cache: float | None = None
    ram: float | None = None
    vram: float | None = None
    dirs: Sequence[Folder] = ()
    cache_dir: Folder | None = None
    reuse: bool = False
    state_dir: Folder | None = None
    state_size: float | None = None
    _reserved: int = 0  # bytes of the budget that the program around the model will need

    def __post_init__(self) -> None:
        check_choice("backend", self.backend, (*BACKENDS, PREFER_METAL))
        if self.bits is not None:
            check_choice("bits", self.bits, BITS)
        check_flag("exact", self.exact)
        check_flag("reuse", self.reuse)
        for name in ("bits", "threads", "chunk", "ctx"):
            if (count := getattr(self, name)) is not None:
                check_integer(name, count, minimum=1)
        if self.threads is not None and self.threads > MOST_THREADS:
            raise InputError(f"threads must be at most {MOST_THREADS}, got {self.threads}")
        for name in ("expert_cache", "ram", "vram", "state_size"):
            if (size := getattr(self, name)) is not None:
                check_number(name, size, MOST_GIGABYTES)
        if self.vram is not None and self.backend == "cpu":
            raise InputError("vram is a budget for a GPU, but the backend is cpu")
        if isinstance(self.dirs, str) or not isinstance(self.dirs, Sequence):
            raise InputError(f"dirs must be a list of folders, got {self.dirs!r}")
        optional = [folder for folder in (self.cache_dir, self.state_dir) if folder is not None]
        for folder in (*self.dirs, *optional):
            expand_folder(folder)

    @property
    def shard_folders(self) -> list[Path]:
        """`dirs`, with `~` resolved."""
        return [expand_folder(folder) for folder in self.dirs]


# Plain text may never reach a stop id, so unlike a chat it has a limit by default.
RAW_MAX_TOKENS = 128


class SamplingOptions(TypedDict, total=False):
    """The keyword arguments that every way of generating takes. `Sampling` describes them."""

    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    stop: str | Sequence[str] | None
    owner: str


@dataclass(frozen=True)
class Sampling:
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
