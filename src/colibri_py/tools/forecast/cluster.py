"""The speeds of several equal machines that share out the experts. Nothing here measures."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from colibri_py.memory.budget import Budget
from colibri_py.memory.plan import Plan
from colibri_py.tools.forecast.estimate import Bandwidths, TokenWork, expected_hit_rate

_DRAWN_LAYERS = 8192  # enough for a mean within 1%
_ROW_VALUE_BYTES = 4


class Cluster(NamedTuple):
    """`delay_s` is what a layer's call and its reply take, apart from their bytes."""

    machines: int
    link_bytes_s: float
    delay_s: float


class Owner(NamedTuple):
    """How many experts one machine keeps: in its backend's memory, and before it must read."""

    own_slots: int
    slots: int


@dataclass(frozen=True)
class Routing:
    """Of the layers that have experts. `width` is that of a row that goes in or comes out."""

    layers: int
    width: int


@dataclass(frozen=True)
class ClusterEstimate:
    """`prefill_tok_s` is all that the drives and the link allow, and None if neither is used."""

    tok_s: float
    expert_hit_rate: float
    prefill_tok_s: float | None
    prefill_bound: str | None


def owners_of(
    plan: Plan, work: TokenWork, budget: Budget, machines: int, *, is_cache_asked: bool
) -> list[Owner]:
    """The first has what the trunk leaves it. The others give nearly all memory to experts."""
    share = -(-work.all_experts // machines)

    def owner(own: int | None, behind: int | None) -> Owner:
        own, behind = (share if slots is None else min(slots, share) for slots in (own, behind))
        return Owner(own, max(own, behind))

    first = other = owner(plan.cache_slots, plan.host.cache_slots if plan.host.holds_experts else 0)
    if not is_cache_asked and plan.cache_slots is not None:
        room = budget.own - plan.first_scratch_bytes
        other = owner(room // plan.slot_bytes, budget.host // plan.slot_bytes)
    return [first, *[other] * (machines - 1)]


def estimate_cluster(
    plan: Plan,
    work: TokenWork,
    routing: Routing,
    speeds: Bandwidths,
    cluster: Cluster,
    owners: Sequence[Owner],
) -> ClusterEstimate:
    """A cache with one share of the experts hits as one of all the machines' size would."""
    own_rates, hit_rates = (
        np.array([expected_hit_rate(slots * len(owners), work) for slots in sizes])
        for sizes in zip(*owners, strict=True)
    )
    top_k = round(work.routed_experts / routing.layers)
    expert_bytes = work.routed_bytes / work.routed_experts
    off_card = 1 - own_rates if plan.host.holds_experts else np.zeros(len(owners))

    # Experts fall unevenly, and a layer waits for the slowest owner. Arrays are [layer, owner].
    random = np.random.default_rng(0)
    routed = random.multinomial(top_k, [1 / len(owners)] * len(owners), _DRAWN_LAYERS)
    disk_s = random.binomial(routed, 1 - hit_rates) * expert_bytes / speeds.drive
    bus_s = routed * off_card * expert_bytes / max(speeds.bus, speeds.host_memory)
    moe_s = routed * (1 - off_card) * expert_bytes / speeds.memory
    disk_s[:, 0] += plan.disk_trunk_bytes / routing.layers / speeds.drive
    bus_s[:, 0] += plan.host.trunk_bytes / routing.layers / speeds.bus
    moe_s[:, 0] += work.shared_bytes / routing.layers / speeds.memory
    owner_s = np.maximum.reduce([disk_s, bus_s, moe_s])

    # All messages pass the first machine's link: a row to each owner, and one from each expert.
    is_called = routed[:, 1:] > 0
    rows = (is_called + routed[:, 1:]).sum(axis=1)
    message_s = cluster.delay_s + rows * routing.width * _ROW_VALUE_BYTES / cluster.link_bytes_s
    owner_s[:, 1:] += is_called * message_s[:, None]
    token_s = work.serial_bytes / speeds.memory + routing.layers * owner_s.max(axis=1).mean()

    # A prompt has calls under way in both directions, and more rows come back than go out.
    chunk_rows = plan.chunk * routed[:, 1:].sum(axis=1).mean()
    chunk_s = {
        "drive": _chunk_disk_bytes(plan, work, owners) / speeds.drive,
        "link": routing.layers * _chunk_link_s(chunk_rows, routing, cluster),
    }
    bound = max(chunk_s, key=chunk_s.__getitem__)
    return ClusterEstimate(
        tok_s=float(1 / token_s),
        expert_hit_rate=float(hit_rates.mean()),
        prefill_tok_s=plan.chunk / chunk_s[bound] if chunk_s[bound] else None,
        prefill_bound=bound if chunk_s[bound] else None,
    )


def _chunk_disk_bytes(plan: Plan, work: TokenWork, owners: Sequence[Owner]) -> float:
    """The most that one machine reads: once, each expert that a row chooses and it lacks."""
    chosen = 1 - (1 - work.routed_experts / work.all_experts) ** plan.chunk
    share, expert_bytes = work.all_experts / len(owners), work.routed_bytes / work.routed_experts
    first, *others = (max(0, share - owner.slots) * chosen * expert_bytes for owner in owners)
    return max([first + plan.disk_trunk_bytes, *others])


def _chunk_link_s(rows: float, routing: Routing, cluster: Cluster) -> float:
    if cluster.machines == 1:
        return 0
    return float(cluster.delay_s + rows * routing.width * _ROW_VALUE_BYTES / cluster.link_bytes_s)
