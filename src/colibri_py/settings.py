"""How a model is loaded and run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from colibri_py.checks import check_choice, check_flag, check_integer, check_number
from colibri_py.errors import InputError

BACKENDS = ("auto", "cpu", "metal", "cuda")
PREFER_METAL = "prefer-metal"  # what K3_METAL=1 selects
BITS = (4, 8, 16, 32)
MOST_THREADS = 1024  # as the CPU backend has it
MOST_GIGABYTES = 1e9  # so that a count of bytes fits 64 bits
DEFAULT_STATE_SIZE = 20  # GB

Folder = str | os.PathLike[str]


def expand_folder(folder: Folder) -> Path:
    """The path with `~` resolved."""
    if not _is_path(folder):
        raise InputError(f"a folder must be a string or a path, got {folder!r}")
    try:
        return Path(folder).expanduser()
    except RuntimeError:
        raise InputError(f"{folder} is in a home folder that does not exist") from None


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


def _is_path(value: object) -> bool:
    try:
        return isinstance(value, str | os.PathLike) and b"\0" not in os.fsencode(value)
    except UnicodeEncodeError:
        return False
