"""The speed of decoding that a plan allows. Nothing here measures or reads anything."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from colibri_py.engine.plan import Plan

# Hit rate by the slots that a layer has, counted in a token's worth of experts. From 3 on, it is
# what the RTX 4090 fork of the C colibri measured for Kimi K3 with an LRU a layer. At 1 it is the
# overlap with the token before, of which a smaller cache gets its share.
_HIT_RATES = {
    0: 0.0,
    1: 0.33,
    3: 0.537,
    4: 0.584,
    5: 0.618,
    6.0625: 0.647,
    7.5: 0.68,
    10: 0.729,
    12.5: 0.766,
}


@dataclass(frozen=True)
class TokenWork:
    """The weights that one token goes through.

    Attributes:
        serial_bytes: Those that no read of an expert can overlap: attention, routers and the head.
        shared_bytes: Those of the shared experts.
        routed_bytes: Those of the experts that it is routed to.
        routed_experts: How many these are, in all layers together.
        all_experts: How many there are to choose from, likewise.
    """

    serial_bytes: int
    shared_bytes: int
    routed_bytes: int
    routed_experts: int
    all_experts: int


@dataclass(frozen=True)
class Estimate:
    tok_s: float
    bound: Literal["disk", "memory"]  # which of the two takes more of a token's time
    expert_hit_rate: float
    disk_bytes_per_token: int
    memory_bytes_per_token: int


def expected_hit_rate(plan: Plan, work: TokenWork) -> float:
    """Kimi K3's curve, which stands in for any model's, and never less than chance."""
    if plan.cache_slots is None:
        return 1.0
    everything = work.all_experts / work.routed_experts
    curve = {size: rate for size, rate in _HIT_RATES.items() if size < everything}
    curve[everything] = 1.0
    rate = np.interp(plan.cache_slots / work.routed_experts, list(curve), list(curve.values()))
    return min(1.0, max(float(rate), plan.cache_slots / work.all_experts))


def estimate(
    plan: Plan, work: TokenWork, hit_rate: float, memory_bytes_s: float, drive_bytes_s: float
) -> Estimate:
    """A token = attention and routers + max(reads from disk, the MoE's compute)."""
    disk_bytes = round((1 - hit_rate) * work.routed_bytes) + plan.streamed_trunk_bytes
    moe_bytes = work.shared_bytes + work.routed_bytes
    disk_s = disk_bytes / drive_bytes_s
    serial_s, moe_s = work.serial_bytes / memory_bytes_s, moe_bytes / memory_bytes_s
    return Estimate(
        tok_s=1 / (serial_s + max(disk_s, moe_s)),
        bound="disk" if disk_s > max(serial_s, moe_s) else "memory",
        expert_hit_rate=hit_rate,
        disk_bytes_per_token=disk_bytes,
        memory_bytes_per_token=work.serial_bytes + moe_bytes,
    )
