"""Timing an engine on random tokens."""

import resource
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np

from colibri_py.engine import Cursor, Engine
from colibri_py.errors import InputError
from colibri_py.tools.draft_speed import draft_speed, tokens_needed

_SEED = 0


@dataclass(frozen=True)
class Measurement:
    """One prefill and the decode steps after it.

    The figures from `decode_tok_s` on cover only those steps. Those of a GPU are None on the CPU,
    and those of experts are None for a dense model. Those of drafts are from further steps.
    """

    ttft_s: float
    prefill_tok_s: float
    decode_tok_s: float
    expert_hit_rate: float | None
    prefetches_per_token: float | None
    prefetch_hits_per_token: float | None
    disk_bytes_per_token: float
    command_buffers_per_token: float | None
    waits_per_token: float | None
    kernel_launches_per_token: float | None
    bytes_to_device_per_token: float | None
    bytes_from_device_per_token: float | None
    gpu_busy_share: float | None
    undrafted_tok_s: float | None = None
    drafted_tok_s: float | None = None
    draft_speedup: float | None = None
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None


class Lengths(NamedTuple):
    """The tokens of one run."""

    prompt: int
    decode: int
    depth: int = 0  # in the context before the prompt, and not timed
    draft: int = 0  # in each pass of a comparison with plain passes, after the decode steps

    @property
    def compared(self) -> int:
        return tokens_needed(self.draft, self.decode) if self.draft else 0

    @property
    def total(self) -> int:
        return self.depth + self.prompt + self.decode + self.compared


def measurements(engine: Engine, lengths: Lengths) -> Iterator[Measurement]:
    """Measure again and again, on new ids each time, so as not to flatter the expert cache.

    The first run is there to warm up, so it saves the time of filling the depth. The others share
    one filling, unless the model has a recurrent state.
    """
    if lengths.total > engine.context:
        depth = f"a depth of {lengths.depth}, " if lengths.depth else ""
        drafts = f"{lengths.compared} tokens to time drafts, " if lengths.draft else ""
        raise InputError(
            f"{depth}{drafts}{lengths.prompt} prompt tokens and {lengths.decode} decode steps "
            f"do not fit in the context of {engine.context}"
        )
    random = np.random.default_rng(_SEED)
    cursor = Cursor(engine)
    is_filled = False
    while True:
        ids = random.integers(engine.vocab_size, size=lengths.prompt + lengths.decode).tolist()
        measured = _measure(engine, cursor, ids[: lengths.prompt], ids[lengths.prompt :])
        if lengths.draft:
            speed = draft_speed(engine, cursor.sequence, lengths.draft, lengths.decode, random)
            measured = replace(measured, **speed._asdict())
        yield measured
        if is_filled and engine.can_rewind:
            cursor.rewind(lengths.depth)
        else:
            del cursor  # so that its pages serve the next
            cursor = start_at_depth(engine, lengths, random)
            is_filled = lengths.depth > 0


def start_at_depth(engine: Engine, lengths: Lengths, random: np.random.Generator) -> Cursor:
    """A sequence of `lengths.depth` random tokens."""
    cursor = Cursor(engine)
    ids = random.integers(engine.vocab_size, size=lengths.depth).tolist()
    # End on the length that is about to be timed, so that its scratch is there.
    for part in ids[: -lengths.prompt], ids[-lengths.prompt :]:
        if part:
            cursor.prefill(part)
    return cursor


def _measure(
    engine: Engine, cursor: Cursor, prompt: list[int], continuation: list[int]
) -> Measurement:
    started = perf_counter()
    cursor.prefill(prompt)
    ttft_s = perf_counter() - started

    before = dict(engine.counters())
    started = perf_counter()
    for token in continuation:
        cursor.decode(token)
    decode_s = perf_counter() - started
    spent = {name: total - before.get(name, 0) for name, total in engine.counters().items()}

    def gpu_rate(counter: str, per: float = len(continuation)) -> float | None:
        return spent.get(counter, 0) / per if engine.backend.is_gpu else None

    def of_experts(figure: float) -> float | None:
        return figure if engine.plan.expert_bytes else None

    misses = spent["expert_misses"]
    return Measurement(
        ttft_s=ttft_s,
        prefill_tok_s=len(prompt) / ttft_s,
        decode_tok_s=len(continuation) / decode_s,
        expert_hit_rate=of_experts(1 - misses / (spent["expert_hits"] + misses) if misses else 1.0),
        prefetches_per_token=of_experts(spent.get("prefetches", 0) / len(continuation)),
        prefetch_hits_per_token=of_experts(spent.get("prefetch_hits", 0) / len(continuation)),
        disk_bytes_per_token=spent["disk_bytes"] / len(continuation),
        command_buffers_per_token=gpu_rate("command_buffers"),
        waits_per_token=gpu_rate("waits"),
        kernel_launches_per_token=gpu_rate("kernel_launches"),
        bytes_to_device_per_token=gpu_rate("bytes_to_device"),
        bytes_from_device_per_token=gpu_rate("bytes_from_device"),
        gpu_busy_share=gpu_rate("gpu_busy_ns", per=decode_s * 1e9),
    )


def peak_rss_bytes() -> int:
    """The most memory that this process has had resident."""
    # Linux carries ru_maxrss over an exec, so there it may be the peak of whatever started us.
    status = Path("/proc/self/status")
    if status.exists():
        for line in status.read_bytes().splitlines():
            if line.startswith(b"VmHWM:"):
                return int(line.split()[1]) * 1024
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
