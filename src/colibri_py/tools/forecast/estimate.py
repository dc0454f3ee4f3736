"""The speed of decoding that a plan allows. Nothing here measures or reads anything."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from colibri_py.memory.plan import Plan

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
class Bandwidths:
    """In bytes a second. The last two are for what the host holds behind a discrete card."""

    memory: float  # of the backend
    drive: float = math.inf
    bus: float = math.inf
    host_memory: float = math.inf


@dataclass(frozen=True)
class Estimate:
    tok_s: float
    bound: Literal["disk", "bus", "memory"]  # which takes the most of a token's time
    expert_hit_rate: float  # the share that is not read from disk
    disk_bytes_per_token: int
    host_bytes_per_token: int  # taken from the host's memory, behind a discrete card
    memory_bytes_per_token: int


def expected_hit_rate(cache_slots: int | None, work: TokenWork) -> float:
    """Kimi K3's curve, which stands in for any model's, and never less than chance."""
    if cache_slots is None:
        return 1.0
    everything = work.all_experts / work.routed_experts
    curve = {size: rate for size, rate in _HIT_RATES.items() if size < everything}
    curve[everything] = 1.0
    rate = np.interp(cache_slots / work.routed_experts, list(curve), list(curve.values()))
    return min(1.0, max(float(rate), cache_slots / work.all_experts))


def estimate(plan: Plan, work: TokenWork, speeds: Bandwidths) -> Estimate:
    """A token = attention and routers + max(fetching what is missing, the MoE's compute).

    Behind a card, layers must cross the bus, while experts may go that way or to the CPU.
    """
    own_rate = hit_rate = expected_hit_rate(plan.cache_slots, work)
    if plan.host.holds_experts:
        hit_rate = expected_hit_rate(plan.host.cache_slots, work)
    disk_bytes = round((1 - hit_rate) * work.routed_bytes) + plan.disk_trunk_bytes
    off_card = round((1 - own_rate) * work.routed_bytes) if plan.host.holds_experts else 0
    moe_bytes = work.shared_bytes + work.routed_bytes - off_card

    serial_s, moe_s = work.serial_bytes / speeds.memory, moe_bytes / speeds.memory
    disk_s = disk_bytes / speeds.drive
    bus_s = plan.host.trunk_bytes / speeds.bus + off_card / max(speeds.bus, speeds.host_memory)
    longest = max(disk_s, bus_s, serial_s, moe_s)
    return Estimate(
        tok_s=1 / (serial_s + max(disk_s, bus_s, moe_s)),
        bound="disk" if longest == disk_s else "bus" if longest == bus_s else "memory",
        expert_hit_rate=hit_rate,
        disk_bytes_per_token=disk_bytes,
        host_bytes_per_token=plan.host.trunk_bytes + off_card,
        memory_bytes_per_token=work.serial_bytes + moe_bytes,
    )
